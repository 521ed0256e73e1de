from bilevel_jax.cli.main import main

main()
