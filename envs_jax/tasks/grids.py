"""Maps, moves, shortest paths and phrases of the gridworlds. Cells are indexed row by row."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from envs_jax.common.errors import EnvError
from envs_jax.rendering import Grid, Tile

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1), "stay": (0, 0)}
DIRECTION_REQUEST = "Question: which direction should you go?"
MAX_FILE_CHARACTERS = 2**20
DIRECTIONS = (
    *("up and to the left", "up from you", "up and to the right"),
    *("to your left", "here", "to your right"),
    *("down and to the left", "down from you", "down and to the right"),
)


def format_advice(actions: Sequence[str]) -> list[str]:
    """Returns the expert's thought for each move."""
    return [f"You should go {action}." for action in actions]


def format_count(count: float, noun: str) -> str:
    return f"{count:.0f} {noun}{'' if count == 1 else 's'}"


def get_direction(origin: ArrayLike, target: ArrayLike, width: int) -> Array:
    """Returns the index in `DIRECTIONS` of the cell `target`, relative to the cell `origin`."""
    (row, column), (to_row, to_column) = jnp.divmod(origin, width), jnp.divmod(target, width)
    return 4 + 3 * jnp.sign(to_row - row) + jnp.sign(to_column - column)


def split_rows(tiles: Sequence[Tile], width: int) -> Grid:
    return [tiles[start : start + width] for start in range(0, len(tiles), width)]


def compute_neighbors(height: int, width: int, actions: Sequence[str]) -> np.ndarray:
    """Returns each move's target cell `[cells, actions]`. A move off the map stays in its cell."""
    coordinates = np.argwhere(np.ones((height, width)))[:, None] + [MOVES[name] for name in actions]
    return np.clip(coordinates, 0, (height - 1, width - 1)) @ (width, 1)


def compute_shortest_paths(
    next_cells: np.ndarray, goals: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distances `[cells, goals]`, infinite without a path, and the first actions.

    `next_cells` `[cells, actions]` is the transition table.
    """
    distances = np.where(np.arange(len(next_cells))[:, None] == goals, 0, np.inf)
    while True:
        next_distances = distances[next_cells]
        updated = np.minimum(distances, 1 + next_distances.min(axis=1))
        if np.array_equal(updated, distances):
            return distances, next_distances.argmin(axis=1)
        distances = updated


def find_reachable(is_passable: np.ndarray, start: int) -> np.ndarray:
    """Returns the mask `[height, width]` of the cells that a path connects to the cell `start`."""
    unvisited = {(row, column) for row, column in np.argwhere(is_passable).tolist()}
    reached, stack = np.zeros_like(is_passable), [divmod(start, is_passable.shape[1])]
    while stack:
        row, column = stack.pop()
        reached[row, column] = True
        neighbors = {(row + rows, column + columns) for rows, columns in MOVES.values()}
        stack += neighbors & unvisited
        unvisited -= neighbors
    return reached


def read_rows(
    kind: str, source: str | Sequence[str], letters: str, presets: Mapping[str, str], max_side: int
) -> tuple[str, ...]:
    """Parses a map or layout: a preset's name, a file, a list, or rows separated by `/` or commas.

    Letter case, blank lines, and a spreadsheet's delimiters and quotes are ignored.
    """
    text = presets.get(source.lower(), source) if isinstance(source, str) else "/".join(source)
    cells = ", ".join(letters)
    if isinstance(source, str) and not re.fullmatch(rf"(?i)[{re.escape(letters)}/,\s]*", text):
        try:
            with Path(source).expanduser().open(encoding="utf-8-sig") as file:
                text = file.read(MAX_FILE_CHARACTERS + 1)
        except (OSError, ValueError) as error:
            raise EnvError(
                f"The {kind} {source[:80]!r} is not a name ({', '.join(presets)}), not rows of "
                f"{cells}, and not a readable UTF-8 file ({type(error).__name__})."
            ) from error
    separators = r"[\r\n]" if re.search(r"\S\s*[\r\n]\s*\S", text) else r"[/,]"
    lines = re.split(separators, text.upper())
    rows = tuple(row for line in lines if (row := re.sub(r'[\s,;"/]', "", line)))
    if len(text) > MAX_FILE_CHARACTERS or max([len(rows), *map(len, rows)]) > max_side:
        raise EnvError(f"A {kind} may have at most {max_side} rows and {max_side} columns.")
    for index, row in enumerate(rows, 1):
        if invalid := [letter for letter in row if letter not in letters]:
            raise EnvError(f"Row {index} of the {kind} has {invalid[0]!r}; cells are {cells}.")
        if len(row) != len(rows[0]):
            raise EnvError(f"Row {index} of the {kind} has {len(row)} cells, not {len(rows[0])}.")
    return rows


def check_single_occurrence(kind: str, rows: Sequence[str], letters: str) -> None:
    for letter in letters:
        if (count := "".join(rows).count(letter)) != 1:
            raise EnvError(f"A {kind} needs exactly one {letter}; this one has {count}.")
