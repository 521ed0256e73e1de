import jax
import jax.numpy as jnp
import numpy as np
import pytest

import envs_jax
from bilevel_jax import (
    Algorithm,
    Hyperparameters,
    PolicyConfig,
    Prediction,
    PromptConfig,
    build_uniform_policy,
    estimate_gae,
)
from bilevel_jax.algorithms.samples import build_action_samples, build_prompt_samples
from bilevel_jax.collectors.collector import Agent, RolloutConfig
from bilevel_jax.collectors.device import DeviceCollector
from bilevel_jax.execution.executors import Executor
from bilevel_jax.reasoners.reasoner import Reasoner
from envs_jax import BLANK

ECHO_SOURCE = envs_jax.ThoughtSource([list("abcd")], lambda key, world, question, _: question[None])

# It always goes right. Its value is 10 times its column, plus its thought's index.
GO_RIGHT = build_uniform_policy(4)._replace(
    read=lambda view: 10 * view.state.world + view.thought[0],
    predict=lambda base_params, state, inputs: Prediction(
        jnp.broadcast_to(jnp.array([0.0, 0, 99, 0]), (len(inputs), 4)), inputs.astype(float)
    ),
)


def collect_rollout(action_policy, config, iteration=0, **env_options):
    """The questions are random, and each thought is its question's index."""
    env = envs_jax.make("frozen-lake", **env_options)
    reasoner = Reasoner("echo", env.questions, ECHO_SOURCE)
    agent = Agent(lambda _: build_uniform_policy(4), reasoner, lambda _: action_policy)
    hyperparameters = Hyperparameters(PromptConfig(), PolicyConfig(), 2, 2)
    algorithm = Algorithm(DeviceCollector(agent, env, config, Executor()), hyperparameters)

    @jax.jit
    def collect(key):
        state = algorithm.init_state(key, ())._replace(iteration=iteration)
        state, trajectory = algorithm.collect_rollout((), state)
        return trajectory, state.episodes

    return jax.device_get(collect(jax.random.key(0)))


def test_values_come_from_the_true_last_observation_and_a_reset_clears_the_history():
    config = RolloutConfig(1, 5, history=1, try_all_questions=True, weaning=False)
    trajectory, episodes = collect_rollout(GO_RIGHT, config, map="SFFFG", time_limit=2)
    np.testing.assert_array_equal(trajectory.truncated[:, 0], [0, 1, 0, 1, 0])
    columns, questions = np.array([1, 2, 1, 2, 1]), trajectory.prompt.action_index[:, 0]
    np.testing.assert_allclose(trajectory.action.next_value[:, 0], 10 * columns + 1.5)
    values = trajectory.action.prediction.value[:, 0]
    np.testing.assert_allclose(values, 10 * (columns - 1) + questions)
    np.testing.assert_array_equal(episodes.observation_history[0], [[0, 0], [0, 1]])
    _, episodes = collect_rollout(GO_RIGHT, config, map="SFFFFG", time_limit=5)
    np.testing.assert_array_equal(episodes.observation_history[0], [[BLANK, BLANK], [0, 0]])


def test_the_return_of_a_last_step_is_its_reward_for_both_policies():
    config = RolloutConfig(2, 3, history=0, try_all_questions=False, weaning=False)
    trajectory, _ = collect_rollout(GO_RIGHT, config, map="SG", time_limit=9)
    samples = build_action_samples(estimate_gae, PolicyConfig(), trajectory)
    np.testing.assert_allclose(samples.returns, 1)
    samples = build_prompt_samples(PromptConfig(estimator="gae", reward="environment"), trajectory)
    np.testing.assert_allclose(samples.returns, 1)


@pytest.mark.parametrize(
    ("estimator", "best", "other"), [("expected", 0.75, -0.25), ("gae", 0, -1)]
)
def test_the_prompt_reward_is_minus_the_action_entropy(estimator, best, other):
    policy = build_uniform_policy(4)._replace(  # It is deterministic under the first question.
        read=lambda view: view.thought[0] == 0,
        predict=lambda base_params, state, is_first: Prediction(
            99 * is_first[:, None] * jnp.eye(4)[0], 0.0 * is_first
        ),
    )
    config = RolloutConfig(32, 8, 0, try_all_questions=estimator == "expected", weaning=False)
    trajectory, _ = collect_rollout(policy, config)
    samples = build_prompt_samples(PromptConfig(estimator=estimator, discount=0.0), trajectory)
    expected = np.where(samples.action_indices == 0, best, other) * np.log(4)
    np.testing.assert_allclose(samples.advantages, expected, atol=1e-5)


def test_weaning_adds_a_sample_without_the_thought_that_imitates_each_one_with_it():
    policy = GO_RIGHT._replace(
        read=lambda view: {"world": view.state.world, "thought": view.thought[0]},
        predict=lambda base_params, state, inputs: GO_RIGHT.predict(None, None, inputs["thought"]),
    )
    config = RolloutConfig(
        8, 8, history=0, try_all_questions=True, weaning=True, records_thoughtless_inputs=True
    )
    trajectory, _ = collect_rollout(policy, config, iteration=1)  # Of 2 weaning iterations.
    samples = jax.device_get(build_action_samples(estimate_gae, PolicyConfig(), trajectory))
    originals, copies = (jax.tree.map(lambda x, n=n: np.split(x, 2)[n], samples) for n in (0, 1))
    assert (copies.inputs["thought"] == BLANK).all() and not originals.distillation_mask.any()
    np.testing.assert_array_equal(copies.inputs["world"], originals.inputs["world"])
    np.testing.assert_array_equal(copies.old.value, originals.old.value)
    np.testing.assert_array_equal(copies.distillation_mask, originals.inputs["thought"] != BLANK)
    assert 16 < copies.distillation_mask.sum() < 48
