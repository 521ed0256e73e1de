"""A prompt policy that reads no observation: UCB1 (Auer et al., 2002) over the questions."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from bilevel_jax.policies.policy import Policy, build_uniform_policy
from bilevel_jax.types import MASKED_LOGIT, Params, Prediction, Samples


class BanditState(NamedTuple):
    """How often `[K]` each question was asked, and the sum `[K]` of its rewards."""

    pull_counts: Array
    reward_sums: Array


def compute_upper_bounds(state: BanditState, exploration: float) -> Array:
    """Returns `[K]` mean reward + exploration * sqrt(ln(all pulls) / pulls), or inf if unpulled."""
    bonus = exploration * jnp.sqrt(jnp.log(state.pull_counts.sum()) / state.pull_counts)
    return jnp.where(state.pull_counts > 0, state.reward_sums / state.pull_counts + bonus, jnp.inf)


def build_ucb_policy(question_count: int, config: Any) -> Policy:
    """Asks the question with the highest bound, or any of those that tie, for a whole rollout."""

    def predict(base_params: Params, state: BanditState, inputs: Array) -> Prediction:
        bounds = compute_upper_bounds(state, config.exploration)
        logits = jnp.where(bounds == bounds.max(), 0.0, MASKED_LOGIT)
        return Prediction(jnp.tile(logits, (len(inputs), 1)), jnp.zeros(len(inputs)))

    def update(key: Array, base_params: Params, state: BanditState, samples: Samples) -> Any:
        questions = samples.action_indices[:, 0]
        pulls = 1 if samples.active_mask is None else samples.active_mask.astype(jnp.float32)
        reward_sums = state.reward_sums.at[questions].add(pulls * samples.returns)
        return BanditState(state.pull_counts.at[questions].add(pulls), reward_sums), {}

    return build_uniform_policy(question_count)._replace(
        init=lambda key, base_params: BanditState(*jnp.zeros((2, question_count))),
        predict=predict,
        update=update,
    )
