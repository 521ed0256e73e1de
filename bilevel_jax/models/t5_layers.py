"""T5 and Flan-T5 as Linen modules, with a decoder that reads a tree instead of a sequence.

The frozen weights are the collection `params`, and an adapter is the collection `lora`. Layers
are stacked on a leading axis and scanned, so that compile time doesn't grow with depth. Matrices
are `[out, in]`, as in the published files. There is no dropout.
"""

import dataclasses
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bilevel_jax.compute_config import ComputeConfig
from bilevel_jax.models.matmul import (
    REMATERIALIZATION_POLICIES,
    from_storage,
    frozen_matmul,
    get_activation_dtype,
    get_matrix,
    save_residual,
    softmax_with_residual,
)
from bilevel_jax.types import MASKED_LOGIT, PAD_TOKEN

FLOAT32 = ComputeConfig()


@dataclasses.dataclass(frozen=True)
class T5Config:
    """The architecture, under the names of Hugging Face's `config.json`, and how to compute it."""

    vocab_size: int
    d_model: int
    d_kv: int
    d_ff: int
    num_heads: int
    num_layers: int
    num_decoder_layers: int
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: str = "relu"
    decoder_start_token_id: int = 0
    scale_decoder_outputs: bool = True
    compute: ComputeConfig = FLOAT32


def compute_position_buckets(
    config: T5Config, distance: np.ndarray, bidirectional: bool
) -> np.ndarray:
    """Returns the bias bucket of each distance from query back to key: exact, then logarithmic."""
    bucket_count = config.relative_attention_num_buckets // (2 if bidirectional else 1)
    exact_count, size = bucket_count // 2, np.abs(distance)
    spread = np.log2(np.maximum(size, exact_count) / exact_count)
    spread /= np.log2(config.relative_attention_max_distance / exact_count)
    far = exact_count + (spread * (bucket_count - exact_count)).astype(int)
    buckets = np.where(size < exact_count, size, np.minimum(far, bucket_count - 1))
    return buckets + bucket_count * (distance < 0)


class Projection(nn.Module):
    """A frozen matrix `[output_size, input_size]`, plus `b @ a` if the adapter has factors."""

    config: T5Config
    output_size: int
    input_size: int

    def setup(self) -> None:
        self.weight = get_matrix(
            self, "weight", self.config.compute, self.output_size, self.input_size
        )
        has_adapter = self.has_variable("lora", "a")
        self.factors: list[Array] = [
            self.get_variable("lora", name) for name in "ab" if has_adapter
        ]

    def __call__(self, x: Array) -> Array:
        return self.add_adapter(x, frozen_matmul(x, self.weight))

    def add_adapter(self, x: Array, y: Array) -> Array:
        """Adds the adapter's part to `y`, the product of `x` with the frozen matrix."""
        if not self.factors:
            return y
        a, b = (factor.astype(x.dtype) for factor in self.factors)
        return y + (x.reshape(-1, self.input_size) @ a.T @ b.T).reshape(y.shape)

    def project_by_head(self, x: Array, transposed: bool = False) -> Array:
        """Multiplies `x` `[B, heads, N, features]` with each head's own rows of the matrix."""
        batch_size, head_count, node_count, _ = x.shape
        x = x.swapaxes(0, 1).reshape(head_count, batch_size * node_count, -1)
        weight = from_storage(self.weight).astype(x.dtype).reshape(head_count, -1, self.input_size)
        y = x @ (weight if transposed else weight.mT)
        if self.factors:
            a, b = (factor.astype(x.dtype) for factor in self.factors)
            b = b.reshape(*weight.shape[:2], -1)
            y += x @ b @ a if transposed else x @ a.T @ b.mT
        return y.reshape(head_count, batch_size, node_count, -1).swapaxes(0, 1)


def _project_all(config: T5Config, projections: Sequence[Projection], x: Array) -> list[Array]:
    if not config.compute.fuse_projections:
        return [projection(x) for projection in projections]
    fused = frozen_matmul(x, jnp.concatenate([projection.weight for projection in projections]))
    parts = jnp.split(fused, len(projections), axis=-1)
    return [projection.add_adapter(x, y) for projection, y in zip(projections, parts, strict=True)]


