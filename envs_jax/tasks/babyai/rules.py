"""The dynamics and the missions of one BabyAI room, as in minigrid. Cells are indexed row by row.

An episode ends when the door opens, so the empty room behind it needs no cells.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from envs_jax.environment import Outcome
from envs_jax.tasks.wording import get_distance

SIZE, OBJECT_COUNT = 8, 10
COLORS = "red", "green", "blue", "purple", "yellow", "grey"
TYPES = "key", "ball", "box", "door"
KEY, BALL, BOX, DOOR = range(4)
NAMES = tuple(f"{color} {name}" for name in TYPES for color in COLORS)  # By an object's kind.
ACTIONS = "turn left", "turn right", "go forward", "pick up", "drop", "toggle"
TURN_LEFT, TURN_RIGHT, FORWARD, PICK_UP, DROP, TOGGLE = range(6)
OFFSETS = 1, SIZE, -1, -SIZE  # Of the cell in front, by direction: east, south, west, north.
WALLS = ~np.pad(np.ones((SIZE - 2, SIZE - 2), bool), 1).ravel()
ABSENT, CARRIED = -1, -2  # The cells of objects that are not on the floor.
STEPS_PER_NAVIGATION, TIME_PENALTY = SIZE * SIZE, 0.9


class Mission(enum.IntEnum):
    """`THEN` and `AFTER` are two wordings of: pick up one object, and then go to another."""

    GO_TO, PICK_UP, PUT_NEXT, OPEN, THEN, AFTER = range(6)


class Level(NamedTuple):
    """A room at the start.

    Attributes:
      cells: `[10]` each object's cell, or `ABSENT` or `CARRIED`. A door is the last.
      kinds: `[10]` indices into `NAMES`.
      agent: `[]` its cell.
      direction: `[]` an index into `OFFSETS`.
      mission: `[]` a `Mission`.
      named_kinds: `[2]` the kinds that the mission names, in the order in which they are needed.
      are_unique: `[2]` whether the room starts with only one object of each of those.
    """

    cells: Array
    kinds: Array
    agent: Array
    direction: Array
    mission: Array
    named_kinds: Array
    are_unique: Array


class World(NamedTuple):
    """An episode in progress.

    Attributes:
      room: the level, as the agent has changed it.
      tracked_cells: `[10]` where the mission expects each object. Only `drop` updates them.
      first_part_done: `[]` whether a sequence's first object was picked up, or the door opened.
      steps: `[]` the steps taken.
    """

    room: Level
    tracked_cells: Array
    first_part_done: Array
    steps: Array


def get_front_cell(room: Level) -> Array:
    return room.agent + jnp.array(OFFSETS, jnp.int8)[room.direction]


def get_step_limit(mission: Array) -> Array:
    """Two navigations or two rooms double it."""
    return STEPS_PER_NAVIGATION * jnp.where(mission <= Mission.PICK_UP, 1, 2)


def are_adjacent(cells: Array, others: Array) -> Array:
    return (cells >= 0) & (others >= 0) & (get_distance(cells, others, SIZE) == 1)


def apply_action(world: World, action: Array, step_limit: Array) -> Outcome:
    room, front = world.room, get_front_cell(world.room)
    types, colors = jnp.divmod(room.kinds, len(COLORS))
    in_front, carried = room.cells == front, room.cells == CARRIED
    is_free = ~jnp.asarray(WALLS)[front] & ~in_front.any()
    picked = (action == PICK_UP) & in_front & (types != DOOR) & ~carried.any()
    dropped = (action == DROP) & carried & is_free
    toggled = (action == TOGGLE) & in_front
    is_opened = toggled[-1] & (types[-1] == DOOR) & jnp.any(carried & (room.kinds == colors[-1]))
    cells = jnp.where(picked, CARRIED, jnp.where(dropped, front, room.cells))
    turn = (action == TURN_RIGHT).astype(jnp.int8) - (action == TURN_LEFT)
    room = room._replace(
        cells=jnp.where(toggled & (types == BOX), ABSENT, cells),  # An opened box is empty.
        agent=jnp.where((action == FORWARD) & is_free, front, room.agent),
        direction=(room.direction + turn) % 4,
    )

    tracked = jnp.where(action == DROP, room.cells, world.tracked_cells)
    is_first, is_second = room.kinds == room.named_kinds[:, None]
    is_faced, has_picked = tracked == get_front_cell(room), jnp.any(picked & is_first)
    is_sequence = room.mission >= Mission.THEN
    first_part_done = world.first_part_done | (is_sequence & has_picked) | is_opened
    results = [
        jnp.any(is_faced & is_first),
        has_picked,
        jnp.any(dropped & is_first) & jnp.any(is_second & are_adjacent(tracked, front)),
        is_opened,
        first_part_done & jnp.any(is_faced & is_second),
    ]
    success = jnp.stack(results)[jnp.minimum(room.mission, Mission.THEN)]
    reward = success * (1 - TIME_PENALTY * (world.steps + 1) / step_limit)
    return Outcome(World(room, tracked, first_part_done, world.steps + 1), reward, success, success)
