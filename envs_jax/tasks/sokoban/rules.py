"""The rules of Sokoban, as in gym-sokoban, and an exact solver. Cells are indexed row by row."""

import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from envs_jax.environment import Outcome
from envs_jax.tasks.search import Plan, search_backwards, shift_cells

ACTIONS = "up", "down", "left", "right"
STEP_REWARD, TARGET_REWARD, SUCCESS_REWARD = -0.1, 1, 10
UNUSED_CELL = 0  # A corner. It holds the boxes and targets that pad a level.
MAX_SOLVER_STATES = 2**17


class Room(NamedTuple):
    """The mask `walls` `[cells]`, and the cells of `targets` `[B]`, `boxes` `[B]` and `player`.

    All cells of the border are walls. In a level, the targets and the boxes are sorted.
    """

    walls: Array
    targets: Array
    boxes: Array
    player: Array

    def is_free(self, cell: Array) -> Array:
        return ~self.walls[cell] & jnp.all(self.boxes != cell[..., None], axis=-1)

    def find_placed_boxes(self) -> Array:
        """Returns `[B]` whether each box is on a target."""
        return jnp.any(self.boxes[:, None] == self.targets, axis=1)


def get_offsets(width: int) -> tuple[int, ...]:
    """Returns the change of a cell's index for each of `ACTIONS`."""
    return -width, width, -1, 1


def move_player(room: Room, action: Array, width: int) -> Outcome:
    """The player pushes a box if the cell behind it is free."""
    offset = jnp.array(get_offsets(width))[action]
    cell = room.player + offset
    is_pushed = (room.boxes == cell) & room.is_free(cell + offset)
    moved = room._replace(boxes=room.boxes + offset * is_pushed)
    moved = moved._replace(player=jnp.where(moved.is_free(cell), cell, room.player))
    placed = moved.find_placed_boxes()
    reward = STEP_REWARD + TARGET_REWARD * (placed.sum() - room.find_placed_boxes().sum())
    return Outcome(moved, reward + SUCCESS_REWARD * placed.all(), placed.all(), placed.all())


def count_solver_states(height: int, width: int, box_count: int) -> int:
    return (height * width - 2 * (width + 1)) ** (box_count + 1)


def solve_room(room: Room, width: int) -> Plan:
    """Searches all states, which have an axis for the cell of each box and one for the player's."""
    first, axis_count = width + 1, len(room.boxes) + 1
    cells = jnp.arange(first, len(room.walls) - first)
    *boxes, player = axes = jnp.meshgrid(*[cells] * axis_count, indexing="ij", sparse=True)
    conditions = [~room.walls[axis] for axis in axes]
    conditions += [one != other for one, other in itertools.combinations(axes, 2)]
    valid = functools.reduce(jnp.logical_and, conditions)
    on_targets = (jnp.isin(box, room.targets) for box in boxes)

    def find_predecessors(reached: Array, offset: int) -> Array:
        predecessors = after_step = shift_cells(reached, offset)
        for axis, box in enumerate(boxes):
            predecessors |= (box == player + offset) & shift_cells(after_step, offset, axis)
        return predecessors & valid

    return search_backwards(
        functools.reduce(jnp.logical_and, on_targets, valid),
        lambda reached: [find_predecessors(reached, offset) for offset in get_offsets(width)],
        (*(room.boxes - first), room.player - first),
    )
