"""Reasoners answer a question about an observation with a thought."""
