"""Frozen Lake, with Gymnasium's maps and rules."""

import math
import re
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from envs_jax.common.errors import EnvError
from envs_jax.environment import Environment, Outcome
from envs_jax.phrases import ThoughtSource, thought_table
from envs_jax.rendering import AGENT_COLOR, DARK_COLOR, GOAL_COLOR, Grid, Tile
from envs_jax.sampling import sample_index
from envs_jax.tasks import grids

MAPS = {
    "4x4": "SFFF/FHFH/FFFH/HFFG",
    "8x8": "SFFFFFFF/FFFFFFFF/FFFHFFFF/FFFFFHFF/FFFHFFFF/FHHFFFHF/FHFFHFHF/FFFHFFFG",
}
MAX_SIDE = 64
HOLE_PROBABILITY = 0.2  # In a random map, as in Gymnasium.
EXPERT_DISCOUNT = 0.99  # Without one, the safest policy on slippery ice can be arbitrarily slow.
ICE_COLOR = "#d9ecf8"
TILES = {"H": Tile("H", DARK_COLOR, ICE_COLOR), "G": Tile("G", GOAL_COLOR, ICE_COLOR)}


class FrozenLake(Environment):
    """Cross the ice from S to G without stepping into a hole.

    Observation: the agent's row and column.
    Actions: left, down, right, up. A move off the map changes nothing. On slippery ice, the
      intended move and each of the two sideways moves have probability 1/3.
    Reward: 1 at the goal, otherwise 0.
    End: at the goal (success) or in a hole.

    Args:
      map: `4x4`, `8x8`, `random[-SIDE[-SEED]]`, rows (a list, or separated by `/`), or a file.
      time_limit: by default 30, or 100 if slippery, for each 7 moves of the shortest path.
      slippery: whether moves can go sideways.
    """

    actions = ("left", "down", "right", "up")
    action_request = grids.DIRECTION_REQUEST
    questions: tuple[str, ...] = (
        "Where is the goal?",
        "Is a hole near?",
        "Which way is best?",
        "How far is it?",
    )

    def __init__(
        self, map: str | list[str] = "4x4", time_limit: int | None = None, slippery: bool = False
    ) -> None:
        if match := re.fullmatch(r"random(?:-(\d+))?(?:-(\d+))?", str(map).lower()):
            map = _generate_map(int(match[1] or 4), int(match[2] or 0))
        self.rows = grids.read_rows("map", map, "SFHG", MAPS, MAX_SIDE)
        grids.check_single_occurrence("map", self.rows, "SG")
        self.slippery = slippery
        # The world is the agent's cell.
        self._cells = np.array(list("".join(self.rows)))
        self._start, self._goal = (int(np.argmax(self._cells == letter)) for letter in "SG")
        self._is_terminal = np.isin(self._cells, ["H", "G"])
        self._next_cells, self._distances, first_actions = _compute_paths(self.rows)
        if np.isinf(path_length := self._distances[self._start]):
            raise EnvError("The map can't be solved: there is no path from S to G.")
        self._best_actions = self._run_value_iteration() if slippery else first_actions
        self.expert_action = lambda world: jnp.asarray(self._best_actions)[world]
        default_limit = (100 if slippery else 30) * math.ceil(path_length / 7)
        self.time_limit = default_limit if time_limit is None else time_limit

        self._width = len(self.rows[0])
        rows = [f"You are at row {row}," for row in range(len(self.rows))]
        columns = [f"column {column}." for column in range(self._width)]
        self.phrases = rows, columns
        self.situations = [f"{row} {column}" for row in rows for column in columns]
        self.task = (
            "Cross a frozen lake from S to the goal G. F is safe ice, and stepping into a hole H "
            f"loses. From row 0 at the top, the rows are {', '.join(self.rows)}; column 0 is on "
            "the left. You can go left, down, right or up."
        ) + slippery * " The ice is slippery: two moves in three go sideways, to either side."

    def start(self, key: Array) -> Array:
        return jnp.int32(self._start)

    def transition(self, key: Array, world: Array, action: Array) -> Outcome:
        if self.slippery:
            action = (action + sample_index(key, 3) - 1) % 4
        cell = jnp.asarray(self._next_cells)[world, action]
        success = (cell == self._goal) & (cell != world)
        return Outcome(cell, success, jnp.asarray(self._is_terminal)[cell], success)

    def describe(self, world: Array) -> Array:
        return jnp.stack(jnp.divmod(world, self._width))

    def situation(self, world: Array) -> Array:
        return world

    def thought_sources(self) -> dict[str, ThoughtSource]:
        thoughts = map(self._get_thoughts, range(len(self._cells)))
        tables = zip(("expert", "guide"), zip(*thoughts, strict=True), strict=True)
        return {name: thought_table(table, self.situation) for name, table in tables}

    def draw(self, world: Array) -> Grid:
        tiles = [TILES.get(letter, Tile(".", ground=ICE_COLOR)) for letter in self._cells]
        tiles[world] = Tile("@", AGENT_COLOR, tiles[world].color or ICE_COLOR)
        return grids.split_rows(tiles, self._width)

    def pinned_options(self) -> dict[str, Any]:
        return {"map": "/".join(self.rows)}

    def variation(self, generator: np.random.Generator) -> dict[str, Any]:
        return {"map": f"random-{len(self.rows)}-{generator.integers(2**31)}"}

    def _run_value_iteration(self) -> np.ndarray:
        """Returns each cell's best action on slippery ice."""
        values = np.zeros(len(self._cells))
        values[self._goal] = 1
        while True:
            next_values = values[self._next_cells]
            q_values = (np.roll(next_values, 1, 1) + next_values + np.roll(next_values, -1, 1)) / 3
            updated = np.where(self._is_terminal, values, EXPERT_DISCOUNT * q_values.max(axis=1))
            if np.allclose(updated, values, rtol=1e-6, atol=0):
                return q_values.argmax(axis=1)
            values = updated

    def _get_thoughts(self, cell: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Returns the expert's and the guide's answer to each question."""
        goal = "It is at row {}, column {}.".format(*divmod(self._goal, self._width))
        moves = zip(self.actions, self._next_cells[cell], strict=True)
        neighbors = {action: self._cells[target] for action, target in moves if target != cell}
        holes = [action for action in neighbors if neighbors[action] == "H"]
        safe = [action for action in neighbors if neighbors[action] != "H"]
        hole_hint = "A hole is near." if holes else "No hole is near."
        hole_list = f"The ice is broken {' and '.join(holes)}." if holes else hole_hint
        advice = grids.format_advice(self.actions)[self._best_actions[cell]]
        safe_hint = f"The safe ice is {' and '.join(safe)}."
        distance = f"It is {grids.format_count(self._distances[cell], 'step')} away."
        if self._is_terminal[cell]:
            advice = safe_hint = distance = "The walk is over."
        elif np.isinf(self._distances[cell]):
            advice = safe_hint = distance = "The goal is cut off."
        return (goal, hole_hint, advice, distance), (goal, hole_list, safe_hint, distance)


def _compute_paths(rows: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the transition table, and each cell's distance and first action to the goal."""
    cells = np.array(list("".join(rows)))
    targets = grids.compute_neighbors(len(rows), len(rows[0]), FrozenLake.actions)
    is_terminal = np.isin(cells, ["H", "G"])
    next_cells = np.where(is_terminal[:, None], np.arange(len(cells))[:, None], targets)
    distances, actions = grids.compute_shortest_paths(next_cells, np.flatnonzero(cells == "G"))
    return next_cells, distances[:, 0], actions[:, 0]


def _generate_map(side: int, seed: int) -> list[str]:
    if not 2 <= side <= MAX_SIDE:
        raise EnvError(f"A random map has a side from 2 to {MAX_SIDE}, not {side}.")
    generator = np.random.default_rng(seed)
    while True:
        cells = np.where(generator.random((side, side)) < HOLE_PROBABILITY, "H", "F")
        cells[0, 0], cells[-1, -1] = "S", "G"
        rows = ["".join(row) for row in cells]
        if np.isfinite(_compute_paths(tuple(rows))[1][0]):
            return rows
