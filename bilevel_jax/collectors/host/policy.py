"""Calls any policy from the host, one compiled program for each shape of input."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from bilevel_jax.config import PolicyConfig
from bilevel_jax.execution.bucketing import group_by_shape, stack_rows
from bilevel_jax.execution.executors import Executor
from bilevel_jax.execution.parallel import ReplicatedFunction
from bilevel_jax.policies.policy import Policy, PolicyFactory, View, get_chunk_plan
from bilevel_jax.types import Params, Prediction, PyTree

MIN_BATCH_SIZE = 64


class HostPolicy:
    """A `PolicyFactory` whose policies have a compiled `update`, and a batched `predict_rows`."""

    def __init__(self, factory: PolicyFactory, config: PolicyConfig, executor: Executor) -> None:
        self._factory, self._executor, self._policy = factory, executor, factory(config)
        self.ragged = self._policy.ragged
        self._predict = ReplicatedFunction(self._predict_batch)
        self._update = ReplicatedFunction(lambda config, *rest: factory(config).update(*rest))
        self._read = jax.jit(self._read_and_count)

    def __call__(self, config: PolicyConfig) -> Policy:
        policy = self._factory(config)  # A ragged one compiles each bucket's gradient itself.
        update = policy.update if self.ragged else functools.partial(self._update, config)
        return policy._replace(update=update)

    def read(self, view: View) -> tuple[PyTree, int]:
        """Returns the inputs, and their number of tokens."""
        has_strings = view.state is None
        return self._read_and_count(view) if has_strings else jax.device_get(self._read(view))

    def predict_rows(
        self, config: PolicyConfig, base_params: Params, state: PyTree, rows: Sequence[PyTree]
    ) -> list[Prediction]:
        predictions: dict[int, Prediction] = {}
        for bucket in group_by_shape(rows):
            size = MIN_BATCH_SIZE
            if self.ragged:
                plan = get_chunk_plan(self._policy, stack_rows([rows[bucket[0]]]))
                size = max(size, plan.chunk_size)
            for indices in (bucket[first : first + size] for first in range(0, len(bucket), size)):
                inputs = stack_rows([rows[index] for index in np.resize(indices, size)])
                active_mask = np.arange(size) < len(indices)
                outputs = self._predict(config, base_params, state, inputs, active_mask)
                predictions |= zip(indices, map(Prediction, *jax.device_get(outputs)), strict=False)
        return [predictions[index] for index in range(len(rows))]

    def _read_and_count(self, view: View) -> tuple[PyTree, Any]:
        inputs = self._policy.read(view)
        return inputs, self._policy.count_tokens(inputs)

    def _predict_batch(
        self, config: PolicyConfig, base_params: Params, state: PyTree, inputs: PyTree, mask: Array
    ) -> Prediction:
        predict = functools.partial(self._factory(config).predict, base_params, state)
        plan = get_chunk_plan(self._policy, inputs)
        return self._executor.apply(predict, inputs, mask, None, plan)[0]
