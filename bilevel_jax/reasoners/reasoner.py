"""The `Reasoner` record, and the reasoners that are scripted or read from a table."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bilevel_jax.errors import BilevelError
from bilevel_jax.reasoners.table import ThoughtTable, normalize_text
from envs_jax import Environment, ThoughtSource, join_phrases, thought_table
from envs_jax.host.pool import HostEpisode, TextEnvSpec

NO_THOUGHTS = ThoughtSource((), lambda key, world, question, progress: jnp.zeros(0, jnp.int32))

type TextAnswerer = Callable[[Sequence[tuple[HostEpisode, str]]], list[str]]


@dataclasses.dataclass(frozen=True)
class Reasoner:
    """Answers with phrase indices from `source`, or else with strings, on the host only.

    Attributes:
      name: what results call it.
      questions: what it can be asked, in the order that the prompt policy reads.
      source: a pure function of the world. A Gymnasium environment's world is its observation.
      table: the table that `source` reads, if any.
      worker_source: the name of a Gymnasium environment's own source, which its workers run.
      answer_texts: returns the thought for each pair of an episode and a question's text.
    """

    name: str
    questions: tuple[str, ...]
    source: ThoughtSource = NO_THOUGHTS
    table: ThoughtTable | None = None
    worker_source: str | None = None
    answer_texts: TextAnswerer | None = None

    @property
    def uses_thoughts(self) -> bool:
        return bool(self.source.phrases or self.worker_source or self.answer_texts)

    def answer(self, requests: Sequence[tuple[HostEpisode, int]], progress: float) -> list[str]:
        """Returns the thought for each pair of an episode and a question's index, as a string."""
        if self.answer_texts:
            return self.answer_texts([(episode, self.questions[q]) for episode, q in requests])
        if self.worker_source:
            return [episode.latest.thoughts[question] for episode, question in requests]
        thoughts = (
            self.source.think(derive_key(episode, q), episode.latest.observation, q, progress)  # type: ignore[arg-type]
            for episode, q in requests
        )
        return [join_phrases(self.source.phrases, thought) for thought in thoughts]

    def reorder_questions(self, questions: Sequence[str]) -> "Reasoner":
        """Returns the reasoner with the order of `questions`, if it has the same ones."""
        own, other = (list(map(normalize_text, q)) for q in (self.questions, questions))
        if own == other or sorted(own) != sorted(other):
            return self
        indices, think = np.array([own.index(text) for text in other]), self.source.think

        def think_reordered(key: Array, world: Any, question: Array, progress: Array) -> Array:
            return think(key, world, jnp.asarray(indices)[question], progress)

        reordered = tuple(self.questions[index] for index in indices)
        source = self.source._replace(think=think_reordered)
        return dataclasses.replace(self, questions=reordered, source=source)


def derive_key(episode: HostEpisode, question: int) -> Array:
    """Returns a key that depends only on the episode's seed, its step and the question."""
    return _derive_key(episode.start.seed, len(episode.action_indices), question)


@jax.jit
def _derive_key(seed: int, *path: int) -> Array:
    return functools.reduce(jax.random.fold_in, path, jax.random.key(seed))


def build_table_reasoner(
    env: Environment | TextEnvSpec, table: ThoughtTable, path: str
) -> Reasoner:
    """Returns the reasoner that looks each thought up in a table that is matched to `env`."""
    table.check_complete(path)
    questions = tuple(table.principles)
    rows = [[row[question] for question in questions or row] for row in table.thoughts.values()]
    row_indices = {normalize_text(text): index for index, text in enumerate(table.thoughts)}

    def find_row(observation: str) -> Any:
        if (index := row_indices.get(normalize_text(observation))) is None:
            raise BilevelError(f"{path} has no thoughts for the observation {observation!r:.200}.")
        return index

    source = thought_table(rows, env.situation if isinstance(env, Environment) else find_row)
    return Reasoner(f"table by {table.model}" if table.model else "table", questions, source, table)
