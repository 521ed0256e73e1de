import numpy as np
import pytest

from bilevel_jax.algorithms.rewards import init_reward_range, normalize_rewards

NO_END = np.zeros(2, bool)


@pytest.mark.parametrize("unit", [1e-6, 1, 100])
def test_rewards_are_divided_by_the_largest_magnitude_so_far(unit):
    reward_range, results = init_reward_range(), []
    for rewards in ([-1, -1], [-1, 2], [-8, 4], [2, 2]):
        reward_range, result = normalize_rewards(reward_range, unit * np.float32(rewards), NO_END)
        results.append(result)
    np.testing.assert_allclose(results, [[0, 0], [-0.5, 1], [-1, 0.5], [0.25, 0.25]], 1e-6)


def test_a_constant_reward_counts_once_an_episode_terminates():
    _, rewards = normalize_rewards(init_reward_range(), np.float32([-3, -3]), np.bool([0, 1]))
    np.testing.assert_array_equal(rewards, [-1, -1])


def test_padding_is_no_reward():
    _, rewards = normalize_rewards(
        init_reward_range(), np.float32([-3, 0]), NO_END, np.bool([1, 0])
    )
    np.testing.assert_array_equal(rewards, [0, 0])
