"""Training, evaluating and reporting on an environment with levels."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bilevel_jax
import envs_jax
from bilevel_jax import BilevelError, Config, PromptConfig
from bilevel_jax.builder import build_experiment
from bilevel_jax.cli.main import main
from bilevel_jax.runs.trainer import Trainer

SOURCE = '''
import jax.numpy as jnp
import numpy as np

import envs_jax


class Payout(envs_jax.LevelEnvironment):
    """A level is a number, which its one step pays."""

    actions, time_limit, phrases = ("left", "right"), 1, (["Even.", "Odd."],)

    def parse_level(self, rows):
        return np.int32(*rows)

    def transition(self, key, world, action):
        return envs_jax.Outcome(world, world, True, action == 0)

    def describe(self, world):
        return jnp.array([world % 2])
'''


@pytest.fixture(scope="module")
def payout_config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("payout")
    (directory / "payout.py").write_text(SOURCE)
    (directory / "levels.txt").write_text("\n\n".join(map(str, range(40))))
    return Config(
        env=f"{directory}/payout.py:Payout",
        env_options={"levels": str(directory / "levels.txt")},
        method="vanilla-ppo",
        iterations=2,
        num_envs=1,
        rollout_steps=1,
    )


@pytest.fixture(scope="module", params=["device", "host"])
def payout_run(request, payout_config, tiny_model_directory, tmp_path_factory):
    options = {"host": request.param == "host", "workers": 1, "model": str(tiny_model_directory)}
    config = dataclasses.replace(payout_config, iterations=30, eval_episodes=12, **options)
    directory = tmp_path_factory.mktemp("run") / "run"
    bilevel_jax.train(config, directory, quiet=True)
    return directory


@pytest.fixture(scope="module")
def numbers(payout_config):
    env = envs_jax.make(payout_config.env, **payout_config.env_options)
    start = jax.jit(jax.vmap(lambda index: env.with_levels(index).start(jax.random.key(0))))
    return {name: start(jnp.array(split)).tolist() for name, split in env.get_splits().items()}


def test_training_and_each_evaluation_play_only_their_split(payout_run, numbers, read_metrics):
    assert {line["action_return"] for line in read_metrics(payout_run)} <= {*numbers["train"]}
    for split in (None, "test"):
        expected = numbers[split or "validation"]
        result = bilevel_jax.evaluate(payout_run, split=split, episodes=3 * len(expected))
        assert result["mean_return"] == pytest.approx(np.mean(expected))  # Each level three times.
        assert (result["split"], result["level_count"]) == (split or "validation", len(expected))
    assert bilevel_jax.play(payout_run, split="test")[0].reward in numbers["test"]


@pytest.mark.parametrize("payout_run", ["device"], indirect=True)
def test_the_command_plays_a_whole_file_and_reports_name_the_split(payout_run, tmp_path, capsys):
    run = shutil.copytree(payout_run, tmp_path / "run")
    (file := tmp_path / "mine.txt").write_text("100\n\n300\n")
    main(["eval", str(run), "--levels", str(file), "--episodes", "2"])
    output = " ".join(capsys.readouterr().out.split())
    assert "Levels all: 2" in output and "Return 200.000" in output
    assert json.loads((run / "summary.json").read_text())["split"] == "validation"
    assert json.loads((run / "config.json").read_text())["env_options"]["levels"].startswith("0\n")
    report = bilevel_jax.report(run, tmp_path / "report")
    assert "(validation levels)" in report and "mine.txt (all levels)" in report


def test_too_few_levels_and_a_split_without_levels_are_refused(
    payout_config, finished_run, tmp_path
):
    config = dataclasses.replace(payout_config, env_options={"levels": "1\n"})
    with pytest.raises(BilevelError, match="None of the 1 levels is in the split"):
        bilevel_jax.train(config, tmp_path / "run")
    with pytest.raises(BilevelError, match="has no levels"):
        bilevel_jax.evaluate(finished_run, split="test")


def test_levels_have_their_own_defaults_and_explicit_options_win(tiny_model_directory):
    def resolve(**options):
        options |= {"method": "gflan", "env_options": {"level_count": 100}}
        config = Config(env="babyai-goto", model=str(tiny_model_directory), **options)
        return build_experiment(config).config

    default = resolve()
    assert (default.epochs, default.minibatch_size, default.action_history) == (1, 32, 2)
    assert default.prompt.distillation_speedup == 1
    assert resolve(prompt=PromptConfig(distillation_speedup=2.0)).prompt.distillation_speedup == 2
    assert resolve(minibatch_size=128).minibatch_size == 128
    own = resolve(epochs=4, num_envs=3, action_history=0)
    assert (own.epochs, own.minibatch_size, own.action_history) == (4, 8, 0)


def test_evaluations_are_a_small_share_of_the_work(tiny_model_directory, tmp_path, monkeypatch):
    evaluations, evaluate = [], Trainer.evaluate

    def record_evaluation(*arguments):
        evaluations.append(evaluate(*arguments))
        return evaluations[-1]

    monkeypatch.setattr(Trainer, "evaluate", record_evaluation)
    options = {"model": str(tiny_model_directory), "env_options": {"level_count": 3000}}
    config = Config(env="frozen-lake-random", method="gflan", iterations=12, **options)
    bilevel_jax.train(config, tmp_path / "run", quiet=True)
    *periodic, final = evaluations
    assert {evaluation.episodes for evaluation in periodic} == {40} and final.episodes == 200
    training_work = 12 * 256 * 3  # A forward pass and a gradient for each step.
    assert 0.05 < sum(evaluation.scored_inputs for evaluation in periodic) / training_work < 0.15
