"""Sokoban: its rules and solver, its generator, its file format and its text."""
