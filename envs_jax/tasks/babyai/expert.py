"""BabyAI's expert. It sees the whole room, and takes a shortest path to each subgoal in turn."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from envs_jax.tasks.babyai import rules
from envs_jax.tasks.babyai.rules import COLORS, OFFSETS, Mission, World
from envs_jax.tasks.search import Plan, search_backwards, shift_cells


class Subgoal(NamedTuple):
    """Take `action` facing an object of `kind`; `DROP` next to one or, for -1, anywhere."""

    action: Array
    kind: Array


def select_subgoal(world: World) -> Subgoal:
    """It depends only on the mission, on what the agent carries, and on the first part's status."""
    room = world.room
    (first, second), mission = room.named_kinds, room.mission
    carried_kind = jnp.max(jnp.where(room.cells == rules.CARRIED, room.kinds, -1))
    to_carry = jnp.where(mission == Mission.OPEN, first % len(COLORS), first)
    is_going = (mission == Mission.GO_TO) | ((mission >= Mission.THEN) & world.first_part_done)
    conditions = [
        is_going & (carried_kind == jnp.where(mission == Mission.GO_TO, first, second)),
        is_going,
        carried_kind == -1,
        (carried_kind == to_carry) & (mission == Mission.PUT_NEXT),
        (carried_kind == to_carry) & (mission == Mission.OPEN),
    ]
    actions = [rules.DROP, rules.FORWARD, rules.PICK_UP, rules.DROP, rules.TOGGLE]
    kinds: list[ArrayLike] = [
        -1,
        jnp.where(mission == Mission.GO_TO, first, second),
        to_carry,
        second,
        first,
    ]
    return Subgoal(jnp.select(conditions, actions, rules.DROP), jnp.select(conditions, kinds, -1))


def plan_subgoal(world: World) -> Plan:
    """Returns the steps until the agent faces its subgoal. It moves no object out of its way."""
    room, subgoal = world.room, select_subgoal(world)
    positions = jnp.arange(len(rules.WALLS))[:, None] == room.cells
    is_free = ~positions.any(axis=1) & ~rules.WALLS
    matches = jnp.any(positions & (room.kinds == subgoal.kind), axis=1)
    is_next = jnp.stack([shift_cells(matches, offset) for offset in OFFSETS]).any(axis=0)
    targets = jnp.where(
        subgoal.action == rules.DROP, is_free & (is_next | (subgoal.kind == -1)), matches
    )

    def find_predecessors(reached: Array) -> list[Array]:
        ahead = jnp.stack(list(map(shift_cells, reached, OFFSETS)))
        return [ahead & is_free, jnp.roll(reached, 1, axis=0), jnp.roll(reached, -1, axis=0)]

    goals = jnp.stack([shift_cells(targets, offset) for offset in OFFSETS]) & is_free
    plan = search_backwards(goals, find_predecessors, (room.direction, room.agent))
    move = jnp.array([rules.FORWARD, rules.TURN_LEFT, rules.TURN_RIGHT])[plan.action]
    return plan._replace(action=jnp.where(plan.distance == 0, subgoal.action, move))
