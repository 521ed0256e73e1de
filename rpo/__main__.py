from rpo.cli import main

main()
