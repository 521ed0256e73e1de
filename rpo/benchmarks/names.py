"""Generates the names in synthetic data."""

import random

LETTER_CHOICES = "bdfklmnprstv", "aeiou", "lmnrv", "aeio", "klnrs"  # For each position in a word.


def generate_names(rng: random.Random, count: int, word_count: int) -> list[str]:
    """Returns `count` distinct pronounceable names, which no model has memorised."""
    names: dict[str, None] = {}
    while len(names) < count:
        words = ("".join(map(rng.choice, LETTER_CHOICES)) for _ in range(word_count))
        names[" ".join(words).title()] = None
    return list(names)
