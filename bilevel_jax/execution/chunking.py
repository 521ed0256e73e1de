"""Divides groups of rows into chunks of a few fixed shapes, and those among the devices."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bilevel_jax.execution.deduplication import Groups, take_rows
from bilevel_jax.types import PyTree


class LengthBucket(NamedTuple):
    """The rows in `mask` `[B]` lose only padding when `trim` is applied to a chunk of them."""

    chunk_size: int
    mask: Array
    trim: Callable[[PyTree], PyTree]


class ChunkPlan(NamedTuple):
    """The most rows in a chunk at full width, and buckets of shorter rows, the narrowest first.

    If `is_rarely_full_width`, the buckets also compute partly filled chunks. Rows with equal
    `locality`, a pytree with the leading axis B, are computed next to each other.
    """

    chunk_size: int
    buckets: tuple[LengthBucket, ...] = ()
    is_rarely_full_width: bool = False
    locality: PyTree = None


class ChunkLoop(NamedTuple):
    """Computes chunks of `size` groups below the index `limit`, while they are `min_fill` full."""

    size: int
    limit: Array
    min_fill: ArrayLike
    trim: Callable[[PyTree], PyTree] = lambda chunk: chunk

    def get_chunk(self, inputs: PyTree, groups: Groups, first: Array) -> PyTree:
        return self.trim(take_rows(inputs, groups.get_chunk_rows(first, self.size)))


def rank_rows(plan: ChunkPlan) -> Any:
    """Returns `[B]` each row's narrowest bucket, by which the groups must be sorted."""
    return sum(~bucket.mask for bucket in plan.buckets)


def plan_loops(plan: ChunkPlan, groups: Groups, divisors: Sequence[int]) -> list[ChunkLoop]:
    """Each loop takes what the one before left. Each is a copy of the model in the program."""
    batch_size, loops = len(groups.order), []
    for size, mask, trim in plan.buckets:
        is_group = jnp.arange(batch_size) < groups.total
        limit = jnp.sum(is_group & mask[groups.order[groups.starts[:-1]]])
        if plan.is_rarely_full_width:  # With no longer rows, no wider loop would share the chunk.
            min_fill = jnp.where(limit == groups.total, 0, 0.75)
            loops.append(ChunkLoop(min(size, batch_size), limit, min_fill, trim))
        elif size < batch_size:
            loops.append(ChunkLoop(size, limit, 1, trim))
    sizes = {min(max(1, round(plan.chunk_size / divisor)), batch_size) for divisor in divisors}
    *large_sizes, smallest = sorted(sizes, reverse=True)
    if not plan.is_rarely_full_width:
        loops += [ChunkLoop(size, groups.total, 0.75) for size in large_sizes]
    return [*loops, ChunkLoop(smallest, groups.total, 0)]


def sum_chunks(
    loops: Sequence[ChunkLoop],
    add_chunk: Callable[..., PyTree],
    total: PyTree,
    axis_name: str | None,
) -> PyTree:
    """Calls `total = add_chunk(loop, first, total)` for each chunk.

    The devices take chunks in turn, and their totals, zero at first, are summed.
    """
    device_count = jax.lax.axis_size(axis_name) if axis_name else 1
    device_index: Any = jax.lax.axis_index(axis_name) if axis_name else 0

    def run_loop(loop: ChunkLoop, start: Array, total: PyTree) -> tuple[Array, PyTree]:
        stride = loop.size * device_count
        max_padding = jnp.minimum(stride - 1, jnp.int32(stride * (1 - loop.min_fill)))
        end = jnp.minimum(loop.limit, start + (loop.limit - start + max_padding) // stride * stride)
        _, total = jax.lax.while_loop(
            lambda carry: carry[0] < end,
            lambda carry: (carry[0] + stride, add_chunk(loop, *carry)),
            (start + loop.size * device_index, total),
        )
        return end, total

    start = jnp.int32(0)
    for loop in loops:
        start, total = run_loop(loop, start, total)
    return jax.lax.psum(total, axis_name) if axis_name else total
