"""The architectures `llama`, `qwen2`, `qwen3` and `gemma3_text`, read from `config.json`."""

import dataclasses
from typing import Any, Self

from bilevel_jax.compute_config import ComputeConfig
from bilevel_jax.models.rope import Rope, build_rope

LAYER_TYPES = FULL, SLIDING = "full_attention", "sliding_attention"
ACTIVATIONS = "silu", "gelu_pytorch_tanh"
# transformers' defaults, where they differ between the types.
QWEN_DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": QWEN_DEFAULTS,
    "qwen3": QWEN_DEFAULTS | {"head_dim": 128},
    "gemma3_text": {
        "head_dim": 256,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
}
# Any true value of these would change the result.
UNSUPPORTED_FIELDS = (
    *("quantization_config", "final_logit_softcapping", "attn_logit_softcapping"),
    *("use_bidirectional_attention", "rope_interleaved", "no_rope_layers", "auto_map"),
)


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """A decoder-only transformer with a gated MLP, and how to compute it.

    Attributes:
      layer_types: each layer's index into `LAYER_TYPES` and `ropes`.
      sliding_window: how many positions a sliding layer sees, its own included.
      attention_scale: the factor of the attention scores.
      biased: the names of the projections that have a bias.
      has_head_norms: whether each head's queries and keys are normalised.
      is_gemma: norms scale by 1 + weight and also follow each sublayer, and embeddings are scaled.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    head_count: int
    key_head_count: int
    head_size: int
    layer_types: tuple[int, ...]
    ropes: tuple[Rope, ...]
    sliding_window: int
    attention_scale: float
    norm_epsilon: float
    activation: str
    biased: tuple[str, ...]
    has_head_norms: bool
    is_gemma: bool
    is_tied: bool
    compute: ComputeConfig = dataclasses.field(default_factory=ComputeConfig)

    @classmethod
    def from_config(cls, values: dict[str, Any]) -> Self:
        values = DEFAULTS[model_type := values["model_type"]] | values
        is_gemma, head_count = model_type == "gemma3_text", values["num_attention_heads"]
        activation_field = "hidden_activation" if is_gemma else "hidden_act"
        activation = values.get(activation_field, ACTIVATIONS[is_gemma])
        unsupported = [name for name in UNSUPPORTED_FIELDS if values.get(name)]
        for name in unsupported + [activation_field] * (activation not in ACTIVATIONS):
            raise ValueError(f"{name}={values[name]!r:.100} is not supported")
        head_size = values.get("head_dim") or values["hidden_size"] // head_count
        biased = ("q", "k", "v", "o") * bool(values.get("attention_bias"))
        biased += ("gate", "up", "down") * bool(model_type == "llama" and values.get("mlp_bias"))
        layer_types = _read_layer_types(values)
        return cls(
            vocab_size=values["vocab_size"],
            hidden_size=values["hidden_size"],
            intermediate_size=values["intermediate_size"],
            head_count=head_count,
            key_head_count=values.get("num_key_value_heads") or head_count,
            head_size=head_size,
            layer_types=layer_types,
            ropes=tuple(
                build_rope(_read_rope(values, name), head_size, values["max_position_embeddings"])
                for name in LAYER_TYPES[: 1 + max(layer_types)]
            ),
            sliding_window=values["sliding_window"] if any(layer_types) else 0,
            attention_scale=(values["query_pre_attn_scalar"] if is_gemma else head_size) ** -0.5,
            norm_epsilon=values.get("rms_norm_eps", 1e-6),
            activation=activation,
            biased=("q", "k", "v") if model_type == "qwen2" else biased,
            has_head_norms=model_type in ("qwen3", "gemma3_text"),
            is_gemma=is_gemma,
            is_tied=values.get("tie_word_embeddings", False),
        )


def _read_layer_types(values: dict[str, Any]) -> tuple[int, ...]:
    layers, model_type = range(values["num_hidden_layers"]), values["model_type"]
    if model_type == "llama":
        return (0,) * len(layers)
    if names := values.get("layer_types"):
        if unknown := [name for name in names if name not in LAYER_TYPES]:
            raise ValueError(f"layer_types={unknown[0]!r} is not supported")
        return tuple(map(LAYER_TYPES.index, names))
    if model_type == "gemma3_text":
        return tuple(int((n + 1) % values.get("sliding_window_pattern", 6) > 0) for n in layers)
    has_window = bool(values.get("use_sliding_window") and values["sliding_window"])
    return tuple(int(has_window and n >= values["max_window_layers"]) for n in layers)


def _read_rope(values: dict[str, Any], layer_type: str) -> dict[str, Any]:
    """Before transformers 5, `rope_parameters` were `rope_scaling` and top-level fields."""
    parameters = values.get("rope_parameters") or {}
    parameters = parameters.get(layer_type, parameters)
    if values["model_type"] == "gemma3_text" and layer_type == SLIDING:
        return {"rope_theta": values.get("rope_local_base_freq", 1e4)} | parameters
    names = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"
    top_level = {"rope_theta": 1e4} | {name: values[name] for name in names if values.get(name)}
    return top_level | parameters | (values.get("rope_scaling") or {})