class Attention(nn.Module):
    """Attention from `x` to `source`, or to itself. T5 doesn't scale the scores."""

    config: T5Config

    @nn.compact
    def __call__(self, x: Array, source: Array | None, bias: Array, lengths: Array | None) -> Array:
        """With `lengths` `[B]`, a fused kernel masks the padding. Otherwise `bias` does."""
        config, compute = self.config, self.config.compute
        head_count, head_size, width = config.num_heads, config.d_kv, config.d_model
        q, k, v = (Projection(config, head_count * head_size, width, name=name) for name in "qkv")
        (batch_size, query_count, _), key_count = x.shape, bias.shape[-1]

        def split_heads(y: Array) -> Array:
            y = y.reshape(batch_size, -1, head_count, head_size)
            return save_residual(y.swapaxes(1, 2) if lengths is None else y, compute)

        def compute_weights(queries: Array, keys: Array) -> Array:
            scores = jnp.matmul(queries, keys.mT, preferred_element_type=jnp.float32)
            scores = scores.reshape(batch_size, head_count, query_count, key_count) + bias
            return softmax_with_residual(scores, compute).astype(x.dtype)

        if key_count == 1:  # Whatever its score, the only key gets all the weight.
            values = v(x if source is None else source).reshape(batch_size, head_count, 1, -1)
            mixed = values.repeat(query_count, axis=2)
        elif lengths is not None:
            queries, keys, values = map(split_heads, _project_all(config, (q, k, v), x))
            mixed = jax.nn.dot_product_attention(
                queries,
                keys,
                values,
                bias=bias.astype(x.dtype),
                scale=1.0,
                query_seq_lengths=lengths,
                key_value_seq_lengths=lengths,
                implementation="cudnn",
            ).swapaxes(1, 2)
        elif source is None:
            queries, keys, values = map(split_heads, _project_all(config, (q, k, v), x))
            mixed = compute_weights(queries, keys) @ values
        elif 4 * query_count * (key_count + head_size) < key_count * head_size:
            # With few queries, applying k and v to them is cheaper than applying both to `source`.
            queries = k.project_by_head(split_heads(q(x)), transposed=True)
            queries = save_residual(queries.reshape(batch_size, -1, width), FLOAT32)
            weights = compute_weights(queries, source).reshape(batch_size, -1, key_count)
            pooled = save_residual(weights @ source, FLOAT32)
            mixed = v.project_by_head(pooled.reshape(batch_size, head_count, query_count, width))
        else:
            keys, values = map(split_heads, _project_all(config, (k, v), source))
            mixed = compute_weights(split_heads(q(x)), keys) @ values
        merged = mixed.swapaxes(1, 2).reshape(batch_size, query_count, -1)
        return Projection(config, width, head_count * head_size, name="o")(merged)


class FeedForward(nn.Module):
    """ReLU in the original T5; a gated tanh-GELU in Flan-T5."""

    config: T5Config

    @nn.compact
    def __call__(self, x: Array) -> Array:
        config, is_gated = self.config, self.config.feed_forward_proj == "gated-gelu"
        names = ("wi_0", "wi_1") if is_gated else ("wi",)
        projections = [Projection(config, config.d_ff, config.d_model, name=name) for name in names]
        first, *gate = (
            save_residual(y, config.compute).astype(jnp.float32)
            for y in _project_all(config, projections, x)
        )
        hidden = nn.gelu(first) * gate[0] if is_gated else nn.relu(first)
        return Projection(config, config.d_model, config.d_ff, name="wo")(hidden.astype(x.dtype))


