"""The `Backbone` of decoder-only models."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bilevel_jax.compute_config import ComputeConfig
from bilevel_jax.models.backbone import TensorReader, TextReader
from bilevel_jax.models.candidates import CandidateTree, compute_ancestor_mask, compute_scores
from bilevel_jax.models.chat import ChatTokenizer
from bilevel_jax.models.decoder_config import DecoderConfig
from bilevel_jax.models.decoder_layers import KeysAndValues, Transformer
from bilevel_jax.models.lora import Adapter
from bilevel_jax.models.matmul import to_compact_storage, widen_matrix
from bilevel_jax.models.packing import NoPacking, build_packing
from bilevel_jax.models.placement import load_leaves
from bilevel_jax.models.tokenizer import Tokenizer
from bilevel_jax.types import PAD_TOKEN, Params

MODULE_NAMES = {
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
}
GEMMA_MODULE_NAMES = MODULE_NAMES | {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
OUTER_MODULE_NAMES = {
    "embedding": "model.embed_tokens",
    "head": "lm_head",
    "final_norm": "model.norm",
}


@dataclasses.dataclass(frozen=True)
class Decoder(DecoderConfig):
    """See `Backbone` for the methods."""

    peft_task_type = "CAUSAL_LM"
    shares_prefixes = True

    def with_compute(self, compute: ComputeConfig) -> Self:
        return dataclasses.replace(self, compute=compute)

    def build_tokenizer(self, definition: dict[str, Any], read_file: TextReader) -> Tokenizer:
        return ChatTokenizer(definition, read_file)

    @functools.partial(jax.jit, static_argnums=0)
    def init_params(self, key: Array) -> Params:
        tokens, mask = jnp.zeros((1, 2), jnp.int32), jnp.ones((1, 2, 2), bool)
        return Transformer(self).init(key, tokens, tokens, mask, NoPacking(tokens))["params"]

    def load_params(self, read_tensor: TensorReader) -> Params:
        def load_leaf(path: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
            suffix = "bias" if path[-1] == "bias" else "weight"
            if path[0] == "layers":
                names = [self.get_module_name(path[:-1], layer) for layer in range(shape[0])]
                array = np.stack([read_tensor([f"{name}.{suffix}"], shape[1:]) for name in names])
            else:
                array = read_tensor([f"{OUTER_MODULE_NAMES[path[0]]}.weight"], shape)
            is_vector = path[-1] in ("scale", "bias")
            return (
                array.astype(np.float32) if is_vector else to_compact_storage(array, self.compute)
            )

        return load_leaves(self, load_leaf)

    def get_module_name(self, path: tuple[str, ...], layer: int) -> str:
        names = GEMMA_MODULE_NAMES if self.is_gemma else MODULE_NAMES
        return f"model.layers.{layer}.{names[path[-1]]}"

    @functools.partial(jax.jit, static_argnames=("self", "relative"))
    def score_candidates(
        self,
        base_params: Params,
        adapter: Adapter | None,
        tokens: Array,
        candidates: CandidateTree,
        relative: bool = False,
    ) -> tuple[Array, Array]:
        states, head, _ = self.run_tree(base_params, adapter, tokens, candidates)
        if not (relative and states.shape[1] == 1):
            head = widen_matrix(head, self.compute)
        return compute_scores(candidates, states, head, relative), states[:, 0]

    def run_tree(
        self, base_params: Params, adapter: Adapter | None, tokens: Array, trees: CandidateTree
    ) -> tuple[Array, Array, KeysAndValues]:
        """Appends each row's nodes to its `tokens` `[B, L]`, whose last one is the tree's root.

        Returns the nodes' states `[B, N, hidden_size]`, the head, and all keys and values.
        """
        is_token, (row_count, width) = tokens != PAD_TOKEN, tokens.shape
        lengths, depths = is_token.sum(axis=1, keepdims=True), trees.depths[:, 1:]
        is_used = jnp.hstack([is_token, depths > 0])
        mask = jnp.tri(is_used.shape[1], dtype=bool) & is_used[:, None]
        mask = mask.at[:, width:, width:].set(compute_ancestor_mask(trees)[:, 1:, 1:])
        positions = jnp.hstack([jnp.tile(jnp.arange(width), (row_count, 1)), lengths + depths - 1])
        packing = build_packing(tokens, is_used, self.compute.token_block_size)
        variables = {"params": base_params, "lora": adapter.get_scaled_factors() if adapter else {}}
        outputs: Any = Transformer(self).apply(
            variables, jnp.hstack([tokens, trees.nodes[:, 1:]]), positions, mask, packing
        )
        states, head, cache = outputs
        states = packing.unpack(states)
        roots = jnp.take_along_axis(states, (lengths - 1).clip(0)[..., None], axis=1)
        return jnp.concatenate([roots, states[:, width:]], axis=1), head, cache

    def count_flops(self, token_count: float, node_count: int) -> float:
        length, inner = token_count + node_count - 1, self.head_count * self.head_size
        matrices = 2 * (inner + self.key_head_count * self.head_size) + 3 * self.intermediate_size
        layer = length * (self.hidden_size * matrices + length * inner)
        head = node_count * self.hidden_size * self.vocab_size if node_count > 1 else 0
        return 2 * (len(self.layer_types) * layer + head)

    def count_residuals(self) -> int:
        heads = (self.head_count + 2 * self.key_head_count) * self.head_size
        return len(self.layer_types) * (4 * self.hidden_size + heads + 2 * self.intermediate_size)
