"""A decoder-only transformer as Linen modules, on packed tokens `[S, features]`.

The collections, the stacked layers and the matrices' layout are those of `t5_layers`.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bilevel_jax.errors import BilevelError
from bilevel_jax.models.decoder_config import DecoderConfig
from bilevel_jax.models.matmul import (
    REMATERIALIZATION_POLICIES,
    from_storage,
    frozen_matmul,
    get_activation_dtype,
    get_matrix,
    save_residual,
    softmax_with_residual,
    widen_matrix,
)
from bilevel_jax.models.packing import NoPacking, Packing, packed_matmul
from bilevel_jax.models.rope import rotate_features
from bilevel_jax.types import MASKED_LOGIT

type KeysAndValues = tuple[Array, Array]  # Each `[B, key heads, tokens, head_size]`.


class Context(NamedTuple):
    """What all layers share. `rotations` and `masks` have an entry for each type of layer.

    Attributes:
      packing: where the M tokens of the B rows are.
      rotations: `[types, 2, S, head_size / 2]`.
      masks: `[types, B, M, P + M]` the keys that each token sees, after P cached ones.
    """

    packing: Packing | NoPacking
    rotations: Array
    masks: Array


class Norm(nn.Module):
    config: DecoderConfig

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:]) + self.config.is_gemma
        x = x.astype(jnp.float32)
        variance = jnp.mean(x * x, axis=-1, keepdims=True)
        return x * jax.lax.rsqrt(variance + self.config.norm_epsilon) * scale


class Projection(nn.Module):
    """A frozen matrix and any bias, plus `b @ a` if the adapter has factors."""

    config: DecoderConfig
    output_size: int

    @nn.compact
    def __call__(self, x: Array, count: Array | None) -> Array:
        compute = self.config.compute
        x = x.astype(get_activation_dtype(compute))
        weight = get_matrix(self, "weight", compute, self.output_size, x.shape[-1])
        weight = widen_matrix(weight, compute)
        if count is None:
            y = frozen_matmul(x, weight)
        else:
            y = packed_matmul(x, weight, count, compute.token_block_size)
        if self.name in self.config.biased:
            y += self.param("bias", nn.initializers.zeros, (self.output_size,)).astype(y.dtype)
        if self.has_variable("lora", "a"):
            factors: list[Array] = [self.get_variable("lora", name) for name in "ab"]
            y += x @ factors[0].astype(x.dtype).T @ factors[1].astype(x.dtype).T
        return save_residual(y, compute)


class Layer(nn.Module):
    """Grouped-query attention, and a gated MLP. It also returns its tokens' keys and values."""

    config: DecoderConfig

    @nn.compact
    def __call__(
        self, x: Array, layer_type: Array, cache: KeysAndValues | None, context: Context
    ) -> tuple[Array, KeysAndValues]:
        config, packing = self.config, context.packing

        def project(name: str, size: int, y: Array) -> Array:
            return Projection(config, size, name=name)(y, packing.used_count)

        def normalize(name: str, y: Array, is_present: bool = True) -> Array:
            return Norm(config, name=f"{name}_norm")(y) if is_present else y

        def project_heads(name: str, head_count: int, y: Array) -> Array:
            """Returns `[B, key heads, M, heads of a group, head_size]`."""
            y = project(name, head_count * config.head_size, y).reshape(len(y), head_count, -1)
            if name != "v":
                y = normalize(name, y, config.has_head_norms).astype(y.dtype)
                y = rotate_features(y, context.rotations[layer_type])
            y = y.reshape(len(y), config.key_head_count, -1, config.head_size)
            return packing.unpack(y).swapaxes(1, 2)

        y = normalize("attention", x)
        queries = project_heads("q", config.head_count, y)
        keys, values = (project_heads(n, config.key_head_count, y)[:, :, :, 0] for n in "kv")
        sources = [*filter(None, [cache]), (keys, values)]
        mixed = _compute_attention(config, queries, sources, context.masks[layer_type])
        y = project("o", config.hidden_size, packing.pack(mixed))
        x += normalize("attention_output", y, config.is_gemma)

        y, activate = normalize("mlp", x), nn.silu if config.activation == "silu" else nn.gelu
        gate, up = (project(name, config.intermediate_size, y) for name in ("gate", "up"))
        y = project("down", config.hidden_size, activate(gate.astype(jnp.float32)) * up)
        return x + normalize("mlp_output", y, config.is_gemma), (keys, values)


