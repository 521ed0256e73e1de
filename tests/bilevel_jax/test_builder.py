"""What each method and option builds, and that the cheap methods learn."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bilevel_jax
from bilevel_jax import BilevelError, Config, Parts, Prediction, build_uniform_policy
from bilevel_jax.builder import build_experiment
from envs_jax.tasks.frozen_lake import FrozenLake
from tests.bilevel_jax.collectors.host.text_envs import Door


@pytest.fixture
def build_config(tiny_config):
    shared = {name: getattr(tiny_config, name) for name in ("model", "env_options", "precision")}
    return lambda method="bilevel", **options: Config(method=method, **shared | options)


def test_gflan_is_the_action_policy_alone(build_config):
    algorithm, base_params = bilevel_jax.build_algorithm(build_config("gflan"))
    state = jax.eval_shape(algorithm.init_state, jax.random.key(0), base_params)
    reasoner = algorithm.collector.agent.reasoner
    assert state.action and not (state.prompt or reasoner.uses_thoughts or reasoner.questions)
    with pytest.raises(BilevelError, match="reads no thoughts"):
        bilevel_jax.build_algorithm(build_config("gflan", thoughts="expert"))


@pytest.mark.parametrize(("method", "expected"), [("bilevel", False), ("bilevel-paper", True)])
def test_only_plain_ppo_lets_the_value_train_the_adapter(build_config, method, expected):
    hyperparameters = bilevel_jax.build_algorithm(build_config(method))[0].hyperparameters
    assert hyperparameters.prompt.value_trains_adapter is expected
    assert hyperparameters.action.value_trains_adapter is expected


@pytest.mark.parametrize("method", ["gflan", "vanilla-ppo", "random", "ucb"])
@pytest.mark.parametrize("env", ["frozen-lake", Door])
def test_history_is_refused_where_no_policy_reads_it(build_config, method, env):
    with pytest.raises(BilevelError, match=f"history=2 would have no effect.*{method}"):
        bilevel_jax.build_algorithm(build_config(method, env=env, env_options={}, history=2))


def test_an_environment_default_history_applies_only_where_it_is_read(build_config):
    options = {"env": "chain-world-partial", "env_options": {}}
    assert build_experiment(build_config("bilevel", **options)).config.history > 0
    assert build_experiment(build_config("random", **options)).config.history == 0


def test_a_loss_is_refused_with_an_own_action_policy(build_config):
    parts = Parts(action_policy=build_uniform_policy(4), loss=bilevel_jax.compute_ppo_loss)
    with pytest.raises(BilevelError, match=r"parts\.loss has no effect"):
        bilevel_jax.build_algorithm(build_config(), parts=parts)


@pytest.mark.parametrize("base_class", [FrozenLake, Door])
@pytest.mark.parametrize("is_instance", [False, True])
def test_env_may_be_a_class_or_an_instance_with_numpy_integers(
    build_config, base_class, is_instance
):
    class NumpyEnv(base_class):
        def __init__(self, size: int = 2):
            super().__init__()
            self.time_limit, self.history = np.prod((2, size)), np.int32(1)

    options = {"env": NumpyEnv, "env_options": {"size": 3}}
    options = {"env": NumpyEnv(3), "env_options": {}} if is_instance else options
    experiment = build_experiment(build_config(**options))
    assert experiment.algorithm.collector.jittable == (base_class is FrozenLake)
    values = experiment.env.time_limit, experiment.config.history
    assert values == (6, 1) and set(map(type, values)) == {int}


def test_options_may_be_numpy_integers(build_config):
    config = build_config(history=np.int64(2), env_options={"time_limit": np.int64(5)})
    experiment = build_experiment(config)
    assert (experiment.config.history, experiment.env.time_limit) == (2, 5)


def test_an_instance_takes_no_env_options(build_config):
    with pytest.raises(BilevelError, match="instance of FrozenLake, so it takes no env_options"):
        bilevel_jax.build_algorithm(build_config(env=FrozenLake()))


def test_vanilla_ppo_learns_an_instance(build_config, tmp_path):
    options = {"env": FrozenLake(), "env_options": {}, "stop_at_success": 0.95}
    summary = bilevel_jax.train(build_config("vanilla-ppo", **options), tmp_path, quiet=True)
    assert summary["untrained_success_rate"] < 0.05 and summary["success_rate"] >= 0.95
    assert summary["success_rate_without_thoughts"] == summary["success_rate"]


@pytest.mark.slow
def test_symbolic_reads_the_thought_and_the_summary_shows_that_it_needs_it(build_config, tmp_path):
    """Only a thought can tell which end of the partial chain has the reward."""

    def ask_direction(base_params, state, inputs):
        return Prediction(jnp.tile(jnp.array([0.0, 0, 50, 0]), (len(inputs), 1)), 0.0 * inputs)

    parts = Parts(prompt_policy=build_uniform_policy(4)._replace(predict=ask_direction))
    config = build_config("symbolic", env="chain-world-partial", env_options={}, iterations=200)
    config = dataclasses.replace(config, model=Config.model, stop_at_success=0.95)
    summary = bilevel_jax.train(config, tmp_path, parts=parts, quiet=True)
    assert summary["success_rate"] >= 0.95 and summary["success_rate_without_thoughts"] < 0.6
    evaluation = bilevel_jax.evaluate(tmp_path, thoughts="none", parts=parts)
    assert evaluation["success_rate"] < 0.6 and evaluation["question_shares"] == []


@pytest.mark.slow
def test_a_weaned_run_is_evaluated_without_thoughts_unless_they_are_named(build_config, tmp_path):
    parts = Parts(prompt_policy=build_uniform_policy(4))
    config = build_config("symbolic", wean=5, iterations=30)
    summary = bilevel_jax.train(config, tmp_path, parts=parts, quiet=True)
    assert summary["success_rate"] == summary["success_rate_without_thoughts"] > 0.9
    assert not any(step.thought for step in bilevel_jax.play(tmp_path, parts=parts))
    assert all(step.thought for step in bilevel_jax.play(tmp_path, thoughts="expert", parts=parts))
