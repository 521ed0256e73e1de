import dataclasses

import jax
import numpy as np
import pytest

import bilevel_jax
from bilevel_jax import BilevelError, Parts, Prediction, build_uniform_policy
from bilevel_jax.algorithms.warm_start import generate_warm_start_batches
from envs_jax import BLANK
from tests.bilevel_jax.collectors.host.text_envs import Door


@pytest.mark.slow
def test_a_warm_start_alone_teaches_the_expert_policy(tiny_config, tmp_path):
    options = {"method": "vanilla-ppo", "env_options": {}, "iterations": 0, "chunk_tokens": None}
    config = dataclasses.replace(tiny_config, **options, warm_start=2, warm_start_batches=60)
    summary = bilevel_jax.train(config, tmp_path, quiet=True)
    assert summary["success_rate"] > 0.9 and summary["episodes"] == 0  # At random, 0.02.
    assert bilevel_jax.evaluate(tmp_path, episodes=200)["mean_length"] < 7


@pytest.mark.parametrize("host", [False, True])
def test_demonstrations_have_the_observation_history_of_a_rollout(tiny_config, host):
    policy = build_uniform_policy(4)._replace(
        read=lambda view: view.observation_history,
        predict=lambda base_params, state, inputs: Prediction(
            np.zeros((len(inputs), 4)), np.zeros(len(inputs))
        ),
    )
    options = {"env_options": {"map": "SFFG"}, "history": 1, "host": host, "workers": 1}
    config = dataclasses.replace(tiny_config, method="gflan", **options)
    algorithm, base_params = bilevel_jax.build_algorithm(config, parts=Parts(action_policy=policy))
    state = algorithm.init_state(key := jax.random.key(0), base_params)
    demonstrations = algorithm.collector.collect_demonstrations(key, base_params, state, 1)
    algorithm.close()
    assert demonstrations.inputs[..., 1].tolist() == [[BLANK, 0], [0, 1], [1, 2]]
    assert demonstrations.action_indices.tolist() == [2, 2, 2]


def test_an_expert_that_returns_no_action_is_an_error(tiny_config):
    options = {"env": Door(expert=None), "env_options": {}, "method": "gflan", "workers": 1}
    algorithm, base_params = bilevel_jax.build_algorithm(
        dataclasses.replace(tiny_config, **options),
        parts=Parts(action_policy=build_uniform_policy(2)),
    )
    state = algorithm.init_state(jax.random.key(0), base_params)
    with pytest.raises(BilevelError, match="warm_start=2 needs demonstrations"):
        next(generate_warm_start_batches(algorithm.collector, base_params, state, 2, 1, 8))
    algorithm.close()
