"""FourRoom, the gridworld of Sutton, Precup and Singh (1999)."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from envs_jax.common.errors import EnvError
from envs_jax.environment import Environment, Outcome
from envs_jax.phrases import Answer, ThoughtSource, thoughts_by_question
from envs_jax.rendering import AGENT_COLOR, FLOOR_COLOR, GOAL_COLOR, WALL_COLOR, Grid, Tile
from envs_jax.sampling import sample_index
from envs_jax.tasks import grids

SIDE = 13
# The first and last row and column of each area. All other cells are walls.
ROOMS = {
    "upper left room": (1, 5, 1, 5),
    "upper right room": (1, 6, 7, 11),
    "lower left room": (7, 11, 1, 5),
    "lower right room": (8, 11, 7, 11),
}
DOORS = {
    "upper door": (3, 3, 6, 6),
    "left door": (6, 6, 2, 2),
    "right door": (7, 7, 9, 9),
    "lower door": (10, 10, 6, 6),
}
AREAS = ROOMS | DOORS

type Position = str | tuple[int, int] | None


class FourRoomState(NamedTuple):
    """The agent's `cell` `[]` and the `goal`'s `[]`."""

    cell: Array
    goal: Array


class FourRoom(Environment):
    """Find the goal in another of four rooms.

    Observation: the agent's and the goal's row and column, but not the walls.
    Actions: up, right, down, left. A move into a wall changes nothing.
    Reward: 1 at the goal, otherwise 0.
    End: at the goal (success).

    Args:
      start: a fixed start, as `row,column`; by default any cell in another room than the goal.
      goal: a fixed goal, likewise.
      time_limit: the maximum number of steps in an episode.
    """

    actions = ("up", "right", "down", "left")
    action_request = grids.DIRECTION_REQUEST
    questions = (
        "Where am I?",
        "Where is the goal?",
        "How do I reach the door?",
        "How do I reach the goal?",
    )

    def __init__(self, start: Position = None, goal: Position = None, time_limit: int = 60) -> None:
        self.time_limit = time_limit
        areas = np.full((SIDE, SIDE), -1)
        for index, (top, bottom, left, right) in enumerate(AREAS.values()):
            areas[top : bottom + 1, left : right + 1] = index
        self._areas = areas.ravel()
        cells, targets = np.arange(SIDE**2), grids.compute_neighbors(SIDE, SIDE, self.actions)
        self._next_cells = np.where(self._areas[targets] >= 0, targets, cells[:, None])
        _, self._best_actions = grids.compute_shortest_paths(self._next_cells, cells)
        self.expert_action = lambda world: jnp.asarray(self._best_actions)[world]

        starts, goals = self._list_cells("start", start), self._list_cells("goal", goal)
        pairs = np.stack(np.meshgrid(starts, goals), axis=-1).reshape(-1, 2)
        in_different_areas = self._areas[pairs[:, 0]] != self._areas[pairs[:, 1]]
        self._pairs = pairs[in_different_areas] if len(pairs) > 1 else pairs
        if self._pairs[0, 0] == self._pairs[0, 1]:
            raise EnvError("start and goal must differ.")

        columns = [f"column {column}." for column in range(SIDE)]
        self.phrases = (
            *([f"You are at row {row}," for row in range(SIDE)], columns),
            *([f"The goal is at row {row}," for row in range(SIDE)], columns),
        )
        # Goals lie in the four rooms, which come first, or in one fixed area.
        goal_areas = [list(AREAS)[area] for area in np.unique(self._areas[goals])]
        self._goal_area_count = len(goal_areas)
        area_pairs = itertools.product(AREAS, goal_areas)
        self.situations = [f"You are in the {a}. The goal is in the {b}." for a, b in area_pairs]
        room_text = "the {}, rows {} to {} and columns {} to {}"
        rooms = "; ".join(room_text.format(name, *box) for name, box in ROOMS.items())
        doors = "; ".join(f"the {n} at row {box[0]}, column {box[2]}" for n, box in DOORS.items())
        self.task = (
            "Walk to the goal by going up, right, down or left. Row 0 is at the top and column 0 "
            f"on the left. There are four rooms: {rooms}. Walls part them, but for four doors: "
            f"{doors}."
        )

    def start(self, key: Array) -> FourRoomState:
        return FourRoomState(*jnp.asarray(self._pairs)[sample_index(key, len(self._pairs))])

    def transition(self, key: Array, world: FourRoomState, action: Array) -> Outcome:
        cell = jnp.asarray(self._next_cells)[world.cell, action]
        success = cell == world.goal
        return Outcome(FourRoomState(cell, world.goal), success, success, success)

    def describe(self, world: FourRoomState) -> Array:
        return jnp.stack([*jnp.divmod(world.cell, SIDE), *jnp.divmod(world.goal, SIDE)])

    def situation(self, world: FourRoomState) -> Array:
        agent_area, goal_area = (jnp.asarray(self._areas)[cell] for cell in world)
        return agent_area * self._goal_area_count + goal_area % self._goal_area_count

    def thought_sources(self) -> dict[str, ThoughtSource]:
        areas, waypoints = self._areas, self._compute_waypoints()

        def get_waypoint(world: FourRoomState) -> Array:
            return jnp.asarray(waypoints)[world]

        def get_direction(world: FourRoomState) -> Array:
            return grids.get_direction(world.cell, get_waypoint(world), SIDE)

        def build_source(
            door: Sequence[str], goal: Sequence[str], select: Callable[[FourRoomState], Array]
        ) -> ThoughtSource:
            """Of the last two questions, only the one about the next waypoint is informative."""
            door_answer: Answer = (
                ["You need no door.", *door],
                lambda world: (get_waypoint(world) != world.goal) * (1 + select(world)),
            )
            goal_answer: Answer = (
                ["A door comes first.", *goal, "You are there."],
                lambda world: jnp.where(
                    world.cell == world.goal,
                    len(goal) + 1,
                    (get_waypoint(world) == world.goal) * (1 + select(world)),
                ),
            )
            area_texts = [f"In the {name}." for name in AREAS]
            agent_area = area_texts, lambda world: jnp.take(areas, world.cell)
            goal_area = area_texts, lambda world: jnp.take(areas, world.goal)
            return thoughts_by_question(agent_area, goal_area, door_answer, goal_answer)

        assert self.expert_action
        advice = grids.format_advice(self.actions)
        door_hints = [f"The door is {direction}." for direction in grids.DIRECTIONS]
        goal_hints = [f"The goal is {direction}." for direction in grids.DIRECTIONS]
        expert = build_source(advice, advice, self.expert_action)
        return {"expert": expert, "guide": build_source(door_hints, goal_hints, get_direction)}

    def draw(self, world: FourRoomState) -> Grid:
        tiles = [Tile(".") if area >= 0 else Tile("#", ground=WALL_COLOR) for area in self._areas]
        tiles[world.goal] = Tile("G", GOAL_COLOR)
        tiles[world.cell] = Tile("@", AGENT_COLOR, tiles[world.cell].color or FLOOR_COLOR)
        return grids.split_rows(tiles, SIDE)

    def _compute_waypoints(self) -> np.ndarray:
        """Returns the next door `[cells, goals]` on the expert's path, or else the goal."""
        goals = np.arange(SIDE**2)
        targets = np.take_along_axis(self._next_cells, self._best_actions, axis=1)
        for _ in range(2 * SIDE):
            is_waypoint = (targets == goals) | (self._areas[targets] >= len(ROOMS))
            successors = self._next_cells[targets, self._best_actions[targets, goals]]
            targets = np.where(is_waypoint, targets, successors)
        return targets

    def _list_cells(self, name: str, position: Position) -> np.ndarray:
        if position is None:
            return np.flatnonzero(np.isin(self._areas, range(len(ROOMS))))
        coordinates = [int(text) for text in re.findall(r"-?\d+", str(np.array(position)))]
        if len(coordinates) != 2 or not all(0 <= value < SIDE for value in coordinates):
            raise EnvError(f"{name} must be row,column, each from 0 to 12, not {position!r}.")
        if self._areas[cell := coordinates[0] * SIDE + coordinates[1]] < 0:
            raise EnvError(f"{name}={position!r} is in a wall.")
        return np.array([cell])
