"""A model with random weights, for measuring speed on a machine that has no model hub."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from bilevel_jax.errors import BilevelError
from bilevel_jax.models.backbone import Model
from bilevel_jax.models.loading import ComputeSelector
from bilevel_jax.models.t5 import T5
from bilevel_jax.models.tokenizer import Tokenizer

VOCAB_SIZE = 32_128
# d_model, d_ff, heads and layers, as published.
SIZES = {
    "flan-t5-small": (512, 1024, 6, 8),
    "flan-t5-base": (768, 2048, 12, 12),
    "flan-t5-large": (1024, 2816, 16, 24),
}


class WordTokenizer(Tokenizer):
    """A token for each word and mark. That is about as many as T5's has for the gridworlds."""

    def __init__(self) -> None:
        self.end_token, self.unknown_token, self.special_tokens = 1, 2, set()

    def encode(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[list[int]]:
        rows = (re.findall(r"\w+|\S", text) for text in texts)
        return [[3 + zlib.crc32(word.encode()) % (VOCAB_SIZE - 3) for word in row] for row in rows]


def build_random_model(
    name: str, revision: str | None = None, select_compute: ComputeSelector | None = None
) -> Model:
    """Returns a model of the size that `name` has. The arguments are those of `load_model`."""
    if (size := SIZES.get(Path(name).name)) is None:
        raise BilevelError(f"Random weights come in the sizes {', '.join(SIZES)}, not {name!r}.")
    d_model, d_ff, head_count, layer_count = size
    sizes = VOCAB_SIZE, d_model, 64, d_ff, head_count, layer_count, layer_count
    backbone = T5(*sizes, feed_forward_proj="gated-gelu", scale_decoder_outputs=False)
    backbone = backbone.with_compute(select_compute(backbone)) if select_compute else backbone

    def sample_tensor(names: list[str], shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        generator = np.random.default_rng(zlib.crc32(names[0].encode()))
        # As T5 is initialised: q carries the scale that its attention leaves out.
        variance = 1 if "shared" in names[0] else 1 / shape[1] / (64 if ".q." in names[0] else 1)
        return (generator.random(shape, np.float32) - 0.5) * (12 * variance) ** 0.5

    base_params = jax.block_until_ready(backbone.load_params(sample_tensor))
    return Model(backbone, base_params, WordTokenizer(), {"random": zlib.crc32(name.encode())})
