"""Environments that run on the host, and their worker processes."""
