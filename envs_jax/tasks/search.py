"""Breadth-first search inside `jit`. A set of states is a boolean array."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

UNREACHABLE = -1


class Plan(NamedTuple):
    """A shortest path's `distance` `[]`, or `UNREACHABLE`, and its first `action` `[]`."""

    distance: Array
    action: Array


def shift_cells(states: Array, offset: int, axis: int = -1) -> Array:
    """Returns the set whose element `i` along `axis` is the element `i + offset` of `states`."""
    padding = [(0, 0, 0)] * states.ndim
    padding[axis] = -offset, offset, 0
    return jax.lax.pad(states, False, padding)


def search_backwards(
    goals: Array, find_predecessors: Callable[[Array], list[Array]], state: Any
) -> Plan:
    """Returns a shortest path from the index `state` to any of `goals`.

    `find_predecessors` returns, for each action, the states from which it leads into a set.
    """

    def expand(carry: Any) -> Any:
        reached, _, plan = carry
        predecessors = jnp.stack(find_predecessors(reached))
        expanded = reached | predecessors.any(axis=0)
        action = jnp.argmax(jax.vmap(lambda states: states[state])(predecessors))
        return expanded, jnp.any(expanded != reached), Plan(plan.distance + 1, action)

    carry = goals, jnp.bool(True), Plan(jnp.int32(0), jnp.int32(0))
    reached, _, plan = jax.lax.while_loop(lambda c: c[1] & ~c[0][state], expand, carry)
    return plan._replace(distance=jnp.where(reached[state], plan.distance, UNREACHABLE))
