"""Executors apply a model to a batch and sum its gradients, in chunks of fixed sizes.

The loops' lengths are data, so memory is capped and nothing recompiles. Every function that they
are given must treat each row independently.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from bilevel_jax.compute_config import ComputeConfig
from bilevel_jax.execution.chunking import ChunkLoop, ChunkPlan, plan_loops, rank_rows, sum_chunks
from bilevel_jax.execution.deduplication import (
    Groups,
    PredictionCache,
    find_groups,
    flatten_rows,
    list_active_rows,
    take_rows,
)
from bilevel_jax.types import Metrics, Params, PyTree

MAX_CACHE_WORDS = 2**24  # Caps a cache's memory where inputs are wide.


@dataclasses.dataclass(frozen=True)
class Executor:
    """Computes every active row or, if `compute.executor` is deduplicating, each unique one.

    The results are equal. With an `axis_name`, the chunks are divided among that axis's devices.
    """

    compute: ComputeConfig = dataclasses.field(default_factory=ComputeConfig)
    axis_name: str | None = None

    def init_cache(self, inputs: PyTree, outputs: PyTree, slot_count: int) -> PyTree:
        """Returns an empty cache for batches whose rows are shaped like those given."""
        if self.compute.executor == "dense":
            return None
        rows = jax.eval_shape(flatten_rows, inputs)
        slot_count = min(slot_count, MAX_CACHE_WORDS // rows.shape[1])
        return PredictionCache(
            jnp.zeros(slot_count, bool), *_build_zeros((rows, outputs), slot_count)
        )

    def apply(
        self,
        function: Callable[[PyTree], PyTree],
        inputs: PyTree,
        active_mask: Array,
        cache: PredictionCache | None,
        chunk_size: int | ChunkPlan,
    ) -> tuple[PyTree, PredictionCache | None, Array]:
        """Returns `function(inputs)`, the new cache, and `[B]` which rows had to be computed.

        Rows outside `active_mask` `[B]` get undefined outputs.
        """
        rows, missing_mask, batch_size = flatten_rows(inputs), active_mask, len(active_mask)
        if cache is not None:
            is_cached, cached_outputs = cache.look_up(rows)
            missing_mask &= ~is_cached
        groups, loops = self._schedule(
            rows, missing_mask, chunk_size, self.compute.forward_divisors
        )

        def add_chunk(loop: ChunkLoop, first: Array, table: PyTree) -> PyTree:
            chunk = loop.get_chunk(inputs, groups, first)
            if batch_size == 1:  # XLA would hoist a constant chunk, and always compute it.
                chunk = jax.tree.map(lambda x: jnp.where(first == 0, x, jnp.zeros_like(x)), chunk)
            indices = first + jnp.arange(loop.size)  # Rows past the limit may have lost tokens.
            indices = jnp.where(indices < loop.limit, indices, batch_size)
            return jax.tree.map(
                lambda old, new: old.at[indices].set(new, mode="drop"), table, function(chunk)
            )

        shapes = jax.eval_shape(function, _get_shapes(inputs, loops[-1].size))  # A reused trace.
        table = _build_zeros(shapes, batch_size)
        table = sum_chunks(loops, add_chunk, table, self.axis_name)
        outputs = take_rows(table, groups.group_indices)
        if cache is not None:
            outputs = jax.tree.map(
                lambda new, old: jax.vmap(jnp.where)(missing_mask, new, old),
                outputs,
                cached_outputs,
            )
            cache = cache.insert(rows, outputs, missing_mask)
        is_first = groups.order[groups.starts[groups.group_indices]] == jnp.arange(batch_size)
        return outputs, cache, missing_mask & is_first

    def compute_gradient(
        self,
        function: Callable[[Params, PyTree], PyTree],
        loss: Callable[[PyTree, PyTree], Metrics],
        params: Params,
        inputs: PyTree,
        samples: PyTree,
        chunk_size: int | ChunkPlan,
        active_mask: Array | None = None,
    ) -> tuple[Metrics, Params]:
        """Returns a per-sample loss's means over a batch, with `distinct_inputs`, and its gradient.

        Args:
          function: `(params, inputs) -> outputs` on a batch.
          loss: `(outputs, sample) -> scalars` for one row. The one named `loss` is differentiated.
          params: what to differentiate in.
          inputs: the batch of inputs.
          samples: what else the loss needs of each row.
          chunk_size: the most rows that `function` gets at once.
          active_mask: `[B]` which rows count; by default all. The others add 0 to the mean.
        """
        rows = flatten_rows(inputs)
        batch_size, block_size = len(rows), min(self.compute.loss_block_size, len(rows))
        mask = jnp.ones(batch_size, bool) if active_mask is None else active_mask
        groups, loops = self._schedule(rows, mask, chunk_size, self.compute.gradient_divisors)

        def add_chunk(loop: ChunkLoop, first: Array, totals: PyTree) -> PyTree:
            chunk = loop.get_chunk(inputs, groups, first)
            outputs, pull_back = jax.vjp(lambda params: function(params, chunk), params)
            start = groups.starts[first]
            end = groups.starts[jnp.minimum(first + loop.size, loop.limit)]

            def compute_block_loss(outputs: PyTree, block: Array) -> tuple[Array, Metrics]:
                positions = start + block * block_size + jnp.arange(block_size)
                indices = groups.order[jnp.minimum(positions, end - 1)]
                block_outputs = take_rows(outputs, groups.group_indices[indices] - first)
                values = jax.vmap(loss)(block_outputs, take_rows(samples, indices))
                means = {
                    k: jnp.sum(v, where=positions < end) / batch_size for k, v in values.items()
                }
                return means["loss"], means

            def add_block(block: Array, sums: PyTree) -> PyTree:
                return _add_trees(sums, jax.grad(compute_block_loss, has_aux=True)(outputs, block))

            # A chunk's samples are contiguous in `order`, so each one is visited once.
            block_count = (end - start + block_size - 1) // block_size
            sums = (jax.tree.map(jnp.zeros_like, outputs), totals[0])
            cotangents, metrics = jax.lax.fori_loop(0, block_count, add_block, sums)
            return metrics, _add_trees(totals[1], pull_back(cotangents)[0])

        outputs = jax.eval_shape(function, params, _get_shapes(inputs, loops[-1].size))
        metrics = jax.eval_shape(jax.vmap(loss), outputs, _get_shapes(samples, loops[-1].size))
        zeros = {name: jnp.zeros(()) for name in metrics}, jax.tree.map(jnp.zeros_like, params)
        metrics, gradient = sum_chunks(loops, add_chunk, zeros, self.axis_name)
        return metrics | {"distinct_inputs": groups.total}, gradient

    def _schedule(
        self, rows: Array, active_mask: Array, chunk_size: int | ChunkPlan, divisors: Sequence[int]
    ) -> tuple[Groups, list[ChunkLoop]]:
        plan = chunk_size if isinstance(chunk_size, ChunkPlan) else ChunkPlan(chunk_size)
        if self.compute.executor == "dense":
            groups = list_active_rows(active_mask, rank_rows(plan))
        else:
            groups = find_groups(rows, active_mask, rank_rows(plan), plan.locality)
        return groups, plan_loops(plan, groups, divisors)


def _get_shapes(tree: PyTree, row_count: int) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((row_count, *x.shape[1:]), x.dtype), tree)


def _build_zeros(tree: PyTree, row_count: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((row_count, *x.shape[1:]), x.dtype), tree)


def _add_trees(left: PyTree, right: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, left, right)
