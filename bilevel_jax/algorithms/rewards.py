"""Normalises rewards, so that a task's unit of reward changes nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class RewardRange(NamedTuple):
    """The `lowest` and the `highest` reward so far. A terminal state counts as paying 0."""

    lowest: Array
    highest: Array


def init_reward_range() -> RewardRange:
    return RewardRange(jnp.float32(jnp.inf), jnp.float32(-jnp.inf))


@jax.jit
def normalize_rewards(
    previous: RewardRange, rewards: Array, terminated: Array, active_mask: Array | None = None
) -> tuple[RewardRange, Array]:
    """Returns the range with `rewards` added, and `rewards` over its largest magnitude.

    While all rewards are equal, they prefer no action, and are 0. A small cost of each step would
    otherwise be scaled to -1, and leave the values far off when the first real reward comes.
    """
    values = jnp.stack([rewards, jnp.where(terminated, 0, rewards)])
    lowest = jnp.minimum(previous.lowest, values.min(where=active_mask, initial=jnp.inf))
    highest = jnp.maximum(previous.highest, values.max(where=active_mask, initial=-jnp.inf))
    scale = jnp.where(lowest == highest, jnp.inf, jnp.maximum(-lowest, highest))
    return RewardRange(lowest, highest), rewards / scale
