"""The collector for environments that run in worker processes."""
