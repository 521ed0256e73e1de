"""Reads levels in XSB notation, with its common variants."""

import re
from collections.abc import Sequence

import numpy as np

from envs_jax.levels import LevelError
from envs_jax.tasks.grids import find_reachable
from envs_jax.tasks.sokoban.rules import UNUSED_CELL, Room

MAX_SIZE, MAX_BOXES = 20, 16
ALIASES = str.maketrans("-_\xa0pPbB", "   @+$*")
CELLS = "# .$*@+"


def is_row(line: str) -> bool:
    """Titles and comments are not rows. A line between two walls is one, even if it is invalid."""
    cells = line.strip('"\t').translate(ALIASES).strip()
    is_enclosed = len(cells) > 1 and cells[0] == cells[-1] == "#"
    return is_enclosed or ("#" in cells and not re.search(r"[^#.$*@+ ]", cells))


def parse_cells(rows: Sequence[str]) -> np.ndarray:
    """Returns `[height, width]` characters. All that the player can never reach is a wall."""
    rows = [row.rstrip().strip('"').translate(ALIASES).rstrip() for row in rows]
    indent = min(len(row) - len(row.lstrip()) for row in rows)
    rows = [row[indent:] for row in rows]
    if max(len(rows), width := max(map(len, rows))) > MAX_SIZE:
        raise LevelError(f"A level may have at most {MAX_SIZE} rows and {MAX_SIZE} columns.")
    for index, row in enumerate(rows):
        if invalid := [character for character in row if character not in CELLS]:
            raise LevelError(f"{invalid[0]!r} is not one of the cells {CELLS!r}.", index)
    cells = np.array([list(row.ljust(width)) for row in rows])
    if len(players := _find_cells(cells, "@+")) != 1:
        raise LevelError(f"A level needs exactly one player; this one has {len(players)}.")
    inside = find_reachable(cells != "#", int(players[0]))
    if len(gaps := np.argwhere(inside & ~np.pad(inside[1:-1, 1:-1], 1)[: len(rows), :width])):
        raise LevelError("The walls don't enclose the player.", int(gaps[0, 0]))
    if len(outside := np.argwhere(~inside & np.isin(cells, ["$", "."]))):
        raise LevelError(
            "The walls separate a box or a target from the player.", int(outside[0, 0])
        )
    cells = np.where(inside, cells, "#")
    box_count, target_count = (len(_find_cells(cells, group)) for group in ("$*", ".*+"))
    if box_count != target_count or not 1 <= box_count <= MAX_BOXES:
        raise LevelError(
            f"A level needs 1 to {MAX_BOXES} boxes, and as many targets; this one has "
            f"{box_count} and {target_count}."
        )
    if "$" not in cells:
        raise LevelError("The level is solved already.")
    return cells


def count_boxes(cells: np.ndarray) -> int:
    return len(_find_cells(cells, "$*"))


def build_room(cells: np.ndarray, height: int, width: int, box_count: int) -> Room:
    """Pads the level with walls, below and on the right, and with boxes that take no part."""
    padded = np.full((height, width), "#")
    padded[: len(cells), : cells.shape[1]] = cells
    padding = np.full(box_count - count_boxes(cells), UNUSED_CELL, np.int32)
    targets, boxes = (np.append(_find_cells(padded, group), padding) for group in (".*+", "$*"))
    return Room(padded.ravel() == "#", targets, boxes, _find_cells(padded, "@+")[0])  # type: ignore[arg-type]


def _find_cells(cells: np.ndarray, characters: str) -> np.ndarray:
    text = "".join(cells.ravel().tolist())
    return np.array([i for i, cell in enumerate(text) if cell in characters], np.int32)
