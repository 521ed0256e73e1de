"""Collectors run the agent in an environment: `device` under `lax.scan`, `host` in workers."""
