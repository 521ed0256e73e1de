"""Finds the equal rows of a batch, and caches outputs by input.

Inputs are any pytree with a leading batch axis. Hashes only bring equal rows together: two rows
count as one only if every element is equal.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bilevel_jax.types import PyTree


class Groups(NamedTuple):
    """The active rows of a batch of B, in groups of equal rows.

    Attributes:
      total: `[]` the number of groups.
      group_indices: `[B]` each active row's group.
      order: `[B]` the rows, group after group.
      starts: `[B + 1]` where each group starts in `order`; after the last, where that one ends.
    """

    total: Array
    group_indices: Array
    order: Array
    starts: Array

    def get_chunk_rows(self, first: Array, size: int) -> Array:
        """Returns `[size]` one row of each group from `first` on. The last group is the padding."""
        return self.order[self.starts[jnp.minimum(first + jnp.arange(size), self.total - 1)]]


class PredictionCache(NamedTuple):
    """Outputs by input, valid until the params change. A row has one slot, and may be evicted.

    Attributes:
      occupied: `[slots]`.
      rows: `[slots, width]` the flattened inputs.
      outputs: a tree with the leading axis `slots`.
    """

    occupied: Array
    rows: Array
    outputs: PyTree

    def look_up(self, rows: Array) -> tuple[Array, PyTree]:
        """Returns `[B]` whether each row is cached, and the outputs of those that are."""
        slots = hash_rows(rows, 0) % len(self.rows)
        is_cached = self.occupied[slots] & jnp.all(self.rows[slots] == rows, axis=1)
        return is_cached, take_rows(self.outputs, slots)

    def insert(self, rows: Array, outputs: PyTree, mask: Array) -> "PredictionCache":
        """Returns the cache with the rows in `mask` added."""
        batch_size, capacity = len(rows), len(self.rows)
        slots = hash_rows(rows, 0) % capacity
        # One row wins each slot, so that the slot's input and output come from the same row.
        claims = jnp.where(mask, jnp.arange(batch_size), batch_size)
        winners = jnp.full(capacity, batch_size).at[slots].min(claims)
        targets = jnp.where(mask & (winners[slots] == claims), slots, capacity)
        entries = PredictionCache(mask, rows, outputs)
        return jax.tree.map(lambda old, new: old.at[targets].set(new, mode="drop"), self, entries)


def take_rows(tree: PyTree, indices: Array | np.ndarray) -> PyTree:
    """Indexes the leading axis of every leaf."""
    if isinstance(indices, jax.Array):
        tree = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda leaf: leaf[indices], tree)


def flatten_rows(inputs: PyTree) -> Array:
    """Returns `[B, width]` uint32: the bits of all leaves, concatenated."""

    def to_bits(leaf: Array) -> Array:
        widened = leaf.astype(jnp.float32) if leaf.dtype.itemsize < 4 else leaf
        return jax.lax.bitcast_convert_type(widened, jnp.uint32).reshape(len(leaf), -1)

    leaves = [leaf for leaf in jax.tree.leaves(inputs) if leaf.size]
    return jnp.concatenate([to_bits(leaf) for leaf in leaves], axis=1)


def hash_rows(rows: Array, seed: int) -> Array:
    """Returns `[B]` uint32."""
    generator = np.random.default_rng(seed)
    offsets, multipliers = generator.integers(2**32, size=(2, rows.shape[1]), dtype=np.uint32)
    mixed = ((rows ^ (rows >> 16)) + offsets) * (multipliers | 1)
    return jnp.sum(mixed ^ (mixed >> 15), axis=1, dtype=jnp.uint32)


def find_groups(rows: Array, active_mask: Array, ranks: Any = 0, locality: PyTree = None) -> Groups:
    """Groups the `rows` `[B, width]` in `active_mask` `[B]`, ordered by `ranks`, from 0 to 3.

    Rows with equal `locality`, which must be a function of the row, get adjacent groups.
    Different rows with one 29-bit hash may split a group, which costs time and changes no result.
    """
    hashes = hash_rows(rows, 1)
    if locality is not None:
        hashes = (hash_rows(flatten_rows(locality), 2) << 16) | (hashes >> 16)
    keys = (jnp.uint32(ranks) << 29) | (hashes >> 3)
    order = jnp.argsort(jnp.where(active_mask, keys, np.uint32(2**31)))
    rows = rows[order]
    differs = jnp.any(rows != jnp.roll(rows, 1, axis=0), axis=1).at[0].set(True)
    return _build_groups(order, differs & active_mask[order], active_mask.sum())


def list_active_rows(active_mask: Array, ranks: Any = 0) -> Groups:
    """Returns a group for each row in `active_mask` `[B]`, ordered by `ranks`."""
    order = jnp.argsort(jnp.where(active_mask, ranks, 4))
    return _build_groups(order, active_mask[order], active_mask.sum())


def _build_groups(order: Array, is_start: Array, active_count: Array) -> Groups:
    sorted_indices, size = jnp.cumsum(is_start) - 1, len(order)
    group_indices = jnp.zeros_like(order).at[order].set(sorted_indices, unique_indices=True)
    targets = jnp.where(is_start, sorted_indices, size + 1)
    starts = jnp.full(size + 1, active_count).at[targets].set(jnp.arange(size), mode="drop")
    return Groups(sorted_indices[-1] + 1, group_indices, order, starts)
