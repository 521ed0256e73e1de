import dataclasses

import jax
import numpy as np
import pytest

import bilevel_jax
import envs_jax
from bilevel_jax import BilevelError, TextAgent, View
from bilevel_jax.builder import build_experiment
from bilevel_jax.runs.trained import TrainedRun
from bilevel_jax.runs.trainer import Trainer


def test_the_agent_reads_the_task_and_the_history_as_training_does(tiny_config):
    config = dataclasses.replace(tiny_config, action_history=2, show_task=True)
    trainer = Trainer(build_experiment(config))
    env, state, generator = trainer.experiment.env, trainer.init_state(), np.random.default_rng(0)
    action = jax.tree.map(
        lambda x: x + generator.normal(0, 0.1, x.shape).astype(x.dtype), state.action
    )
    agent = TextAgent(TrainedRun(trainer, state._replace(action=action), True, {}), False, 0)
    policy = trainer.collector.agent.action_policy(config.action)
    predict, seen = jax.jit(policy.predict), []
    for step_count in (4, 2):
        agent.reset()
        observations, actions = [[envs_jax.BLANK] * 2] * 2, [envs_jax.BLANK] * 2
        for cell in range(step_count):
            observations.append(divmod(cell, 3))
            history, past = np.int32(observations[-3:]), np.int32(actions[-2:])
            view = View(envs_jax.State(cell), history, np.int32([envs_jax.BLANK]), (), past)
            inputs = jax.tree.map(lambda leaf: leaf[None], policy.read(view))
            expected = jax.nn.softmax(predict(trainer.base_params, action, inputs).logits[0])
            text = envs_jax.join_phrases(env.phrases, history[-1])
            seen.append(list(agent.compute_probabilities(text).values()))
            np.testing.assert_allclose(seen[-1], expected, rtol=1e-3)
            actions.append(env.actions.index(agent.act(text)))
    assert seen[0] == seen[4] != seen[1]


def test_the_agent_takes_only_valid_actions_and_refuses_bad_input(run_copy, edit_config):
    agent, text = bilevel_jax.load_agent(run_copy, greedy=True), "You are at row 0, column 0."
    probabilities = agent.compute_probabilities(text)
    ranked = sorted(probabilities, key=probabilities.get)
    assert [agent.act(text), agent.act(text, np.array(ranked[:2]))] == [ranked[3], ranked[1]]
    for arguments in ((0,), (text, "left"), (text, []), (text, [0, 1])):
        with pytest.raises(BilevelError, match=r"observation must be text|actions must list"):
            agent.act(*arguments)

    edit_config(run_copy, keep_thoughts=True)
    agent = bilevel_jax.load_agent(run_copy)
    with pytest.raises(BilevelError, match="pass `thought`"):
        agent.act(text)
    assert agent.compute_probabilities(text, thought="") == probabilities
    assert agent.compute_probabilities(text, thought="You should go up.") != probabilities


def test_a_policy_on_the_symbolic_observation_is_refused(mlp_run):
    with pytest.raises(BilevelError, match="reads no text"):
        bilevel_jax.load_agent(mlp_run)
