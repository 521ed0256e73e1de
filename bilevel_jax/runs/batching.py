"""Runs of one structure as one program: each has its own thread and loop, and calls are batched."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bilevel_jax.builder import Experiment
from bilevel_jax.execution.parallel import map_over_runs
from bilevel_jax.runs.checkpoints import is_random_key
from bilevel_jax.runs.trainer import Programs, Trainer
from bilevel_jax.types import Params, PyTree, TrainState


class RunBatcher:
    """Waits until every active run has made a call, and computes the calls of one function."""

    def __init__(self, trainer: Trainer, runs_per_device: int) -> None:
        def run_episodes(
            base_params: Params, key_data: Array, state: TrainState, *options: Any
        ) -> PyTree:
            key = jax.random.wrap_key_data(key_data)
            caches = trainer.collector.init_caches(base_params, state)
            count, mode = options
            return trainer.collector.run_episodes(key, base_params, state, count, mode, caches)[0]

        # In order of priority: evaluations go first, so that the runs' iterations stay aligned.
        self._functions = {
            "run_episodes": map_over_runs(run_episodes),
            "run_iteration": map_over_runs(trainer.programs.algorithm.run_iteration),
        }
        self._base_params = trainer.base_params
        self._shape = jax.local_device_count(), runs_per_device
        self._calls: dict[str, list[tuple[PyTree, Future]]] = {name: [] for name in self._functions}
        self._lock, self._active_count = threading.Lock(), 0

    def set_run_count(self, run_count: int) -> None:
        self._active_count = run_count

    @contextlib.contextmanager
    def register_run(self) -> Iterator[None]:
        """After this block, the other runs no longer wait for this one."""
        try:
            yield
        finally:
            with self._lock:
                self._active_count -= 1
                self._dispatch_if_ready()

    def call(self, name: str, *arguments: Any) -> PyTree:
        future: Future[PyTree] = Future()
        with self._lock:
            self._calls[name].append((jax.device_get(arguments), future))
            self._dispatch_if_ready()
        return future.result()

    def _dispatch_if_ready(self) -> None:
        if not 0 < self._active_count == sum(map(len, self._calls.values())):
            return
        name = next(name for name, calls in self._calls.items() if calls)
        (arguments, futures), self._calls[name] = zip(*self._calls[name], strict=True), []

        def stack(*leaves: Any) -> Any:  # Repeats fill the program's fixed shape.
            stacked = (jnp if is_random_key(leaves[0]) else np).stack(leaves)
            return stacked[np.resize(range(len(leaves)), self._shape)]

        try:
            outputs = self._functions[name](self._base_params, *jax.tree.map(stack, *arguments))
            outputs = jax.device_get(outputs)
            for index, future in zip(np.ndindex(self._shape), futures, strict=False):
                future.set_result(jax.tree.map(lambda leaf, index=index: leaf[index], outputs))
        except BaseException as error:
            for future in futures:
                future.set_exception(error)


class BatchedTrainer(Trainer):
    """One run of a `RunBatcher`. Its state is on the host between calls."""

    def __init__(self, experiment: Experiment, programs: Programs, batcher: RunBatcher) -> None:
        super().__init__(experiment, programs)
        self._batcher = batcher

    def precompile(self, state: TrainState, training: bool = True, evaluation: bool = True) -> None:
        pass

    def run_iteration(self, state: TrainState) -> PyTree:
        return self._batcher.call("run_iteration", state)

    def run_episodes(self, key: Array, state: TrainState, *options: Any) -> PyTree:
        return self._batcher.call("run_episodes", jax.random.key_data(key), state, *options)
