"""Stores the tokens of a batch as a prefix tree, so that a decoder computes each prefix once."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bilevel_jax.models.matmul import frozen_matmul, multiply_cotangent


class Packing(NamedTuple):
    """Maps B rows of M tokens to S slots, of which the first `used_count` are used.

    Attributes:
      slots: `[B, M]` each token's slot. Tokens with equal prefixes have the same one.
      sources: `[S]` the first token of each slot, as an index into the flattened rows.
      used_count: `[]`.
    """

    slots: Array
    sources: Array
    used_count: Array

    def pack(self, rows: Array) -> Array:
        return rows.reshape(-1, *rows.shape[2:])[self.sources]

    def unpack(self, packed: Array) -> Array:
        return packed[self.slots]


class NoPacking(NamedTuple):
    """Gives each token its own slot. `slots` `[B, M]` only carries the shape."""

    slots: Array
    used_count: None = None

    def pack(self, rows: Array) -> Array:
        return rows.reshape(-1, *rows.shape[2:])

    def unpack(self, packed: Array) -> Array:
        return packed.reshape(*self.slots.shape, *packed.shape[1:])


def build_packing(tokens: Array, mask: Array, block_size: int | None) -> Packing | NoPacking:
    """`tokens` `[B, L]` begin the rows. Only the tokens in `mask` `[B, M]` get a slot."""
    if not block_size:
        return NoPacking(mask)
    rows, columns = jnp.arange(len(mask))[:, None], jnp.arange(mask.shape[1])
    differs = jnp.pad(tokens[:, None] != tokens, ((0, 0), (0, 0), (0, 1)), constant_values=True)
    shared_lengths = differs.argmax(axis=-1)
    is_shared = (columns < shared_lengths[..., None]) | (rows == rows.T)[..., None]
    owners = is_shared.argmax(axis=1)
    is_new = (mask & (owners == rows)).ravel()
    own_slots = jnp.maximum(jnp.cumsum(is_new) - 1, 0).reshape(mask.shape)
    (sources,) = jnp.nonzero(is_new, size=-(-mask.size // block_size) * block_size)
    return Packing(own_slots[owners, columns], sources, is_new.sum())


def _map_blocks(
    function: Callable[[Array], Array], x: Array, count: Array, block_size: int
) -> Array:
    def add_block(index: Array, y: Array) -> Array:
        block = jax.lax.dynamic_slice_in_dim(x, index * block_size, block_size)
        return jax.lax.dynamic_update_slice_in_dim(y, function(block), index * block_size, 0)

    like = jax.eval_shape(function, x)
    return jax.lax.fori_loop(0, -(-count // block_size), add_block, jnp.zeros_like(like))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def packed_matmul(x: Array, matrix: Array, count: Array, block_size: int) -> Array:
    """Like `frozen_matmul`, for only the blocks of rows that hold the first `count`."""
    return _map_blocks(lambda block: frozen_matmul(block, matrix), x, count, block_size)


def _pull_back(block_size: int, residuals: tuple[Array, Array], cotangent: Array) -> tuple:
    matrix, count = residuals
    multiply = functools.partial(multiply_cotangent, matrix)
    return _map_blocks(multiply, cotangent, count, block_size), None, None


packed_matmul.defvjp(
    lambda x, matrix, count, size: (packed_matmul(x, matrix, count, size), (matrix, count)),
    _pull_back,
)
