"""Turns phrase indices into the model's tokens, on the device.

Each phrase is tokenised once, on the host. The tokenizer splits at spaces first, so the phrases'
tokens in a row are the tokens of the joined text.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from bilevel_jax.models.tokenizer import Tokenizer, pad_rows
from bilevel_jax.types import PAD_TOKEN
from envs_jax import Phrases


class TokenTable:
    """The tokens of every phrase in some slots.

    Attributes:
      width: the most tokens that a text can have.
      min_width: the fewest, if no slot is `BLANK`.
      text_count: the number of different texts.
    """

    def __init__(self, tokenizer: Tokenizer, phrases: Phrases) -> None:
        # `BLANK`, which is -1, selects the empty last row.
        self._slots = [pad_rows([*tokenizer.encode_phrases(slot), []]) for slot in phrases]
        self.width = sum(slot.shape[1] for slot in self._slots)
        self.min_width = sum(int((slot[:-1] != PAD_TOKEN).sum(1).min()) for slot in self._slots)
        self.text_count = math.prod(map(len, phrases))

    def count_tokens(self, indices: np.ndarray) -> np.ndarray:
        """Returns `[B]` the lengths of the texts `indices` `[B, slots]`."""
        pairs = zip(self._slots, indices.T, strict=True)
        return sum(
            ((slot != PAD_TOKEN).sum(1)[i] for slot, i in pairs), np.zeros(len(indices), int)
        )

    def gather(self, indices: Array) -> Array:
        """Returns `[width]` the tokens of the text `indices` `[slots]`, with gaps of padding."""
        pairs = zip(self._slots, indices, strict=True)
        parts = [jnp.asarray(slot)[index] for slot, index in pairs]
        return jnp.concatenate([jnp.zeros(0, jnp.int32), *parts])


def join_tokens(parts: Sequence[Array]) -> Array:
    """Returns one row with all padding at its end: a gap would shift the positions."""
    tokens = jnp.concatenate(parts)
    positions = jnp.where(tokens == PAD_TOKEN, len(tokens), jnp.cumsum(tokens != PAD_TOKEN) - 1)
    return jnp.full_like(tokens, PAD_TOKEN).at[positions].set(tokens, mode="drop")
