"""A worker process holds Gymnasium text environments, and validates what they return."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium

from envs_jax.common.errors import EnvError


class EpisodeStart(NamedTuple):
    """How to begin an episode.

    Attributes:
      seed: for `reset`.
      evaluation: whether `reset` is told that this episode is not for training.
      thought_source: the environment's thought source that answers `questions` at each step.
      questions: those questions.
      report_expert: whether to report the expert's action.
      split: the levels to start from, if the environment has any. `seed` selects them in turn.
    """

    seed: int
    evaluation: bool = False
    thought_source: str | None = None
    questions: tuple[str, ...] = ()
    report_expert: bool = False
    split: str | None = None


class WorkerStepResult(NamedTuple):
    """The result of a reset or a step. `state` has the leaves of a jittable environment's."""

    observation: str
    reward: float
    terminated: bool
    truncated: bool
    success: bool
    actions: tuple[str, ...] = ()
    thoughts: tuple[str, ...] = ()
    expert_action: str | None = None
    state: Any = None

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


def get_optional_attribute(env: gymnasium.Env, name: str, default: Any = None) -> Any:
    """Returns an attribute of an environment, under any wrappers."""
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else default


class Worker:
    """Holds an environment for each slot that it is asked for."""

    def __init__(self, make_env: Callable[[], gymnasium.Env], name: str, time_limit: int) -> None:
        self._make_env, self._name, self._time_limit = make_env, name, time_limit
        self._envs: dict[int, gymnasium.Env] = {}
        self._episodes: dict[int, tuple[EpisodeStart, int]] = {}

    def reset(self, slot: int, start: EpisodeStart) -> WorkerStepResult:
        if slot not in self._envs:
            self._envs[slot] = self._make_env()
        options: dict[str, Any] | None = {"evaluation": True} if start.evaluation else None
        if start.split:
            options = {"evaluation": start.evaluation, "split": start.split}
        observation, info = self._envs[slot].reset(seed=start.seed, options=options)
        self._episodes[slot] = start, 0
        return self._build_result(slot, observation, 0.0, False, False, info)

    def step(self, slot: int, action: str) -> WorkerStepResult:
        start, step_count = self._episodes[slot]
        self._episodes[slot] = start, step_count + 1
        return self._build_result(slot, *self._envs[slot].step(action))

    def close(self) -> None:
        for env in self._envs.values():
            env.close()

    def _build_result(
        self, slot: int, observation: Any, reward: Any, terminated: Any, truncated: Any, info: dict
    ) -> WorkerStepResult:
        env, (start, step_count) = self._envs[slot], self._episodes[slot]
        if not math.isfinite(reward):
            raise EnvError(f"{self._name} gave the reward {reward}.")
        success = bool(info.get("success", terminated and reward > 0))
        if terminated:
            return WorkerStepResult(str(observation), float(reward), True, False, success)
        truncated = bool(truncated) or step_count >= self._time_limit
        valid = info.get("valid_actions", ())
        actions = () if isinstance(valid, str) else tuple(dict.fromkeys(valid))
        if not (actions or truncated):
            raise EnvError(f'{self._name} must list some strings in info["valid_actions"].')
        if isinstance(valid, set | frozenset):  # Their order differs from process to process.
            actions = tuple(sorted(actions))
        thoughts: tuple[str, ...] = ()
        if start.thought_source:
            think = get_optional_attribute(env, "thought_sources")()[start.thought_source]
            thoughts = tuple(map(think, start.questions))
        for text in (observation, *actions, *thoughts):
            if not isinstance(text, str):
                raise EnvError(
                    f"The observations, actions and thoughts of {self._name} must be strings, "
                    f"unlike {text!r:.100}."
                )
        expert = None
        if start.report_expert and not truncated:
            expert = get_optional_attribute(env, "expert_action")()
        if expert is not None and expert not in actions:
            raise EnvError(f"The expert of {self._name} chose {expert!r}, which is not valid.")
        state = get_optional_attribute(env, "get_state_leaves", lambda: None)()
        outcome = float(reward), False, truncated, success
        return WorkerStepResult(observation, *outcome, actions, thoughts, expert, state)
