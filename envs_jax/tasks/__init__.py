"""The built-in environments in pure JAX."""
