import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bilevel_jax import PromptConfig, Samples
from bilevel_jax.policies.bandit import BanditState, build_ucb_policy, compute_upper_bounds


def test_upper_bounds_equal_their_formula():
    state = BanditState(jnp.array([4.0, 16, 0]), jnp.array([-4.0, -8, 0]))
    root = np.log(20) ** 0.5
    bounds = jax.jit(compute_upper_bounds)(state, 2.0)
    assert bounds.tolist() == pytest.approx([-1 + root, -0.5 + root / 2, np.inf])


def test_ucb_asks_the_untried_questions_and_then_the_one_with_the_highest_reward():
    policy = build_ucb_policy(4, PromptConfig())

    @jax.jit
    def update_and_predict(state, questions, rewards):
        state, _ = policy.update(None, None, state, Samples(None, None, questions, None, rewards))
        return state, jax.nn.softmax(policy.predict(None, state, np.zeros(1)).logits[0])

    state = policy.init(None, None)
    state, probabilities = update_and_predict(state, np.array([[0], [0], [3]]), -np.ones(3))
    assert np.array(state).tolist() == [[2, 0, 0, 1], [-2, 0, 0, -1]]
    assert probabilities.tolist() == [0, 0.5, 0.5, 0]
    rewards = np.array([-1, -0.1, -1])
    _, probabilities = update_and_predict(state, np.array([[1], [2], [3]]), rewards)
    assert probabilities.tolist() == [0, 0, 1, 0]
