"""Policies: the interface, the language model, the MLP and UCB."""
