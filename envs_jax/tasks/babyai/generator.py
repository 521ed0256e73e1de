"""Generates BabyAI levels: the mission's objects among eight distractors."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from envs_jax.sampling import sample_index
from envs_jax.tasks.babyai import rules
from envs_jax.tasks.babyai.rules import COLORS, OBJECT_COUNT, SIZE, Level, Mission
from envs_jax.tasks.search import shift_cells

TEST_ONLY_NAMES = "yellow box", "red key", "red door", "green ball", "grey door"
FIRST_DOOR, INVALID = rules.DOOR * len(COLORS), -1


def generate_level(key: Array, missions: Sequence[int]) -> Level:
    """Samples one of `missions`, or `INVALID`. The first two objects are those that it may name.

    A room is judged before its mission is known, so that rejection favours no mission.
    """
    counts = np.cumsum([SIZE * SIZE, OBJECT_COUNT, SIZE, 1, 1])
    draws = jnp.split(sample_index(key, 2**30, (int(counts[-1]),)), counts[:-1])
    priorities, kinds, door_priorities, (direction,), (mission_index,) = draws
    cells = jax.lax.top_k(jnp.where(rules.WALLS, -1, priorities), 1 + OBJECT_COUNT)[1]
    agent, cells, kinds, direction = cells[0], cells[1:], kinds % FIRST_DOOR, direction % 4
    is_object = jnp.any(jnp.arange(SIZE * SIZE)[:, None] == cells, axis=1)
    reached = _find_reachable(is_object, agent)
    door_rows = (reached & ~is_object & ~rules.WALLS)[SIZE - 2 :: SIZE]
    is_first, is_second = kinds == kinds[:2, None]
    are_next = rules.are_adjacent(cells[:, None], cells) & is_first[:, None] & is_second
    is_valid = jnp.all(reached | ~is_object) & door_rows.any() & (kinds[0] != kinds[1])
    is_valid &= ~are_next.any() & ~is_object[agent + jnp.array(rules.OFFSETS)[direction]]

    mission = jnp.array(missions)[mission_index % len(missions)]
    names_one, has_door = mission <= Mission.PICK_UP, mission == Mission.OPEN
    door_cell = SIZE * jnp.argmax(jnp.where(door_rows, door_priorities, -1)) + SIZE - 1
    last_cell = jnp.select([names_one, has_door], [rules.ABSENT, door_cell], cells[-1])
    cells, color = cells.at[-1].set(last_cell), kinds[0] % len(COLORS)
    kinds = jnp.where(has_door, kinds.at[0].set(color).at[-1].set(FIRST_DOOR + color), kinds)
    kinds = jnp.where(cells == rules.ABSENT, 0, kinds)
    named = jnp.select([names_one, has_door], [kinds[0], kinds[-1]], kinds[:2])
    are_unique = jnp.sum((kinds == named[:, None]) & (cells >= 0), axis=1) == 1
    fields = cells, kinds, agent, direction, jnp.where(is_valid, mission, INVALID), named
    return Level(*(field.astype(jnp.int8) for field in fields), are_unique)  # type: ignore[call-arg]


def _find_reachable(is_object: Array, agent: Array) -> Array:
    """Returns the mask `[cells]` of what the agent can stand on or face, moving no object."""

    def add_neighbors(reached: Array) -> Array:
        walkable = reached & ~is_object & ~rules.WALLS
        return reached | jnp.stack([shift_cells(walkable, o) for o in rules.OFFSETS]).any(axis=0)

    return jax.lax.while_loop(
        lambda pair: jnp.any(pair[0] != pair[1]),
        lambda pair: (pair[1], add_neighbors(pair[1])),
        (jnp.zeros_like(is_object), jnp.arange(SIZE * SIZE) == agent),
    )[1]


def is_test_only(level: Level) -> Array:
    return jnp.isin(level.named_kinds, np.array([*map(rules.NAMES.index, TEST_ONLY_NAMES)])).any()
