"""Any `envs_jax` environment as a benchmark. Its tasks are different maps and initial states.

The environment runs in a CPU-only worker process. JAX chooses its platforms once for each process,
so in this one it would either reserve the GPU's memory or hide the GPU from later training.
"""

import copy
import functools
import threading
import uuid
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import envs_jax
from envs_jax.common.errors import RpoError, suggest_closest
from envs_jax.gymnasium_env import GymnasiumEnv, first_seed
from envs_jax.host.remote import RemoteObject
from envs_jax.registry import find_factory
from rpo.benchmark import Action, Benchmark, Task
from rpo.benchmarks import BENCHMARK_NAMES

MAX_TASKS = 10_000
SAMPLES_PER_TASK = 10  # An environment may have fewer distinct tasks than are requested.
TIMEOUT_SECONDS = 3600
INSTRUCTIONS = "Play a game, one action at a time."

type Overrides = tuple[tuple[str, Any], ...]  # The options that a task's variation sets.


def benchmark(env: str, tasks: int = 60, vary: bool = True, **options: Any) -> Benchmark:
    """Builds up to `tasks` distinct tasks of an environment, which gets the other `options`.

    Without `vary`, all tasks use the default map and differ only in their seeds.
    """
    if not 1 <= tasks <= MAX_TASKS:
        raise RpoError(f"tasks must be from 1 to {MAX_TASKS}, not {tasks}.")
    if ":" not in env and env not in envs_jax.names():
        suggestion = suggest_closest(env, [*BENCHMARK_NAMES, *envs_jax.names()])
        raise RpoError(f"Unknown benchmark {env!r}.{suggestion}")
    factory = None if ".py:" in env else find_factory(env)  # The worker imports a file itself.
    worker = RemoteObject(functools.partial(_Worker, env, factory, options), f"The worker of {env}")
    lock = threading.Lock()

    def call_worker(method: str, *arguments: Any) -> Any:
        with lock:
            return worker.call(TIMEOUT_SECONDS, method, *arguments)

    task_list, action_names, max_steps = call_worker("sample_tasks", tasks, vary)
    actions = [Action(name, name) for name in action_names]
    start = functools.partial(_EpisodeProxy, call_worker)
    return Benchmark(task_list, actions, start, INSTRUCTIONS, max_steps=max_steps, name=env)


class _EpisodeProxy:
    """A `TextEnv` that forwards one episode to the worker. The task's seed fixes its randomness."""

    def __init__(self, call_worker: Callable[..., Any], task: Task) -> None:
        self._call_worker, self._setup, self._id = call_worker, task.setup, uuid.uuid4()

    def reset(self, **_: Any) -> tuple[str, dict[str, Any]]:
        return self._call_worker("reset_episode", self._id, *self._setup)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        return self._call_worker("step_episode", self._id, action)

    def close(self) -> None:
        self._call_worker("close_episode", self._id)


class _Worker:
    """Holds the environment's variants and the open episodes, in the worker process."""

    def __init__(self, name: str, factory: Any, options: dict[str, Any]) -> None:
        if factory and name not in envs_jax.names():
            envs_jax.register(name, factory)
        self._options, self._episodes = options, dict[uuid.UUID, GymnasiumEnv]()
        self._get_env = functools.cache(lambda pairs: envs_jax.make(name, **dict(pairs) | options))
        self._get_adapter = functools.cache(lambda pairs: GymnasiumEnv(self._get_env(pairs)))

    def sample_tasks(self, count: int, vary: bool) -> tuple[list[Task], tuple[str, ...], int]:
        """Returns the tasks, the actions and the largest time limit."""
        default_env, tasks = self._get_env(()), dict[Any, Task]()
        for seed in range(count * SAMPLES_PER_TASK):
            variation = default_env.variation(np.random.default_rng(seed)) if vary else {}
            overrides = tuple(item for item in variation.items() if item[0] not in self._options)
            env = self._get_env(overrides)
            leaves = jax.tree.leaves(env.start(jax.random.key(first_seed(seed))))
            initial_state = repr([np.asarray(leaf).tolist() for leaf in leaves])
            task = Task(env.task or "Get the most reward.", setup=(overrides, seed))
            tasks.setdefault((task.goal, initial_state) if vary else seed, task)
            if len(tasks) == count:
                break
        time_limit = max(self._get_env(task.setup[0]).time_limit for task in tasks.values())
        return list(tasks.values()), default_env.actions, time_limit

    def reset_episode(self, episode_id: uuid.UUID, overrides: Overrides, seed: int) -> Any:
        # Shallow copies share the compiled functions.
        self._episodes[episode_id] = copy.copy(self._get_adapter(overrides))
        return self._episodes[episode_id].reset(seed=seed)

    def step_episode(self, episode_id: uuid.UUID, action: str) -> Any:
        if episode_id not in self._episodes:
            raise RpoError("The episode is not open. Call reset first.")
        return self._episodes[episode_id].step(action)

    def close_episode(self, episode_id: uuid.UUID) -> None:
        self._episodes.pop(episode_id, None)
