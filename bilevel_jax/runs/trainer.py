"""Compiles an `Algorithm` for all devices, and keeps its programs for the next run."""

import dataclasses
import functools
import json
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from bilevel_jax.algorithms.algorithm import Algorithm
from bilevel_jax.algorithms.evaluation import Evaluation, summarize_episodes
from bilevel_jax.algorithms.warm_start import generate_warm_start_batches
from bilevel_jax.builder import Experiment, get_hyperparameters, is_built_in
from bilevel_jax.collectors.collector import ActingMode, EpisodeTotals
from bilevel_jax.config import Config, is_table_path
from bilevel_jax.defaults import get_values
from bilevel_jax.execution.parallel import ReplicatedFunction, check_memory, replicate
from bilevel_jax.types import Metrics, PyTree, TrainState

# These are data, or are read only by the training loop. So are the floats of each policy.
DATA_OPTIONS = {"seed", "iterations", "stop_at_success", "wean", "warm_start", "tensorboard"}
DATA_OPTIONS |= {"warm_start_batches", "eval_interval", "checkpoint_seconds"}
DATA_OPTIONS |= {"eval_episodes", "keep_checkpoints", "logger"}
MIN_BYTES_PER_STEP = 100


class Programs:
    """The compiled functions of an algorithm. They hold no weights and no hyperparameters."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm, collector = algorithm, algorithm.collector

        def compile_function(function: Callable[..., Any], *donate_argnums: int) -> Any:
            return ReplicatedFunction(function, donate_argnums) if collector.jittable else function

        self.init_state = jax.jit(algorithm.init_state)
        self.init_caches = jax.jit(collector.init_caches)  # Only traced: empty caches are zeros.
        self.collect_rollout = compile_function(algorithm.collect_rollout, 1)
        self.update_action_policy = compile_function(algorithm.update_action_policy, 1)
        self.update_prompt_policy = compile_function(algorithm.update_prompt_policy, 1)
        self.fit_action_policy = compile_function(algorithm.fit_action_policy)
        self.run_episodes = compile_function(collector.run_episodes, 5)
        self._compute_reference_returns = functools.cache(collector.compute_reference_returns)
        self._lock = threading.Lock()

    def get_reference_returns(self) -> tuple[float, float]:
        with self._lock:  # The threads of a sweep would each compile it.
            return self._compute_reference_returns()


_latest_programs: dict[tuple[Any, ...], Programs] = {}


def get_structure(config: Config) -> str:
    """Returns the options that a compiled program depends on."""
    values = {k: v for k, v in get_values(config).items() if k not in DATA_OPTIONS}
    for name in ("prompt", "action"):
        values[name]["kl_weight"] = values[name]["kl_weight"] > 0  # It needs another pass.
        values[name] = {k: v for k, v in values[name].items() if not isinstance(v, float)}
    return json.dumps(values | {"weaning": config.wean is not None}, default=repr)


def get_programs(experiment: Experiment) -> Programs:
    """Returns the last run's programs if they are this one's too.

    Users' own code may have changed, so it is traced again and found in the persistent cache.
    """
    config, model, reasoner = experiment.config, experiment.model, experiment.reasoner
    is_reusable = is_built_in(config) and experiment.algorithm.collector.jittable
    if experiment.parts.list_names() or not is_reusable:
        return Programs(experiment.algorithm)
    thoughts = "table" if is_table_path(config.thoughts) else config.thoughts
    structure = get_structure(dataclasses.replace(config, thoughts=thoughts, init_from=None))
    contents = repr((model.fingerprint, reasoner.questions, reasoner.table))
    if (key := (structure, model.backbone, contents)) not in _latest_programs:
        _latest_programs.clear()
        _latest_programs[key] = Programs(experiment.algorithm)
    return _latest_programs[key]


class Trainer:
    """Calls an experiment's programs. A state that is passed to `run_iteration` is donated."""

    def __init__(self, experiment: Experiment, programs: Programs | None = None) -> None:
        self.base_params = replicate(experiment.model.base_params)
        model = experiment.model._replace(base_params=self.base_params)
        self.experiment, self.config = experiment._replace(model=model), experiment.config
        self.programs = programs or get_programs(experiment)
        self.collector = self.programs.algorithm.collector
        self._evaluated: tuple[TrainState, PyTree] | None = None  # A state, and its caches.

    def init_state(self) -> TrainState:
        """Returns the state before the first iteration, if a run's arrays can fit in memory."""
        config, init_state = self.config, self.programs.init_state
        step_count = config.num_envs * config.rollout_steps
        check_memory(step_count * (MIN_BYTES_PER_STEP + 4 * config.epochs), "A rollout")
        arguments = jax.random.key(config.seed), self.base_params, get_hyperparameters(config)
        shapes = jax.tree.leaves(init_state.eval_shape(*arguments))
        check_memory(2 * sum(x.size * x.dtype.itemsize for x in shapes), "The training state")
        return replicate(init_state(*arguments))

    def precompile(self, state: TrainState, training: bool = True, evaluation: bool = True) -> None:
        """Starts to compile the programs of evaluation and training, each in its own thread."""
        if self.collector.jittable:
            programs, arguments = self.programs, (self.base_params, state)
            if evaluation:
                options = np.int32(0), ActingMode().to_arrays(), self._init_caches(state)
                programs.run_episodes.precompile(jax.random.key(0), *arguments, *options)
            if training and (shapes := programs.collect_rollout.precompile(*arguments)):
                programs.update_action_policy.precompile(*arguments, shapes[1])
                programs.update_prompt_policy.precompile(*arguments, shapes[1])

    def wait_for_compilation(self) -> None:
        for program in vars(self.programs).values():
            if isinstance(program, ReplicatedFunction):
                program.wait_for_compilation()

    def run_iteration(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """`Algorithm.run_iteration`, as three programs that compile in parallel."""
        programs, base_params = self.programs, self.base_params
        state, trajectory = programs.collect_rollout(base_params, state)
        state, action_metrics = programs.update_action_policy(base_params, state, trajectory)
        state, prompt_metrics = programs.update_prompt_policy(base_params, state, trajectory)
        return state, action_metrics | prompt_metrics

    def run_warm_start(self, state: TrainState) -> TrainState:
        """Fine-tunes the action policy on the expert's episodes, in batches of a rollout's size."""
        config, base_params = self.config, self.base_params
        sizes = config.warm_start, config.warm_start_batches, config.num_envs * config.rollout_steps
        for key, samples in generate_warm_start_batches(self.collector, base_params, state, *sizes):
            state, _ = self.programs.fit_action_policy(key, base_params, state, samples)
        return state

    def evaluate(
        self, key: Array, state: TrainState, episode_count: int, mode: ActingMode
    ) -> Evaluation:
        reference = self.programs.get_reference_returns()
        totals = self.run_episodes(key, state, np.int32(episode_count), mode.to_arrays())
        return summarize_episodes(
            self.collector, totals, episode_count, mode.thoughts_disabled, reference
        )

    def run_episodes(self, key: Array, state: TrainState, *options: Any) -> EpisodeTotals:
        """Evaluations of one state share their predictions."""
        evaluated, self._evaluated = self._evaluated, None
        caches = evaluated[1] if evaluated and evaluated[0] is state else self._init_caches(state)
        totals, caches = self.programs.run_episodes(key, self.base_params, state, *options, caches)
        self._evaluated = state, caches
        return totals

    def _init_caches(self, state: TrainState) -> PyTree:
        shapes = self.programs.init_caches.eval_shape(self.base_params, state)
        return replicate(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))
