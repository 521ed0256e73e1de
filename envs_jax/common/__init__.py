"""Host-side utilities that all three packages share. Importing them imports no JAX."""
