"""Advantage estimators, one equation each."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from bilevel_jax.config import PolicyConfig
from bilevel_jax.execution.deduplication import find_groups, flatten_rows

MIN_DEVIATION = 1e-4  # Of normalised returns. Below it, differences are rounding errors.


class Transitions(NamedTuple):
    """One policy's rewards and values. All are `[T, N]`.

    `next_values` are those of the observations that the steps led to, before any reset.

    With groups, an estimator gets one group at a time: each column is one complete episode, then
    padding outside `active_mask`. `observations` `[T, N, width]` are equal where the texts are.
    """

    rewards: Array
    values: Array
    next_values: Array
    terminated: Array
    truncated: Array
    active_mask: Array | None = None
    observations: Array | None = None


# Returns advantages `[T, N]`. The value's target is the advantage plus the value.
type AdvantageEstimator = Callable[[PolicyConfig, Transitions], Array]


def estimate_gae(config: PolicyConfig, transitions: Transitions) -> Array:
    """Generalised advantage estimation (Schulman et al., 2016), along the first axis.

    A_t = d_t + discount * lambda * A_{t+1} within an episode, where
    d_t = r_t + discount * V(o_{t+1}) - V(o_t). The next value counts at a time limit, but not at
    a termination.
    """
    chex.assert_equal_shape(transitions[:5])
    rewards, values, next_values, terminated, truncated = transitions[:5]
    td_errors = rewards + config.discount * jnp.where(terminated, 0, next_values) - values

    def step(next_advantage: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        td_error, done = inputs
        decay = config.discount * config.gae_lambda
        advantage = td_error + decay * jnp.where(done, 0, next_advantage)
        return advantage, advantage

    inputs = td_errors, terminated | truncated
    return jax.lax.scan(step, jnp.zeros_like(td_errors[0]), inputs, reverse=True)[1]


def estimate_grpo(config: PolicyConfig, group: Transitions) -> Array:
    """GRPO (Shao et al., 2024): A = (R - mean R) / std R, with the sample deviation."""
    returns = group.rewards.sum(axis=0)
    advantages = (returns - returns.mean()) / jnp.maximum(returns.std(ddof=1), MIN_DEVIATION)
    return jnp.broadcast_to(advantages, group.rewards.shape)


def estimate_rloo(config: PolicyConfig, group: Transitions) -> Array:
    """RLOO (Ahmadian et al., 2024): A = R - the mean return of the other episodes."""
    returns = group.rewards.sum(axis=0)
    advantages = returns - (returns.sum() - returns) / (len(returns) - 1)
    return jnp.broadcast_to(advantages, group.rewards.shape)


def estimate_gigpo(config: PolicyConfig, group: Transitions) -> Array:
    """GiGPO (Feng et al., 2025): GRPO's advantage, plus a step's.

    That is the step's discounted return, standardised among the steps with the same observation.
    """
    assert group.active_mask is not None and group.observations is not None
    zeros, mask = jnp.zeros_like(group.rewards), group.active_mask.ravel()
    monte_carlo = dataclasses.replace(config, gae_lambda=1.0)
    returns = estimate_gae(monte_carlo, group._replace(values=zeros, next_values=zeros)).ravel()
    indices = find_groups(
        flatten_rows(group.observations.reshape(len(mask), -1)), mask
    ).group_indices

    def sum_equal_steps(values: Array) -> Array:
        return jax.ops.segment_sum(jnp.where(mask, values, 0), indices, len(mask))[indices]

    counts = sum_equal_steps(jnp.ones_like(returns))
    centered = returns - sum_equal_steps(returns) / counts
    deviations = jnp.sqrt(sum_equal_steps(centered**2) / jnp.maximum(counts - 1, 1))
    step_advantages = centered / jnp.maximum(deviations, MIN_DEVIATION)
    return estimate_grpo(config, group) + step_advantages.reshape(zeros.shape)


ESTIMATORS: dict[str, AdvantageEstimator] = {
    "ppo": estimate_gae,
    "grpo": estimate_grpo,
    "rloo": estimate_rloo,
    "gigpo": estimate_gigpo,
}


def map_over_groups(estimator: AdvantageEstimator, group_size: int) -> AdvantageEstimator:
    """Applies `estimator` to each `group_size` consecutive environments. Padding gets 0."""

    def estimate(config: PolicyConfig, transitions: Transitions) -> Array:
        groups = jax.tree.map(
            lambda x: x.reshape(len(x), -1, group_size, *x.shape[2:]), transitions
        )
        advantages = jax.vmap(estimator, (None, 1), 1)(config, groups).reshape(len(groups[0]), -1)
        return jnp.where(transitions.active_mask, advantages, 0)  # type: ignore[arg-type]

    return estimate


def compute_expected_advantages(probabilities: Array, rewards: Array) -> Array:
    """Returns the advantages of all K candidates at one step, when each one's reward is known.

    A_k = K p_k (r_k - sum_j p_j r_j). Their mean policy gradient is exactly the gradient of the
    expected immediate reward, that is of Eq. 1 of Bilevel-LLM with a discount of 0.
    """
    chex.assert_rank([probabilities, rewards], 1)
    return len(rewards) * probabilities * (rewards - probabilities @ rewards)


@jax.jit
def normalize_advantages(advantages: Array, floor: float, mask: Array | None = None) -> Array:
    """Centres and scales the rows in `mask`. `floor` keeps a batch with no reward small."""
    where = None if mask is None else mask[:, None]
    return (advantages - advantages.mean(where=where)) / jnp.maximum(
        advantages.std(where=where), floor
    )
