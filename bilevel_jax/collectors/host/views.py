"""Turns a worker's results into what policies read: strings, or the device's own arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bilevel_jax.policies.policy import View
from bilevel_jax.reasoners.reasoner import Reasoner, derive_key
from envs_jax import BLANK, Environment, join_phrases
from envs_jax.host.pool import HostEpisode


class TextViews:
    """Views and thoughts of strings. A policy's candidates are the valid actions."""

    blank_thought: Any = ""

    def __init__(self, reasoner: Reasoner) -> None:
        self._reasoner = reasoner

    def build_view(self, episode: HostEpisode, thought: Any = None) -> View:
        observations = tuple(result.observation for result in episode.history)
        # At a time limit there may be no actions, and only the value is used.
        actions = episode.latest.actions or ("none",)
        return View(None, observations, thought, actions, _list_past_actions(episode))

    def think(self, requests: Sequence[tuple[HostEpisode, int]], progress: float) -> list[Any]:
        return self._reasoner.answer(requests, progress)

    def think_or_skip(
        self, requests: Sequence[tuple[HostEpisode, int]], progress: float, skipped: int | None
    ) -> list[Any]:
        """Like `think`, but the choice `skipped` gets a blank thought."""
        answers = iter(self.think([pair for pair in requests if pair[1] != skipped], progress))
        return [
            self.blank_thought if choice == skipped else next(answers) for _, choice in requests
        ]

    def list_candidates(self, episode: HostEpisode) -> np.ndarray:
        """Returns each valid action's index among the policy's candidates."""
        return np.arange(len(episode.latest.actions) or 1)

    def format_thought(self, thought: Any) -> str:
        return thought


class PhraseViews(TextViews):
    """Views of a jittable environment, as on the device, so that the same parts can read them."""

    def __init__(self, reasoner: Reasoner, env: Environment, history: int) -> None:
        super().__init__(reasoner)
        self._env, self._history = env, history
        self._treedef = jax.tree.structure(jax.eval_shape(env.reset, jax.random.key(0))[0])
        self._describe = jax.jit(lambda leaves: env.describe(self._unflatten(leaves).world))
        self._think = jax.jit(reasoner.source.think)
        self.blank_thought = np.full(len(reasoner.source.phrases), BLANK, np.int32)

    def build_view(self, episode: HostEpisode, thought: Any = None) -> View:
        rows = [np.asarray(self._describe(result.state)) for result in episode.history]
        padding = ((self._history + 1 - len(rows), 0), (0, 0))
        history = np.pad(np.array(rows), padding, constant_values=BLANK)
        indices = [self._env.actions.index(text) for text in _list_past_actions(episode)]
        actions = np.array([BLANK] * (self._history - len(indices)) + indices, np.int32)
        return View(self._unflatten(episode.latest.state), history, thought, (), actions)

    def think(self, requests: Sequence[tuple[HostEpisode, int]], progress: float) -> list[Any]:
        thoughts = (
            self._think(derive_key(e, q), self._unflatten(e.latest.state).world, q, progress)
            for e, q in requests
        )
        return [np.asarray(thought, np.int32) for thought in thoughts]

    def list_candidates(self, episode: HostEpisode) -> np.ndarray:
        return np.array([self._env.actions.index(text) for text in episode.latest.actions] or [0])

    def format_thought(self, thought: Any) -> str:
        return join_phrases(self._reasoner.source.phrases, thought)

    def _unflatten(self, leaves: list[np.ndarray]) -> Any:
        return jax.tree.unflatten(self._treedef, leaves)


def _list_past_actions(episode: HostEpisode) -> tuple[str, ...]:
    """Returns the action that followed each earlier observation of the episode's history."""
    earlier = episode.history[:-1]
    indices = episode.action_indices[len(episode.action_indices) - len(earlier) :]
    return tuple(result.actions[index] for result, index in zip(earlier, indices, strict=True))
