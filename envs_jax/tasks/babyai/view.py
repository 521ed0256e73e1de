"""What the BabyAI agent sees, as phrases: the 7 x 7 cells ahead of it.

Objects hide nothing, and the room is convex, so minigrid's occlusion hides no cell of it.
"""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

from envs_jax.phrases import BLANK
from envs_jax.tasks.babyai import rules
from envs_jax.tasks.babyai.rules import NAMES, OBJECT_COUNT, SIZE, Level, Mission, World

MAX_AHEAD, MAX_SIDEWAYS = 6, 3
ROW_LENGTH = 2 * MAX_SIDEWAYS + 1
VIEW_CELL_COUNT = (MAX_AHEAD + 1) * ROW_LENGTH
# For each view cell, and for none: 1 if it is straight ahead, 2 straight left, 4 straight right.
LINE_BITS = np.zeros(VIEW_CELL_COUNT + 1, np.int32)
LINE_BITS[:ROW_LENGTH] = np.repeat([2, 1, 4], [MAX_SIDEWAYS, 1, MAX_SIDEWAYS])
LINE_BITS[MAX_SIDEWAYS:VIEW_CELL_COUNT:ROW_LENGTH] = 1
# The two clauses of each `Mission`. `AFTER` names its objects in reverse.
CLAUSES = (
    ("Go to {}.", ""),
    ("Pick up {}.", ""),
    ("Put {}", "next to {}."),
    ("Open {}.", ""),
    ("Pick up {},", "then go to {}."),
    ("Go to {}", "after you pick up {}."),
)


def _format_offset(ahead: int, right: int) -> str:
    parts = (right, "right" if right > 0 else "left"), (ahead, "ahead")
    return " ".join(f"{abs(count)} {name}" for count, name in parts if count) + "."


def _list_clauses(index: int) -> list[str]:
    combinations = itertools.product(CLAUSES, ("a", "the"), NAMES)
    return [pair[index].format(f"{article} {name}") for pair, article, name in combinations]


DOORS = NAMES[-len(rules.COLORS) :]
OBJECT_SLOTS = (
    [
        *(f"A {'locked ' * (name in DOORS)}{name}" for name in NAMES),
        *(f"An open {name}" for name in DOORS),
    ],
    [
        _format_offset(ahead, right)
        for ahead in range(MAX_AHEAD + 1)
        for right in range(-MAX_SIDEWAYS, MAX_SIDEWAYS + 1)
    ],
)
PHRASES = (
    _list_clauses(0),
    _list_clauses(1),
    [f"You carry a {name}." for name in NAMES],
    *(
        [f"A wall {distance} {name}." for distance in range(1, limit + 1)]
        for name, limit in (("ahead", MAX_AHEAD), ("left", MAX_SIDEWAYS), ("right", MAX_SIDEWAYS))
    ),
    *OBJECT_SLOTS * OBJECT_COUNT,
)


@functools.cache
def _build_view_table() -> np.ndarray:
    """Returns by direction, agent's cell and object's cell its view cell, or `VIEW_CELL_COUNT`.

    The last two object cells are `CARRIED` and `ABSENT`.
    """
    rows, columns = (x - x[:, None] for x in np.divmod(np.arange(SIZE * SIZE), SIZE))
    ahead = np.stack([columns, rows, -columns, -rows])
    right = np.roll(ahead, -1, axis=0)
    is_visible = (ahead >= 0) & (ahead <= MAX_AHEAD) & (np.abs(right) <= MAX_SIDEWAYS)
    table = np.where(is_visible, ahead * ROW_LENGTH + right + MAX_SIDEWAYS, VIEW_CELL_COUNT)
    return np.pad(table, ((0, 0), (0, 0), (0, 2)), constant_values=VIEW_CELL_COUNT).astype(np.int8)


def _find_view_cells(room: Level) -> Array:
    return jnp.asarray(_build_view_table())[room.direction, room.agent][room.cells].astype(
        jnp.int32
    )


def locate_objects(room: Level) -> tuple[Array, Array, Array]:
    """Returns `[10]` the cells that each object is ahead and to the right, and if it is visible."""
    ahead, column = jnp.divmod(view_cells := _find_view_cells(room), ROW_LENGTH)
    return ahead, column - MAX_SIDEWAYS, view_cells < VIEW_CELL_COUNT


def describe_view(world: World) -> Array:
    """Returns indices into `PHRASES`. Objects are ordered by position, to hide their roles."""
    room = world.room
    kinds, mission = room.kinds.astype(jnp.int32), room.mission.astype(jnp.int32)
    clauses = 2 * len(NAMES) * mission + len(NAMES) * room.are_unique + room.named_kinds
    clauses = jnp.where(mission == Mission.AFTER, clauses[::-1], clauses)
    carried = jnp.max(jnp.where(room.cells == rules.CARRIED, kinds, BLANK))

    view_cells = _find_view_cells(room)
    row, column = jnp.divmod(room.agent, SIZE)
    directions = (room.direction + jnp.array([0, 3, 1])) % 4
    distances = jnp.stack([SIZE - 1 - column, SIZE - 1 - row, column, row])[directions]
    shows_wall = (
        jnp.bitwise_or.reduce(jnp.asarray(LINE_BITS)[view_cells]) & np.array([1, 2, 4])
    ) == 0
    shows_wall &= distances <= jnp.array([MAX_AHEAD, MAX_SIDEWAYS, MAX_SIDEWAYS])

    is_open = (mission == Mission.OPEN) & world.first_part_done
    kinds = kinds.at[-1].add(len(DOORS) * is_open)
    ranks = jnp.sum(view_cells[:, None] > view_cells, axis=1)
    ranks = jnp.where(view_cells < VIEW_CELL_COUNT, ranks, OBJECT_COUNT)
    objects = (
        jnp.full((OBJECT_COUNT, 2), BLANK)
        .at[ranks]
        .set(jnp.stack([kinds, view_cells], 1), mode="drop")
    )
    walls = jnp.where(shows_wall, distances - 1, BLANK)
    return jnp.hstack([clauses, carried, walls, objects.ravel()])
