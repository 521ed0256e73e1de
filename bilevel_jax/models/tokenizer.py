"""A model's tokenizer, and rows of token ids on the host."""

import json
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from bilevel_jax.errors import BilevelError
from bilevel_jax.types import PAD_TOKEN

# In the fingerprint, this text's ids represent the normaliser, whose serialisation varies.
PROBE_TEXT = "The Goal's at row 12,  (left)!\n\u00c9\ufb01\uff21 <x>"


class Tokenizer:
    """The tokenizer that a `tokenizer.json` defines. It never truncates or pads.

    Attributes:
      end_token: the id that ends a candidate and an input.
      unknown_token: the id of characters that the model lacks.
      special_tokens: the ids that users' text never becomes.
      fingerprint: a checksum of the vocabulary and the behaviour.
      text_frame: the texts around a policy's input, for a tokenizer of transformers.
      adds_special_tokens: whether that tokenizer must then add its own special tokens.
      candidate_prefix: the text that it must put before each candidate.
    """

    text_frame, adds_special_tokens, candidate_prefix = ("", ""), True, ""

    def __init__(
        self, definition: dict[str, Any], end_token: str, unknown_token: str | None
    ) -> None:
        text = json.dumps(definition | {"truncation": None, "padding": None})
        tokenizer: Any = tokenizers.Tokenizer.from_str(text)
        # tokenizers 1.0 added this step, and transformers still requires 0.23.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        added = definition["added_tokens"]
        self.special_tokens = {token["id"] for token in added if token["special"]}
        ids = {token["content"]: token["id"] for token in added}
        self.end_token: int = ids[end_token]
        self.unknown_token: Any = ids.get(unknown_token)
        model = definition["model"]
        contents = [model["vocab"], model.get("merges"), ids, self.encode([PROBE_TEXT])]
        self.fingerprint = zlib.crc32(json.dumps(contents, sort_keys=True).encode())

    def encode(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[list[int]]:
        """Returns each text's ids. Characters that the model lacks become `unknown_token`."""
        encodings = self._tokenizer.encode_batch(list(texts), add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def encode_prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns whole inputs as transformers does, with no chat template."""
        return [[*row, self.end_token] for row in self.encode(texts)]

    def encode_untrusted(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns the ids of candidates, or of parts of an input. None is a control token."""
        special, unknown = self.special_tokens, self.unknown_token
        return [[unknown if t in special else t for t in row] for row in self.encode(texts)]

    def encode_phrases(self, phrases: Sequence[str]) -> list[list[int]]:
        """Like `encode`, but refuses a phrase that has an unknown or a special token."""
        rows = self.encode(phrases)
        for phrase, row in zip(phrases, rows, strict=True):
            if not self.special_tokens.isdisjoint(row):
                parts = (*phrase, *phrase.split(), phrase)
                part = next(p for p in parts if not self.can_encode(p) and not p.isspace())
                raise BilevelError(
                    f"The model's tokenizer can't represent {part!r} in the phrase {phrase!r}. "
                    "Reword the phrase without it."
                )
        return rows

    def can_encode(self, text: str) -> bool:
        """Returns whether `text` is printable, and has no unknown or special token."""
        return text.isprintable() and self.special_tokens.isdisjoint(self.encode([text])[0])

    def get_input_frame(self) -> tuple[list[int], list[int]]:
        """Returns the tokens before and after the text of a model's input."""
        return [], [self.end_token]

    def frame_input(self, row: Sequence[int]) -> list[int]:
        prefix, suffix = self.get_input_frame()
        return [*prefix, *row, *suffix]


def pad_rows(rows: Sequence[Sequence[int]], width: int | None = None) -> np.ndarray:
    """Returns `[len(rows), width]` int32, with `PAD_TOKEN` at the ends of shorter rows."""
    padded = np.full((len(rows), width or max(map(len, rows))), PAD_TOKEN, np.int32)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
