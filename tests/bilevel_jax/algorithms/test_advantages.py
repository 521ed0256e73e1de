import jax
import jax.numpy as jnp
import numpy as np

from bilevel_jax import (
    PolicyConfig,
    Transitions,
    estimate_gae,
    estimate_gigpo,
    estimate_grpo,
    estimate_rloo,
)
from bilevel_jax.algorithms.advantages import (
    compute_expected_advantages,
    map_over_groups,
    normalize_advantages,
)


def estimate_three_steps(terminated=(0, 0, 0), truncated=(0, 0, 0)):
    """With a discount of 0.5, the errors r + V' / 2 - V are 1, 4 and 2, if nothing terminates."""
    rewards, values, next_values = jnp.array([[1.0, 2, 3], [1, 2, 4], [2, 8, 6]])
    transitions = Transitions(rewards, values, next_values, *np.bool([terminated, truncated]))
    return estimate_gae(PolicyConfig(discount=0.5, gae_lambda=0.5), transitions)


def test_gae_within_an_episode():
    np.testing.assert_allclose(estimate_three_steps(), [1 + 4.5 / 4, 4 + 2 / 4, 2])


def test_gae_bootstraps_at_a_time_limit_but_takes_nothing_from_the_next_episode():
    np.testing.assert_allclose(estimate_three_steps(truncated=(0, 1, 0)), [1 + 4 / 4, 4, 2])


def test_gae_never_bootstraps_past_a_termination():
    np.testing.assert_allclose(estimate_three_steps((0, 1, 0)), [1 + 0 / 4, 2 - 2, 2])
    np.testing.assert_allclose(estimate_three_steps((0, 0, 1)), [1 + 3.75 / 4, 4 - 1 / 4, 3 - 4])


def test_expected_advantages_give_the_gradient_of_the_expected_reward():
    logits, rewards = np.random.default_rng(0).normal(size=(2, 5))
    advantages = compute_expected_advantages(jax.nn.softmax(logits), rewards)
    estimate = jax.grad(lambda z: jnp.mean(advantages * jax.nn.log_softmax(z)))(logits)
    exact = jax.grad(lambda z: jax.nn.softmax(z) @ rewards)(logits)
    np.testing.assert_allclose(estimate, exact, atol=1e-6)


def test_the_floor_keeps_small_advantages_small():
    np.testing.assert_allclose(normalize_advantages(jnp.array([1.0, 5.0]), 0.1), [-1, 1])
    np.testing.assert_allclose(normalize_advantages(jnp.array([0, 0.002]), 0.1), [-0.01, 0.01])


def build_group():
    """Three episodes, with the returns 1, 4 and 1. The last ends after one step."""
    rewards, zeros = jnp.array([[0.0, 0, 1], [1, 4, 0]]), jnp.zeros((2, 3))
    terminated, truncated = np.bool([[[0, 0, 1], [1, 0, 0]], [[0, 0, 0], [0, 1, 0]]])
    active_mask, observations = np.bool([[1, 1, 1], [1, 1, 0]]), np.int32([[7, 7, 7], [8, 9, 8]])
    fields = rewards, zeros + 5, zeros + 9, terminated, truncated, active_mask
    return jax.tree.map(jnp.asarray, Transitions(*fields, observations[..., None]))


def test_grpo_standardises_the_returns():
    expected = np.array([-1, 2, -1]) / np.sqrt(6 / 2)
    np.testing.assert_allclose(estimate_grpo(PolicyConfig(), build_group()), [expected] * 2, 1e-6)


def test_rloo_subtracts_the_mean_of_the_other_returns():
    expected = [1 - 5 / 2, 4 - 2 / 2, 1 - 5 / 2]
    np.testing.assert_allclose(estimate_rloo(PolicyConfig(), build_group()), [expected] * 2)


def test_gigpo_adds_the_standard_score_among_steps_with_one_observation():
    """The first steps' discounted returns are 1/2, 2 and 1. No other observation repeats."""
    config, group = PolicyConfig(discount=0.5), build_group()
    step_advantages = estimate_gigpo(config, group) - estimate_grpo(config, group)
    first = np.array([-4, 5, -1]) / 6 / np.sqrt((16 + 25 + 1) / 36 / 2)
    np.testing.assert_allclose(step_advantages[group.active_mask], [*first, 0, 0], atol=1e-6)


def test_groups_are_independent_and_equal_returns_and_padding_get_zero():
    group = build_group()
    equal = group._replace(rewards=jnp.array([[0.0, 0, 1], [1, 1, 0]]))
    both = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis=1), group, equal)
    for estimator in (estimate_grpo, estimate_rloo, estimate_gigpo):
        config = PolicyConfig(discount=1.0)
        expected = np.pad(estimator(config, group) * group.active_mask, ((0, 0), (0, 3)))
        actual = jax.jit(map_over_groups(estimator, 3))(config, both)
        np.testing.assert_allclose(actual, expected, atol=1e-6)
