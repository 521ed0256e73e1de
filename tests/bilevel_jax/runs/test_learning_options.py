"""The options of learning, through `train`."""

import dataclasses
import json

import optax
import pytest

import bilevel_jax
import envs_jax
from bilevel_jax import BilevelError, Parts, PolicyConfig, build_uniform_policy
from experiments.bilevel_paper.worlds import MemoryCorridor

SLOW = pytest.mark.slow


def train(config, directory, parts=Parts(), **options):  # noqa: B008
    config = dataclasses.replace(config, **options)
    return bilevel_jax.train(config, directory, parts=parts, quiet=True)


@pytest.mark.parametrize("unit", [0.01, pytest.param(100, marks=SLOW)])
def test_the_unit_of_reward_changes_nothing(
    mlp_config, mlp_run, read_metrics, assert_metrics_close, tmp_path, unit
):
    env = envs_jax.make("frozen-lake", **mlp_config.env_options)
    train(
        mlp_config, tmp_path, env=envs_jax.transform_reward(env, lambda r: unit * r), env_options={}
    )
    lines, expected = read_metrics(tmp_path), read_metrics(mlp_run)
    assert any(line["action_return"] for line in expected)
    names = "action_return", "mean_return"
    assert_metrics_close(lines, [x | {name: unit * x[name] for name in names} for x in expected])


@pytest.mark.parametrize(
    "algorithm", ["gigpo", *(pytest.param(a, marks=SLOW) for a in ("grpo", "rloo"))]
)
def test_a_group_estimator_learns_what_needs_the_history(
    mlp_config, read_metrics, tmp_path, algorithm
):
    options = {
        "env": MemoryCorridor,
        "env_options": {},
        "iterations": 60,
        "checkpoint_seconds": 1e9,
    }
    options |= {"algorithm": algorithm, "group_size": 4, "num_envs": 16}
    assert train(mlp_config, tmp_path, **options, action_history=2)["success_rate"] > 0.95
    assert json.loads((tmp_path / "config.json").read_text())["rollout_steps"] == 3
    assert {line["episodes_finished"] for line in read_metrics(tmp_path)} == {16}


@SLOW
def test_the_corridor_cannot_be_learned_without_history(mlp_config, tmp_path):
    options = {
        "env": MemoryCorridor,
        "env_options": {},
        "iterations": 60,
        "checkpoint_seconds": 1e9,
    }
    assert train(mlp_config, tmp_path, **options)["success_rate"] < 0.6


def test_an_own_schedule_sets_each_steps_rate_and_resumes(mlp_config, read_metrics, tmp_path):
    parts = Parts(schedule=optax.piecewise_constant_schedule(1e-2, {8: 0.0}))  # Two iterations.
    train(mlp_config, tmp_path, parts, iterations=1, action=PolicyConfig(kl_weight=0.1))
    bilevel_jax.resume(tmp_path, 3, parts=parts, quiet=True)
    lines = read_metrics(tmp_path)
    assert [line["action_kl"] > 1e-6 for line in lines] == [True, True, False]
    assert lines[2]["action_reference_kl"] > 1e-3  # It is not from the rollout's policy.
    assert bilevel_jax.evaluate(tmp_path, episodes=1)["iteration"] == 3  # It needs no parts.


@SLOW
def test_an_own_optimizer_gets_the_params(mlp_config, read_metrics, tmp_path):
    erase = optax.chain(optax.scale(0), optax.add_decayed_weights(-1.0))
    train(mlp_config, tmp_path, Parts(optimizer=erase), iterations=2)
    first, second = (abs(line["action_explained_variance"]) for line in read_metrics(tmp_path))
    assert second < 1e-6 and first > 1e-3  # With all params erased, every value is 0.


@SLOW
def test_a_decaying_schedule_makes_smaller_updates(mlp_config, mlp_run, read_metrics, tmp_path):
    train(mlp_config, tmp_path, action=PolicyConfig(schedule="linear"))
    lines, constant = read_metrics(tmp_path), read_metrics(mlp_run)
    assert lines[0]["action_kl"] == pytest.approx(constant[0]["action_kl"], rel=1e-3)
    assert lines[-1]["action_kl"] < constant[-1]["action_kl"] / 4


@pytest.mark.parametrize(
    ("options", "parts", "message"),
    [
        ({"algorithm": "grpo", "rollout_steps": 8}, {}, "time limit of frozen-lake, 6"),
        ({"show_task": True}, {}, "reads no observation text"),
        ({"show_task": True, "env": MemoryCorridor, "env_options": {}}, {}, "has none"),
        ({}, {"optimizer": optax.sgd(1), "schedule": abs}, "parts.schedule has no effect"),
        ({"action": PolicyConfig(schedule="linear")}, {"schedule": abs}, "action.schedule has no"),
        (
            {"action": PolicyConfig(kl_weight=1.0)},
            {"action_policy": build_uniform_policy(4)},
            "action.kl_weight has no effect",
        ),
    ],
)
def test_an_option_without_effect_is_refused(mlp_config, tmp_path, options, parts, message):
    with pytest.raises(BilevelError, match=message):
        train(mlp_config, tmp_path / "run", Parts(**parts), **options)
    assert not (tmp_path / "run").exists()
