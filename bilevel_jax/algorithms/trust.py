"""The prompt objective `trust`: confidence is the prior, and the episodes' results correct it.

There are K choices, of which the last is no thought. With the action policy pi_k under choice k,
the prompt policy is fitted to the softmax of

    trust_k - confidence_weight * H(pi_k) + influence_weight * s_k * TV(pi_k, pi_K)
            + advantage_weight * A * pi_k(a),

for the action a that was taken and its advantage A. `trust_k` is shared by all observations, and
s_k falls from 1 to 0 as it turns negative. Without the total variation TV, an action policy that is
confidently wrong would hide the one thought that corrects it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bilevel_jax.algorithms.advantages import normalize_advantages
from bilevel_jax.config import PromptConfig
from bilevel_jax.policies.policy import compute_entropy
from bilevel_jax.types import MASKED_LOGIT, Trajectory

MIN_TRUST, MAX_TRUST = -30.0, 4.0  # In logits. They bound the evidence that a reversal needs.
DOUBTED_TRUST = -3.0  # Here, s_k is one half.
# Thoughts are distilled only above this trust, and while episodes succeed this often. A student of
# partly wrong advice would be too confident to explore.
TEACHER_TRUST, TEACHER_SUCCESS_RATE = 1.0, 0.25
MAX_EPISODE_WEIGHT = 16  # The episodes of one rollout share a policy, so more say little more.
MAX_STANDARD_SCORE = 2.0
EPISODE_MEMORY = 16  # The weight of all earlier rollouts in the statistics of episodes.
FIT_TOLERANCE = 0.02  # In total variation between the resulting distributions of actions.


class Trust(NamedTuple):
    """The evidence about K choices, from N environments.

    Attributes:
      logits: `[K]` each choice's trust. That of no thought stays 0.
      agreement_sums: `[N, K]` the sum of pi_k(a) - pi_K(a) in each episode in progress.
      solved: `[N]` whether each of those has had a success.
      statistics: `[4]` of the latest episodes: their count, the mean and variance of their returns,
        and their success rate.
    """

    logits: Array
    agreement_sums: Array
    solved: Array
    statistics: Array


class Teacher(NamedTuple):
    """The `logits` `[T, N, C]` to imitate at the steps in `mask` `[T, N]`.

    `is_sampled` `[T, N]` marks the steps whose own thought gave those logits.
    """

    logits: Array
    mask: Array
    is_sampled: Array | None = None


def init_trust(env_count: int, choice_count: int) -> Trust:
    sums = jnp.zeros((env_count, choice_count))
    return Trust(jnp.zeros(choice_count), sums, jnp.zeros(env_count, bool), jnp.zeros(4))


@jax.jit
def update_trust(rate: Array, trust: Trust, trajectory: Trajectory) -> Trust:
    """Adds rate * result * agreement_k for each episode that ended.

    agreement_k is the episode's mean of pi_k(a) - pi_K(a): how much better than no thought choice k
    predicted the actions. The result is the return's standard score, plus 1 for a success and -1
    for a failure, so a confident adviser loses trust before any reward has been seen.

    A bad result raises no trust: to disagree with one wrong action is no evidence of being right.
    At a termination it counts against only the last action, as the earlier ones may have been good.
    """
    done, probabilities = trajectory.terminated | trajectory.truncated, _get_taken(trajectory)
    agreements = (probabilities - probabilities[..., -1:]) * trajectory.get_active_mask()[..., None]

    def step(carry: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple, tuple]:
        agreement, success, done = inputs
        sums, solved = carry[0] + agreement, carry[1] | success
        return (sums * ~done[:, None], solved & ~done), (sums, solved)

    carry = trust.agreement_sums, trust.solved
    carry, (sums, solved) = jax.lax.scan(step, carry, (agreements, trajectory.success, done))
    statistics = _update_statistics(trust.statistics, trajectory.episode_return, solved, done)
    _, mean, variance, _ = statistics
    deviation = (
        jnp.sqrt(jnp.maximum(variance, 0)) + 1e-3 * jnp.abs(mean) + 1e-30
    )  # Equal returns score 0.
    scores = (trajectory.episode_return - mean) / deviation
    results = scores.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE) + jnp.where(solved, 1, -1)
    results, means = results[..., None], sums / trajectory.episode_length[..., None]
    blame = jnp.maximum(jnp.where(trajectory.terminated[..., None], agreements, means), 0)
    evidence = results * jnp.where(results < 0, blame, means)
    total = evidence.sum((0, 1), where=done[..., None])
    logits = trust.logits + rate * total / jnp.maximum(1, done.sum() / MAX_EPISODE_WEIGHT)
    return Trust(logits.clip(MIN_TRUST, MAX_TRUST), *carry, statistics)


@jax.jit
def compute_target_logits(
    config: PromptConfig, trust: Trust, trajectory: Trajectory, advantages: Array, floor: Array
) -> Array:
    """Returns `[T, N, K]` what the prompt policy is fitted to. `floor` is for the `advantages`."""
    mask = jax.tree.map(jnp.ravel, trajectory.active_mask)
    normalized = normalize_advantages(advantages.reshape(-1, 1), floor, mask)
    evidence = normalized.reshape(*advantages.shape, 1) * _get_taken(trajectory)
    return (
        _score_choices(config, trust, trajectory.tried_logits) + config.advantage_weight * evidence
    )


@jax.jit
def fit_bias(target_logits: Array, trajectory: Trajectory) -> tuple[Array, Teacher]:
    """Returns the change `[K]` of the prompt policy's bias, and what is left for its adapter.

    The change is the log of each choice's mean target probability over that in the rollout: a step
    of iterative scaling. It pools all observations, as a bandit does. If the remaining error hardly
    changes the actions, as where one question is always best, no gradient is computed.
    """
    logits, mask = trajectory.prompt.prediction.logits, trajectory.get_active_mask()
    target, current = (
        jax.nn.logsumexp(jax.nn.log_softmax(x), (0, 1), where=mask[..., None])
        for x in (target_logits, logits)
    )
    residuals = jax.nn.softmax(target_logits) - jax.nn.softmax(logits + target - current)
    differences = jnp.sum(residuals[..., None] * jax.nn.softmax(trajectory.tried_logits), axis=-2)
    errors = jnp.abs(differences).sum(axis=-1) / 2
    needs_gradient = errors.mean(where=mask) > FIT_TOLERANCE
    return target - current, Teacher(target_logits, mask & needs_gradient)


@jax.jit
def select_teacher(config: PromptConfig, trust: Trust, trajectory: Trajectory) -> Teacher:
    """Returns the sharpened action policy under each step's best choice, where that is trusted.

    An episode that is known to have failed is not imitated: that would reinforce its errors.
    """
    tried_logits = trajectory.tried_logits
    best = _score_choices(config, trust, tried_logits).argmax(axis=-1)
    logits = jnp.take_along_axis(tried_logits, best[..., None, None], axis=-2)[..., 0, :]
    sharpened = jnp.maximum(logits / config.teacher_temperature, MASKED_LOGIT)
    is_succeeding = trust.statistics[-1] >= TEACHER_SUCCESS_RATE
    mask = is_succeeding & (trust.logits[best] > TEACHER_TRUST) & ~_find_failures(trajectory)
    return Teacher(sharpened, mask, best == trajectory.prompt.action_index)


def _find_failures(trajectory: Trajectory) -> Array:
    """Returns `[T, N]` the steps after which the episode ends in this rollout with no success."""

    def step(fails: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        done, success = inputs
        return (fails := (fails | done) & ~success), fails

    done = trajectory.terminated | trajectory.truncated
    return jax.lax.scan(step, jnp.zeros_like(done[0]), (done, trajectory.success), reverse=True)[1]


def _score_choices(config: PromptConfig, trust: Trust, tried_logits: Array) -> Array:
    probabilities = jax.nn.softmax(tried_logits)
    variations = jnp.abs(probabilities - probabilities[..., -1:, :]).sum(axis=-1) / 2
    influence = config.influence_weight * jax.nn.sigmoid(trust.logits - DOUBTED_TRUST) * variations
    return trust.logits + influence - config.confidence_weight * compute_entropy(tried_logits)


def _get_taken(trajectory: Trajectory) -> Array:
    """Returns `[T, N, K]` pi_k(a)."""
    indices = trajectory.action.action_index[..., None, None]
    return jnp.take_along_axis(jax.nn.softmax(trajectory.tried_logits), indices, axis=-1)[..., 0]


def _update_statistics(statistics: Array, returns: Array, solved: Array, mask: Array) -> Array:
    count, mean, variance, success_rate = statistics
    total = count + mask.sum()

    def update_mean(old: Array, values: Array) -> Array:
        return old + jnp.sum(values - old, where=mask) / jnp.maximum(total, 1)

    new_mean = update_mean(mean, returns)
    variance = update_mean(variance + (mean - new_mean) ** 2, (returns - new_mean) ** 2)
    count = jnp.minimum(total, EPISODE_MEMORY)
    return jnp.stack([count, new_mean, variance, update_mean(success_rate, solved)])
