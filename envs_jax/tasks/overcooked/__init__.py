"""Overcooked with one cook: the kitchen, the rules, the expert and the environment."""
