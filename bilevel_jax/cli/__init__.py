"""The `bilevel` command: argument parsing and terminal output. It imports JAX only on demand."""