def _compute_attention(
    config: DecoderConfig, queries: Array, sources: list[KeysAndValues], mask: Array
) -> Array:
    """Returns `[B, M, heads * head_size]`. The sources stay apart, so that no cache is copied."""
    batch_size, key_head_count, length, group_size, head_size = queries.shape
    queries = queries.reshape(batch_size, key_head_count, -1, head_size)
    parts = [jnp.matmul(queries, k.mT, preferred_element_type=jnp.float32) for k, _ in sources]
    scores = config.attention_scale * jnp.concatenate(parts, axis=-1)
    scores = jnp.where(mask.repeat(group_size, axis=1)[:, None], scores, MASKED_LOGIT)
    weights = softmax_with_residual(scores, config.compute).astype(queries.dtype)
    mixed = weights[..., -length:] @ sources[-1][1]
    if len(sources) > 1:
        mixed += weights[..., :-length] @ sources[0][1]
    mixed = mixed.reshape(batch_size, key_head_count, length, -1)
    return mixed.swapaxes(1, 2).reshape(batch_size, length, -1)


class Transformer(nn.Module):
    config: DecoderConfig

    @nn.compact
    def __call__(
        self,
        tokens: Array,
        positions: Array,
        mask: Array,
        packing: Packing | NoPacking,
        cache: KeysAndValues | None = None,
        cache_positions: Array | None = None,
    ) -> tuple[Array, Array, KeysAndValues]:
        """Runs the model up to the vocabulary projection.

        Args:
          tokens: `[B, M]`.
          positions: `[B, M]` each token's position in its sequence.
          mask: `[B, M, P + M]` the cached and the new tokens that each token follows or is.
          packing: the tokens' slots.
          cache: the keys and values of P earlier tokens, with a leading axis for the layers.
          cache_positions: `[B, P]` their positions.

        Returns:
          The states `[S, hidden_size]`, the head `[vocab_size, hidden_size]`, and each layer's keys
          and values of `tokens`.
        """
        config, compute = self.config, self.config.compute
        shape = config.vocab_size, config.hidden_size
        embedding = get_matrix(self, "embedding", compute, *shape)
        head = embedding if config.is_tied else get_matrix(self, "head", compute, *shape)
        x = from_storage(embedding[packing.pack(tokens)]).astype(jnp.float32)
        x *= config.hidden_size**0.5 if config.is_gemma else 1

        key_positions = (
            positions if cache_positions is None else jnp.hstack([cache_positions, positions])
        )
        if key_positions.shape[1] > (limit := min(rope.max_length for rope in config.ropes)):
            raise BilevelError(f"This model's rope_type is supported up to {limit} tokens.")
        is_near = positions[..., None] - key_positions[:, None] < config.sliding_window
        rotations = [rope.compute_rotations(packing.pack(positions)) for rope in config.ropes]
        masks = [mask, mask & is_near][: len(rotations)]
        context = Context(packing, jnp.stack(rotations), jnp.stack(masks))
        policy = REMATERIALIZATION_POLICIES[compute.rematerialization]
        layers: Any = nn.scan(
            nn.remat(Layer, prevent_cse=not compute.scan_layers, policy=policy),
            variable_axes={"params": 0, "lora": 0},
            split_rngs={"params": True},
            in_axes=(0, 0, nn.broadcast),
            unroll=1 if compute.scan_layers else len(config.layer_types),
            check_constancy_invariants=False,
        )
        x, new_cache = layers(config, name="layers")(
            x, jnp.array(config.layer_types), cache, context
        )
        return Norm(config, name="final_norm")(x), head, new_cache
