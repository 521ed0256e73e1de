"""The phrases that the tasks with levels share: offsets, sets of directions, maps and advice."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from envs_jax.phrases import Answer
from envs_jax.tasks import grids
from envs_jax.tasks.search import UNREACHABLE, Plan

Observation = Literal["relative", "grid"]
MAX_STATED_DISTANCE = 50


def list_offsets(sentence: str, height: int, width: int) -> list[str]:
    """Returns `sentence` with each offset between two cells of a grid, for `index_offset`."""

    def format_offset(rows: int, columns: int) -> str:
        parts = (
            (rows, "down" if rows > 0 else "up"),
            (columns, "right" if columns > 0 else "left"),
        )
        return " and ".join(f"{abs(count)} {name}" for count, name in parts if count) or "here"

    offsets = itertools.product(range(1 - height, height), range(1 - width, width))
    return [sentence.format(format_offset(*offset)) for offset in offsets]


def get_offset(origin: ArrayLike, target: ArrayLike, width: int) -> tuple[Array, Array]:
    """Returns the rows and the columns from the cell `origin` to the cell `target`."""
    (row, column), (to_row, to_column) = jnp.divmod(origin, width), jnp.divmod(target, width)
    return to_row - row, to_column - column


def get_distance(origin: ArrayLike, target: ArrayLike, width: int) -> Array:
    """Returns the Manhattan distance between two cells."""
    rows, columns = get_offset(origin, target, width)
    return jnp.abs(rows) + jnp.abs(columns)


def index_offset(origin: ArrayLike, target: ArrayLike, height: int, width: int) -> Array:
    rows, columns = get_offset(origin, target, width)
    return (rows + height - 1) * (2 * width - 1) + columns + width - 1


def list_subsets(sentence: str, names: Sequence[str]) -> list[str]:
    """Returns `sentence` with each subset of `names`, for `index_subset`."""
    masks = itertools.product((False, True), repeat=len(names))
    return [sentence.format(" ".join(itertools.compress(names, mask)) or "none") for mask in masks]


def index_subset(mask: Array) -> Array:
    return jnp.sum(mask * 2 ** jnp.arange(mask.shape[-1])[::-1], axis=-1)


def list_map_slots(words: Sequence[str], height: int, width: int) -> list[list[str]]:
    """Returns a slot of `words` for each cell. A period ends each row."""
    return ([list(words)] * (width - 1) + [[f"{word}." for word in words]]) * height


def build_advice_answer(
    advice: Sequence[str], solve: Callable[[Any], Plan], failure: str
) -> Answer:
    """Answers with the advice for a plan's first action, or with `failure` if there is none."""

    def select(world: Any) -> Array:
        plan = solve(world)
        return jnp.where(plan.distance == UNREACHABLE, len(advice), plan.action)

    return [*advice, failure], select


def build_distance_answer(sentence: str, measure: Callable[[Any], Array], failure: str) -> Answer:
    """Answers with `sentence` and a number of steps, or with `failure` for `UNREACHABLE`."""
    counts = [grids.format_count(count, "step") for count in range(MAX_STATED_DISTANCE + 1)]
    texts = [failure, *map(sentence.format, [*counts, f"over {counts[-1]}"])]
    return texts, lambda world: jnp.minimum(measure(world) - UNREACHABLE, len(texts) - 1)
