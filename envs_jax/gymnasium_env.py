"""Adapts an `Environment` to Gymnasium's interface."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces
from jax import random

from envs_jax.common.errors import EnvError, suggest_closest
from envs_jax.environment import VALIDATION, Environment, State, TimeStep, get_split
from envs_jax.factories import convert_numeric_attributes
from envs_jax.phrases import Phrases, ThoughtSource, join_phrases

type Info = dict[str, Any]

FORWARDED_METHODS = "pinned_options", "variation", "get_splits"


class GymnasiumEnv(gymnasium.Env[Any, Any]):
    """Any `Environment`, one episode at a time.

    Observations and actions are strings or, if `symbolic`, float32 vectors and indices. `info` has
    `valid_actions`, the same as an `action_mask`, and `success`. The attributes, thought sources
    and expert of `env` are forwarded. `state` is the current `State`, or None before `reset`.

    With levels, `reset` draws a training level. With the option `split`, consecutive seeds start
    that split's levels in turn. The option `evaluation` stands for the split `validation`.
    """

    phrases: Phrases
    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(
        self, env: Environment, symbolic: bool = False, render_mode: str | None = None
    ) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise EnvError(f"render_mode must be ansi or rgb_array, not {render_mode!r}.")
        self.env, self.symbolic, self.render_mode = env, symbolic, render_mode
        self._actions: tuple[Any, ...] = tuple(range(len(env.actions)) if symbolic else env.actions)
        if symbolic:
            vector = jax.eval_shape(lambda: env.symbolic(env.reset(random.key(0))[0].world))
            limit = float(np.finfo(np.float32).max)
            self.observation_space = spaces.Box(-limit, limit, vector.shape)
            self.action_space = spaces.Discrete(len(env.actions))
        else:
            self.observation_space = _build_text_space(env.phrases)
            self.action_space = _StringChoice(env.actions)

        def summarize(state: State, timestep: TimeStep) -> tuple[State, tuple[Any, ...]]:
            observation = env.symbolic(state.world) if symbolic else timestep.observation
            flags = timestep.terminated, timestep.truncated, timestep.success
            return state, (observation, timestep.reward, env.valid_actions(state.world), *flags)

        def reset(seed: int, level: int | None) -> tuple[State, tuple[Any, ...]]:
            selected = env if level is None else env.with_levels(level)
            return summarize(*selected.reset(random.key(seed)))

        self._reset = jax.jit(reset)
        self._step = jax.jit(lambda seed, *args: summarize(*env.step(random.key(seed), *args)))
        self.state: State | None = None
        for name in (*inspect.get_annotations(Environment), *FORWARDED_METHODS):
            if not hasattr(type(self), name):
                setattr(self, name, getattr(env, name))
        convert_numeric_attributes(self)

        @functools.cache  # Built on first use, and shared by shallow copies.
        def get_sources() -> dict[str, ThoughtSource]:
            items = env.thought_sources().items()
            return {name: source._replace(think=jax.jit(source.think)) for name, source in items}

        self._get_sources = get_sources
        self._expert = env.expert_action and jax.jit(env.expert_action)

    @property
    def expert_action(self) -> Callable[[], Any] | None:
        """A function that returns the expert's next action, or None if there is no expert."""
        expert = self._expert
        return (lambda: self._actions[int(expert(self._require_state().world))]) if expert else None

    def thought_sources(self) -> dict[str, Callable[[str], str]]:
        """Returns functions from a question to a thought about the current state."""

        def think(name: str, question: str) -> str:
            key = np.array([0, _sample_seed(self._thought_rng)], np.uint32)
            index, world = self.env.questions.index(question), self._require_state().world
            source: Any = self._get_sources()[name]
            return join_phrases(source.phrases, source.think(key, world, index, 0.0))

        return {name: functools.partial(think, name) for name in self._get_sources()}

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=None if seed is None else int(seed))
        # A separate generator, so that thoughts don't change the transitions.
        (self._thought_rng,) = self.np_random.spawn(1)
        observation, *_, info = self._advance(self._reset, self._select_level(seed, options or {}))
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        if action not in self._actions:
            suggestion = suggest_closest(str(action), map(str, self._actions))
            raise EnvError(f"Unknown action {action!r}.{suggestion}")
        return self._advance(self._step, self._require_state(), self._actions.index(action))

    def render(self) -> Any:
        render = self.env.render if self.render_mode == "ansi" else self.env.image
        return render(self._require_state()) if self.render_mode else None

    def _select_level(self, seed: int | None, options: Info) -> int | None:
        splits = self.env.get_splits()
        if not ("split" in options or (splits and options.get("evaluation"))):
            return None
        levels = get_split(splits, options.get("split", VALIDATION))
        return levels[(_sample_seed(self.np_random) if seed is None else seed) % len(levels)]

    def _require_state(self) -> State:
        if self.state is None:
            raise gymnasium.error.ResetNeeded("Call reset first.")
        return self.state

    def _advance(self, function: Any, *arguments: Any) -> tuple[Any, float, bool, bool, Info]:
        self.state, outputs = function(_sample_seed(self.np_random), *arguments)
        array, reward, mask, terminated, truncated, success = map(np.asarray, outputs)
        info = {
            "valid_actions": tuple(self._actions[index] for index in np.flatnonzero(mask)),
            "action_mask": mask.astype(np.int8),
            "success": bool(success),
        }
        result = array.astype(np.float32) if self.symbolic else join_phrases(self.phrases, array)
        return result, float(reward), bool(terminated), bool(truncated), info


def first_seed(seed: int) -> int:
    """Returns the seed of the key with which `GymnasiumEnv.reset(seed=seed)` starts."""
    return _sample_seed(gymnasium.utils.seeding.np_random(int(seed))[0])


def _sample_seed(generator: np.random.Generator) -> int:
    return int(generator.integers(2**31))


class _StringChoice(gymnasium.Space[str]):
    """A finite set of strings."""

    def __init__(self, choices: tuple[str, ...]) -> None:
        super().__init__(dtype=str)
        self.choices = choices

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        index = spaces.Discrete(len(self.choices), seed=self.np_random).sample(mask, probability)
        return self.choices[index]

    def contains(self, x: Any) -> bool:
        return x in self.choices

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StringChoice) and other.choices == self.choices


def _build_text_space(phrases: Phrases) -> spaces.Text:
    max_length = sum(max(map(len, slot)) + 1 for slot in phrases)
    characters = frozenset(" ".join(phrase for slot in phrases for phrase in slot) + " ")
    return spaces.Text(max_length, min_length=0, charset=characters)
