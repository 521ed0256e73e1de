"""A pool of worker processes that step the episodes of a Gymnasium text environment."""

import dataclasses
import functools
import numbers
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium

from envs_jax.common.errors import EnvError
from envs_jax.host.remote import RemoteObject, WorkerTimeoutError
from envs_jax.host.workers import EpisodeStart, Worker, WorkerStepResult, get_optional_attribute

MAX_DEFAULT_WORKERS = 16
EVALUATION_SLOTS = range(-16, 0)  # A slot is one instance. Training's are numbered from 0.


@dataclasses.dataclass(frozen=True)
class TextEnvSpec:
    """The optional attributes of a Gymnasium text environment, as in an `Environment`."""

    time_limit: int
    source_names: tuple[str, ...]
    expert_action: bool  # Whether it has one.
    pinned: dict[str, Any]
    splits: Mapping[str, range]
    task: str = ""
    action_request: str = "Question: what should you choose?"
    questions: tuple[str, ...] = ()
    situations: Sequence[str] = ()
    history: int = 0
    default_action_history: int = 0
    reward_scale: float = 1.0
    version: int = 1
    compatible_versions: tuple[int, ...] = ()

    def pinned_options(self) -> dict[str, Any]:
        return self.pinned

    def get_splits(self) -> Mapping[str, range]:
        return self.splits


def read_spec(env: gymnasium.Env, name: str) -> TextEnvSpec:
    """Reads and validates the attributes of `env`, and closes it."""
    get = functools.partial(get_optional_attribute, env)
    defaults: dict[str, Any] = {f.name: f.default for f in dataclasses.fields(TextEnvSpec)[5:]}
    values = {key: type(default)(get(key, default)) for key, default in defaults.items()}
    time_limit = get("time_limit") or get("_max_episode_steps")
    sources, pinned = tuple(get("thought_sources", dict)()), get("pinned_options", dict)()
    has_expert, splits = get("expert_action") is not None, get("get_splits", dict)()
    env.close()
    if not isinstance(time_limit, numbers.Integral) or int(time_limit) < 1:
        raise EnvError(f"{name} needs a `time_limit`: an episode's most steps, not {time_limit!r}.")
    if sources and not values["questions"]:
        raise EnvError(f"{name} has thought sources, but no `questions`.")
    return TextEnvSpec(int(time_limit), sources, has_expert, pinned, splits, **values)


class HostEpisode(NamedTuple):
    """An episode in progress.

    Attributes:
      start: how it began.
      action_indices: the index of each action taken among the valid ones. They replay it.
      history: the latest results, the current one last.
      episode_return: the sum of its rewards.
      success: whether any step was a success.
    """

    start: EpisodeStart
    action_indices: tuple[int, ...]
    history: tuple[WorkerStepResult, ...]
    episode_return: float = 0.0
    success: bool = False

    @property
    def latest(self) -> WorkerStepResult:
        return self.history[-1]


type EpisodesBySlot = dict[int, HostEpisode]


class WorkerPool:
    """Each worker starts at its first call. `wait_seconds` is all the time spent waiting."""

    def __init__(
        self,
        make_env: Callable[[], gymnasium.Env],
        name: str,
        time_limit: int,
        history: int = 0,
        worker_count: int | None = None,
        timeout: float = 120.0,
    ) -> None:
        make_worker = functools.partial(Worker, make_env, name, time_limit)
        count = worker_count or min(os.cpu_count() or 1, MAX_DEFAULT_WORKERS)
        self._workers = [RemoteObject(make_worker, f"A worker of {name}") for _ in range(count)]
        self._history, self._timeout, self.wait_seconds = history, timeout, 0.0

    def reset(self, starts: Mapping[int, EpisodeStart]) -> EpisodesBySlot:
        results = self._call("reset", starts)
        return {slot: HostEpisode(starts[slot], (), (results[slot],)) for slot in starts}

    def step(self, episodes: EpisodesBySlot, action_indices: Mapping[int, int]) -> EpisodesBySlot:
        """Returns the episodes that have an action index, after that action."""
        actions = {s: episodes[s].latest.actions[index] for s, index in action_indices.items()}
        return {
            slot: HostEpisode(
                episodes[slot].start,
                (*episodes[slot].action_indices, action_indices[slot]),
                (*episodes[slot].history, result)[-self._history - 1 :],
                episodes[slot].episode_return + result.reward,
                episodes[slot].success or result.success,
            )
            for slot, result in self._call("step", actions).items()
        }

    def run_complete_episodes(
        self, starts: Sequence[EpisodeStart], choose: Callable[[list[HostEpisode]], Sequence[int]]
    ) -> Iterator[HostEpisode]:
        """Plays each start to its end, in slots that training doesn't use."""
        pending, active = iter(starts), dict[int, HostEpisode]()
        while True:
            free_slots = [slot for slot in EVALUATION_SLOTS if slot not in active]
            active |= self.reset(dict(zip(free_slots, pending, strict=False)))
            if not active:
                return
            stepped = self.step(active, dict(zip(active, choose([*active.values()]), strict=True)))
            active = {slot: episode for slot, episode in stepped.items() if not episode.latest.done}
            yield from (episode for episode in stepped.values() if episode.latest.done)

    def close(self) -> None:
        """Terminates the worker processes."""
        for worker in self._workers:
            worker.close()

    def _call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, WorkerStepResult]:
        """Keeps at most one call pending in each worker, so that no pipe fills up."""
        start_time, results = time.perf_counter(), dict[int, WorkerStepResult]()
        queues: dict[RemoteObject, list[int]] = {}
        for slot in arguments:
            queues.setdefault(self._workers[slot % len(self._workers)], []).append(slot)
        try:
            while pending := {worker: queue.pop() for worker, queue in queues.items() if queue}:
                for worker, slot in pending.items():
                    worker.send(method, slot, arguments[slot])
                results |= {slot: worker.receive(self._timeout) for worker, slot in pending.items()}
        except WorkerTimeoutError as error:
            message = f"{error} `bilevel resume` continues from a run's last checkpoint."
            raise EnvError(message) from error
        self.wait_seconds += time.perf_counter() - start_time
        return {slot: results[slot] for slot in arguments}