class Layer(nn.Module):
    """One layer; a decoder's if it is given the encoder's output and the bias that masks it."""

    config: T5Config

    @nn.compact
    def __call__(
        self, x: Array, bias: Array, lengths: Array | None, encoded: tuple[Array, Array] | None
    ) -> tuple[Array, None]:
        config = self.config

        def normalize(name: str, y: Array) -> Array:
            norm = nn.RMSNorm(config.layer_norm_epsilon, name=f"{name}_norm")
            return norm(save_residual(y, config.compute)).astype(dtype)

        dtype = get_activation_dtype(config.compute)
        attention = Attention(config, name="self_attention")
        x += attention(normalize("self_attention", x), None, bias, lengths)
        if encoded is not None:
            attention = Attention(config, name="cross_attention")
            x += attention(normalize("cross_attention", x), *encoded, None)
        x += FeedForward(config, name="feed_forward")(normalize("feed_forward", x))
        return x, None


class Stack(nn.Module):
    """The encoder or the decoder. `buckets` and `mask` broadcast to `[B, queries, keys]`."""

    config: T5Config
    layer_count: int

    @nn.compact
    def __call__(
        self, x: Array, buckets: Array, mask: Array, encoded: tuple[Array, Array] | None = None
    ) -> Array:
        config, compute = self.config, self.config.compute
        shape = (config.relative_attention_num_buckets, config.num_heads)
        table = self.param("position_bias", nn.initializers.normal(1.0), shape)
        bias, lengths = jnp.moveaxis(table[buckets], -1, 1), None
        if compute.attention == "cudnn" and encoded is None:
            lengths = mask[:, 0].sum(axis=1).clip(1)
        else:
            bias = jnp.where(mask[:, None], bias, MASKED_LOGIT)
        policy = REMATERIALIZATION_POLICIES[compute.rematerialization]
        layers = nn.scan(
            nn.remat(Layer, prevent_cse=not compute.scan_layers, policy=policy),
            variable_axes={"params": 0, "lora": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=self.layer_count,
            unroll=1 if compute.scan_layers else self.layer_count,
            check_constancy_invariants=False,
        )
        x, _ = layers(config, name="layers")(x, bias, lengths, encoded)
        return nn.RMSNorm(config.layer_norm_epsilon, name="final_norm")(x)


class EncoderDecoder(nn.Module):
    """Encodes each input once, and decodes all nodes of its tree in one pass."""

    config: T5Config

    @nn.compact
    def __call__(
        self, tokens: Array, nodes: Array, depths: Array, ancestor_mask: Array
    ) -> tuple[Array, Array]:
        """Runs the model up to the vocabulary projection.

        Args:
          tokens: `[B, L]` the encoder's input, with `PAD_TOKEN` at the end.
          nodes: `[B, N]` the decoder's input token at each node.
          depths: `[B, N]` each node's position in its sequence.
          ancestor_mask: `[B, N, N]` whether the second node is the first or an ancestor of it.

        Returns:
          The decoder's states `[B, N, d_model]`, and the matrix `[vocab_size, d_model]` whose
          product with them is the next token's logits. Callers may need only some of its rows.
        """
        config = self.config
        shape = (config.vocab_size, config.d_model)
        embedding = self.param("embedding", nn.initializers.normal(1.0), shape)
        head = get_matrix(self, "head", config.compute, *shape)

        token_mask, positions = (tokens != PAD_TOKEN)[:, None, :], np.arange(tokens.shape[1])
        buckets = compute_position_buckets(config, positions[:, None] - positions, True)[None]
        encoded = Stack(config, config.num_layers, name="encoder")(
            embedding[tokens], jnp.asarray(buckets), token_mask
        ).astype(get_activation_dtype(config.compute))

        table = jnp.asarray(compute_position_buckets(config, np.arange(nodes.shape[1]), False))
        node_buckets = table[jnp.maximum(depths[:, :, None] - depths[:, None, :], 0)]
        padding_bias = jnp.where(token_mask[:, None], 0.0, MASKED_LOGIT)
        decoder = Stack(config, config.num_decoder_layers, name="decoder")
        states = decoder(embedding[nodes], node_buckets, ancestor_mask, (encoded, padding_bias))
        return states * (config.d_model**-0.5 if config.scale_decoder_outputs else 1.0), head
