"""Text inside `jit`: a text is a row of slots, and an index selects the phrase for each slot."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

type Phrases = Sequence[Sequence[str]]  # The possible phrases of each slot.
type Answer = tuple[Sequence[str], Callable[[Any], ArrayLike]]  # Texts, and a selector of one.
BLANK = -1  # The index that leaves a slot empty.


def join_phrases(phrases: Phrases, indices: ArrayLike) -> str:
    """Returns the phrases that `indices` `[slots]` select, joined by spaces."""
    pairs = zip(phrases, np.asarray(indices).tolist(), strict=True)
    return " ".join(slot[index] for slot, index in pairs if index != BLANK and slot[index])


class ThoughtSource(NamedTuple):
    """A reasoner: it answers a question about a world with a thought.

    Attributes:
      phrases: the slots of a thought.
      think: a pure function `(key, world, question, progress) -> indices [slots]`. `question` is
        an index into the environment's questions, and `progress` goes from 0 to 1 in training.
    """

    phrases: Phrases
    think: Callable[[Array, Any, Array, Array], Array]

    def map_world(self, function: Callable[[Any], Any]) -> "ThoughtSource":
        """Returns a source that passes `function(world)` to this one."""
        return self._replace(
            think=lambda key, world, *args: self.think(key, function(world), *args)
        )


def thought_table(
    thoughts: Sequence[Sequence[str]], situation: Callable[[Any], Array]
) -> ThoughtSource:
    """Returns a source that answers with `thoughts[situation(world)][question]`."""
    indices: dict[str, int] = {}
    table = np.array([[indices.setdefault(text, len(indices)) for text in row] for row in thoughts])

    def think(key: Array, world: Any, question: Array, progress: Array) -> Array:
        return jnp.take(table, situation(world), axis=0)[question][None]

    return ThoughtSource([tuple(indices)], think)


def thoughts_by_question(*answers: Answer) -> ThoughtSource:
    """Returns a source that answers with `texts[select(world)]`.

    Each question has one pair `texts, select`. Use it where there are too many worlds for a table.
    """
    texts = tuple(dict.fromkeys(text for choices, _ in answers for text in choices))
    text_indices = {text: index for index, text in enumerate(texts)}
    tables = [np.array([text_indices[text] for text in choices]) for choices, _ in answers]

    def think(key: Array, world: Any, question: Array, progress: Array) -> Array:
        selections = [jnp.asarray(select(world), jnp.int32) for _, select in answers]
        return jnp.stack(list(map(jnp.take, tables, selections)))[question][None]

    return ThoughtSource([texts], think)
