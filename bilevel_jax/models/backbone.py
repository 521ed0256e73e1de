"""The interface of a model architecture. Nothing outside `models` knows any other."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jax import Array

from bilevel_jax.compute_config import ComputeConfig
from bilevel_jax.models.candidates import CandidateTree
from bilevel_jax.models.lora import Adapter
from bilevel_jax.models.tokenizer import Tokenizer
from bilevel_jax.types import Params

# `(names, shape) -> tensor`: the first of `names` that the model's files have. Thread-safe.
type TensorReader = Callable[[list[str], tuple[int, ...]], np.ndarray]
type TextReader = Callable[[str], str | None]  # Returns a file of the model, if it has one.


class Backbone(Protocol):
    """An architecture, as a frozen dataclass without weights.

    Its LoRA targets are the leaves named `weight` in its params, each `[layers, out, in]`.
    """

    @property
    def compute(self) -> ComputeConfig: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def peft_task_type(self) -> str: ...

    @property
    def shares_prefixes(self) -> bool:
        """Whether a token's state depends only on the tokens before it."""

    @classmethod
    def from_config(cls, values: dict[str, Any]) -> Self:
        """Builds it from the contents of `config.json`."""

    def with_compute(self, compute: ComputeConfig) -> Self:
        """Returns the same architecture, computed in another way."""

    def build_tokenizer(self, definition: dict[str, Any], read_file: TextReader) -> Tokenizer:
        """Builds the tokenizer of a `tokenizer.json`, with the special tokens and input format."""

    def init_params(self, key: Array) -> Params:
        """Returns random params."""

    def load_params(self, read_tensor: TensorReader) -> Params:
        """Returns the published params."""

    def get_module_name(self, path: tuple[str, ...], layer: int) -> str:
        """Returns the name in transformers, and so in PEFT, of a module of the stacked layers."""

    def score_candidates(
        self,
        base_params: Params,
        adapter: Adapter | None,
        tokens: Array,
        candidates: CandidateTree,
        relative: bool = False,
    ) -> tuple[Array, Array]:
        """Scores each row's candidates.

        Args:
          base_params: the frozen weights.
          adapter: an adapter on them, or None.
          tokens: `[B, L]` the inputs, with `PAD_TOKEN` at the end.
          candidates: a tree for each row, so with a leading axis B.
          relative: whether a row's scores may all be off by one constant, as logits may.

        Returns:
          The normalised log-likelihoods `[B, C]`, and a hidden state `[B, hidden_size]`.
        """

    def count_flops(self, token_count: float, node_count: int) -> float:
        """Returns the FLOPs of a plain forward pass over one input, without padding or adapters."""

    def count_residuals(self) -> int:
        """Returns the numbers that selective rematerialisation saves for each input token."""


class Model(NamedTuple):
    """A pretrained model.

    Attributes:
      backbone: the architecture.
      base_params: the frozen weights.
      tokenizer: the tokenizer.
      fingerprint: checksums of `architecture`, `weights` and `tokenizer`, at any precision.
      revision: the commit on the hub, or None for a directory.
    """

    backbone: Backbone
    base_params: Params
    tokenizer: Tokenizer
    fingerprint: dict[str, int]
    revision: str | None = None
