"""The `Backbone` of T5 and Flan-T5."""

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
from bilevel_jax.models.lora import Adapter
from bilevel_jax.models.matmul import to_storage
from bilevel_jax.models.placement import load_leaves
from bilevel_jax.models.t5_layers import EncoderDecoder, T5Config
from bilevel_jax.models.tokenizer import Tokenizer
from bilevel_jax.types import Params

# As SentencePiece splits. Flan-T5's own file would make a token of a trailing space.
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
PRE_TOKENIZER = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, METASPACE]}


@dataclasses.dataclass(frozen=True)
class T5(T5Config):
    """See `Backbone` for the methods."""

    peft_task_type = "SEQ_2_SEQ_LM"
    shares_prefixes = False

    @property
    def hidden_size(self) -> int:
        return self.d_model

    @classmethod
    def from_config(cls, values: dict[str, Any]) -> Self:
        # The original T5 ties its head to the embedding and scales its input; Flan-T5 does neither.
        # transformers 5 saves both as tied, and tells them apart by `scale_decoder_outputs`.
        values = {"scale_decoder_outputs": values.get("tie_word_embeddings", True)} | values
        values["num_decoder_layers"] = values.get("num_decoder_layers") or values["num_layers"]
        names = {field.name for field in dataclasses.fields(cls)} - {"compute"}
        backbone = cls(**{name: value for name, value in values.items() if name in names})
        if backbone.feed_forward_proj not in ("relu", "gated-gelu"):
            raise ValueError(f"feed_forward_proj={backbone.feed_forward_proj!r} is not supported")
        return backbone

    def with_compute(self, compute: ComputeConfig) -> Self:
        return dataclasses.replace(self, compute=compute)

    def build_tokenizer(self, definition: dict[str, Any], read_file: TextReader) -> Tokenizer:
        definition = definition | {"pre_tokenizer": PRE_TOKENIZER, "decoder": None}
        return Tokenizer(definition, end_token="</s>", unknown_token="<unk>")

    @functools.partial(jax.jit, static_argnums=0)
    def init_params(self, key: Array) -> Params:
        tokens, mask = jnp.zeros((1, 2), jnp.int32), jnp.ones((1, 2, 2), bool)
        module = EncoderDecoder(
            self.with_compute(dataclasses.replace(self.compute, attention="xla"))
        )
        return module.init(key, tokens, tokens, tokens, mask)["params"]

    def load_params(self, read_tensor: TensorReader) -> Params:
        def load_leaf(path: tuple[Any, ...], shape: tuple[int, ...]) -> np.ndarray:
            def read(*modules: str, shape: tuple[int, ...] = shape) -> np.ndarray:
                tensor = read_tensor([f"{module}.weight" for module in modules], shape)
                is_matrix = path[-1] in ("weight", "head")
                return (
                    to_storage(tensor, self.compute)
                    if is_matrix
                    else np.asarray(tensor, np.float32)
                )

            match path:
                case ("embedding",):
                    array = read("shared")
                case ("head",):  # Only a model that scales the head's input has a tied head.
                    array = read("lm_head", *["shared"] * self.scale_decoder_outputs)
                case (stack, "position_bias"):
                    array = read(f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias")
                case (stack, "final_norm", _):
                    array = read(f"{stack}.final_layer_norm")
                case _:
                    names = [self.get_module_name(path[:-1], n) for n in range(shape[0])]
                    array = np.stack([read(name, shape=shape[1:]) for name in names])
            return array

        return load_leaves(self, load_leaf)

    def get_module_name(self, path: tuple[str, ...], layer: int) -> str:
        stack, _, sublayer, *matrix = path
        index, module = {
            "self_attention": (0, "SelfAttention"),
            "cross_attention": (1, "EncDecAttention"),
            "feed_forward": (1 if stack == "encoder" else 2, "DenseReluDense"),
        }[sublayer.removesuffix("_norm")]
        suffix = f"{module}.{matrix[0]}" if matrix else "layer_norm"
        return f"{stack}.block.{layer}.layer.{index}.{suffix}"

    @functools.partial(jax.jit, static_argnames=("self", "relative"))
    def score_candidates(
        self,
        base_params: Params,
        adapter: Adapter | None,
        tokens: Array,
        candidates: CandidateTree,
        relative: bool = False,
    ) -> tuple[Array, Array]:
        nodes = candidates.nodes.at[:, 0].set(self.decoder_start_token_id)
        variables = {"params": base_params, "lora": adapter.get_scaled_factors() if adapter else {}}
        outputs: Any = EncoderDecoder(self).apply(
            variables, tokens, nodes, candidates.depths, compute_ancestor_mask(candidates)
        )
        states, head = outputs
        return compute_scores(candidates, states, head, relative), states[:, 0]

    def count_flops(self, token_count: float, node_count: int) -> float:
        inner, width = self.num_heads * self.d_kv, self.d_model
        mlp = (3 if self.feed_forward_proj == "gated-gelu" else 2) * width * self.d_ff
        encoder = token_count * (4 * width * inner + mlp + 2 * token_count * inner)
        decoder = token_count * 2 * width * inner
        decoder += node_count * (6 * width * inner + mlp + 2 * (token_count + node_count) * inner)
        head = node_count * width * self.vocab_size if node_count > 1 else 0
        return 2 * (self.num_layers * encoder + self.num_decoder_layers * decoder + head)

    def count_residuals(self) -> int:
        return self.num_layers * (4 * self.d_model + 4 * self.num_heads * self.d_kv + 2 * self.d_ff)
