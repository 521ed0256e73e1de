"""ALFWorld: the environment, its game files and its simulator. Importing it imports no JAX."""
