"""Run directories, and the functions behind the commands that create and use them."""
