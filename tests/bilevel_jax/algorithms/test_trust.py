"""The objective `trust`, with two advisers and no thought, on two actions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bilevel_jax import Prediction, PromptConfig, Trajectory, estimate_gae
from bilevel_jax.algorithms import trust
from bilevel_jax.algorithms.samples import build_action_samples
from bilevel_jax.types import PolicySteps

FIRST, SECOND, UNSURE = [0.9, 0.1], [0.1, 0.9], [0.5, 0.5]
CONFIG = PromptConfig()


def build_episode(actions, success=False, end="terminated", episode_return=0.0, first_step=1):
    """Steps of one environment, where the advisers always favour the first and second action."""
    column = np.zeros((len(actions), 1), np.float32)
    is_last = np.arange(len(actions))[:, None] == len(actions) - 1
    prediction = Prediction(np.zeros((len(actions), 1, 3)), column)
    steps = PolicySteps(None, prediction, np.int32(actions)[:, None], column, column, column)
    return Trajectory(
        prompt=steps,
        action=steps,
        tried_logits=np.log(np.tile([FIRST, SECOND, UNSURE], (len(actions), 1, 1, 1))),
        reward=column,
        success=is_last & success,
        terminated=is_last & (end == "terminated"),
        truncated=is_last & (end == "truncated"),
        episode_length=first_step + np.arange(len(actions))[:, None],
        episode_return=column + episode_return,
        prompt_return=column,
        has_thought=is_last,
    )


def add_episodes(*trajectories):
    state = trust.init_trust(1, 3)
    for trajectory in trajectories:
        state = trust.update_trust(1.0, state, trajectory)
    return state


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"success": True}, [0.2, -0.2, 0]),  # The mean of 0.4, 0.4, 0.4 and -0.4.
        ({"end": "truncated"}, [-0.2, 0, 0]),
        ({"end": "terminated"}, [0, -0.4, 0]),  # Only the last action is blamed.
        ({"end": None}, [0, 0, 0]),
    ],
)
def test_an_episodes_result_changes_the_trust_of_the_advisers_that_it_followed(options, expected):
    state = add_episodes(build_episode([0, 0, 0, 1], **options))
    np.testing.assert_allclose(state.logits, expected, atol=1e-6)


def test_an_episode_may_span_rollouts_and_the_next_starts_anew():
    parts = build_episode([0, 0, 0], end=None), build_episode([1], True, first_step=4)
    np.testing.assert_allclose(add_episodes(*parts).logits, [0.2, -0.2, 0], atol=1e-6)
    state = add_episodes(*parts, build_episode([1], True))
    np.testing.assert_allclose(state.logits, [-0.2, 0.2, 0], atol=1e-6)


@pytest.mark.parametrize("unit", [0.01, 100])
def test_a_better_return_counts_in_any_unit(unit):
    """Of the returns 1 and 3, the second has the standard score 1."""
    pairs = (0, 1), (1, 3)
    state = add_episodes(*(build_episode([a], True, episode_return=unit * r) for a, r in pairs))
    np.testing.assert_allclose(state.logits, [0.4 - 0.8, 0.8 - 0.4, 0], atol=1e-2)
    np.testing.assert_allclose(state.statistics, [2, 2 * unit, unit**2, 1], 1e-5)


def test_failures_alone_turn_the_choice_from_confident_advisers_to_no_thought():
    def get_target(state):
        arguments = build_episode([0]), np.zeros((1, 1)), 0.3
        return jax.nn.softmax(trust.compute_target_logits(CONFIG, state, *arguments))[0, 0]

    assert get_target(add_episodes())[2] < 0.01
    assert get_target(add_episodes(*[build_episode([0]), build_episode([1])] * 20))[2] > 0.95


def test_the_teacher_is_the_thought_that_corrects_a_confident_policy():
    """The first adviser is trusted more, and only repeats what the policy believes."""
    logits = np.log([[[[0.99, 0.01], [0.06, 0.94], [0.99, 0.01]]]])
    state = trust.init_trust(1, 3)._replace(logits=jnp.array([4.0, 2, 0]), statistics=jnp.ones(4))
    trajectory = build_episode([0], success=True)._replace(tried_logits=logits)
    teacher = trust.select_teacher(CONFIG, state, trajectory)
    assert teacher.mask.all() and jax.nn.softmax(teacher.logits)[0, 0, 1] > 0.999


def test_nothing_is_distilled_without_trust_or_without_success():
    trusted = add_episodes(*[trajectory := build_episode([0], True)] * 4)
    assert trust.select_teacher(CONFIG, trusted, trajectory).mask.all()
    failing = trusted._replace(statistics=trusted.statistics.at[-1].set(0.1))
    for state in (failing, trusted._replace(logits=jnp.zeros(3))):
        assert not trust.select_teacher(CONFIG, state, trajectory).mask.any()


def test_neither_a_failure_nor_another_thoughts_input_imitates_the_teacher():
    """The first adviser is the teacher. The episodes fail, succeed, time out and go on."""
    episodes = [build_episode([0, 0]), build_episode([1, 0], True)]
    episodes += [build_episode([0], end="truncated"), build_episode([0], end=None)]
    trajectory = jax.tree.map(lambda *leaves: np.concatenate(leaves), *episodes)
    inputs, predictions = np.zeros((6, 1)), Prediction(np.zeros((6, 1, 2)), np.zeros((6, 1)))
    action = trajectory.action._replace(inputs=inputs, prediction=predictions)
    trajectory = trajectory._replace(action=action, thoughtless_inputs=inputs)
    state = trust.init_trust(1, 3)._replace(logits=jnp.array([4.0, 2, 0]), statistics=jnp.ones(4))
    teacher = trust.select_teacher(CONFIG, state, trajectory)
    samples = build_action_samples(estimate_gae, CONFIG, trajectory, teacher)
    expected = [[0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 0, 1], [0, 0, 0, 1, 0, 1]]
    np.testing.assert_array_equal(samples.distillation_mask.reshape(3, 6), expected)


def test_the_bias_fits_a_shared_target_and_leaves_differences_to_the_adapter():
    trajectory, shared = build_episode([0, 0]), np.log([[[0.7, 0.2, 0.1]]] * 2)
    change, teacher = trust.fit_bias(shared, trajectory)
    np.testing.assert_allclose(jax.nn.softmax(change), [0.7, 0.2, 0.1], 1e-5)
    assert not teacher.mask.any()
    change, teacher = trust.fit_bias(np.log([[[0.7, 0.2, 0.1]], [[0.1, 0.8, 0.1]]]), trajectory)
    np.testing.assert_allclose(jax.nn.softmax(change), [0.4, 0.5, 0.1], 1e-5)
    assert teacher.mask.all()
