"""Whole runs on Gymnasium text environments."""

import dataclasses
import json
import os
import re
import shlex
from pathlib import Path

import pytest

import bilevel_jax
from bilevel_jax import BilevelError
from bilevel_jax.cli.main import main
from bilevel_jax.runs.directory import RunDirectory
from envs_jax.host.pool import WorkerPool
from envs_jax.host.workers import EpisodeStart
from tests.bilevel_jax.collectors.host.text_envs import Counter, Door

ROOT = Path(__file__).parents[4]


@pytest.fixture
def build_config(tiny_config):
    defaults = {"env": Counter, "env_options": {}, "workers": 1, "iterations": 1}
    return lambda **options: dataclasses.replace(tiny_config, **defaults | options)


@pytest.mark.slow
def test_the_guide_runs_and_resuming_with_other_workers_changes_nothing(
    tiny_model_directory, tmp_path, monkeypatch, capsys, read_metrics
):
    monkeypatch.chdir(ROOT)
    whole, interrupted = tmp_path / "whole", tmp_path / "interrupted"
    guide = re.search(r"```sh\n(.*?)```", (ROOT / "docs/text-environments.md").read_text(), re.S)
    lines = guide[1].replace("runs/errands", str(whole)).splitlines()
    train, *commands = (shlex.split(line)[1:] for line in lines)
    train += ["--model", str(tiny_model_directory), "--chunk-tokens", "1", "--precision", "float32"]
    train += ["--warm-start", "2", "--warm-start-batches", "1", "--wean", "4", "--epochs", "1"]
    main([*train, "--iterations", "2", "--workers", "2"])
    for arguments in [*commands, ["export", str(whole), str(tmp_path / "peft")]]:
        main(arguments)
    assert "You want the" in capsys.readouterr().out
    assert json.loads((tmp_path / "peft/action/template.json").read_text())["candidates"] is None

    def interrupt(metrics):
        raise KeyboardInterrupt

    config = RunDirectory(whole).read_setup().config
    config = dataclasses.replace(config, workers=1, checkpoint_seconds=0)
    with pytest.raises(KeyboardInterrupt):
        bilevel_jax.train(config, interrupted, callback=interrupt, quiet=True)
    bilevel_jax.resume(interrupted, quiet=True)
    expected, actual = (
        [{k: v for k, v in line.items() if "seconds" not in k} for line in read_metrics(directory)]
        for directory in (whole, interrupted)
    )
    assert actual == expected and len(expected) == 2
    assert "bilevel (hints), weaned" in bilevel_jax.report([whole], tmp_path / "report")


def test_vanilla_ppo_learns_from_text_and_is_evaluated_with_its_class(build_config, tmp_path):
    config = build_config(env=Door, method="vanilla-ppo", iterations=40, stop_at_success=0.95)
    summary = bilevel_jax.train(config, tmp_path, quiet=True)
    assert summary["untrained_success_rate"] < 0.6 and summary["success_rate"] >= 0.95
    assert bilevel_jax.evaluate(tmp_path, env=Door, episodes=100)["success_rate"] > 0.85


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("exit", r"A worker of Counter died \(exit status 3\). `bilevel resume`"),
        ("hang", "gave no answer in 1 s"),
        ("raise", r"(?s)text_envs.py.*KeyError: 'door'"),
        ("no actions", "valid_actions"),
        ("number", "must be strings, unlike 1"),
        ("nan", "the reward nan"),
    ],
)
def test_an_environment_error_has_one_message_and_ends_the_workers(
    tmp_path, wait_for_exit, fault, message
):
    pool = WorkerPool(lambda: Counter(fault, str(tmp_path)), "Counter", 3, worker_count=2)
    episodes = pool.reset({0: EpisodeStart(0), 1: EpisodeStart(0)})
    if fault == "hang":
        pool._timeout = 1
    with pytest.raises(BilevelError, match=message):
        pool.step(episodes, {0: 0, 1: 0})
    pool.close()
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 2 and all(map(wait_for_exit, pids))


def test_an_error_in_training_ends_the_workers(build_config, tmp_path, wait_for_exit):
    (pid_directory := tmp_path / "pids").mkdir()
    env = Counter("raise", str(pid_directory))
    with pytest.raises(BilevelError, match="KeyError: 'door'"):
        bilevel_jax.train(build_config(env=env, method="vanilla-ppo"), tmp_path / "run", quiet=True)
    pids = {int(path.name) for path in pid_directory.iterdir()} - {os.getpid()}
    assert pids and all(map(wait_for_exit, pids))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_options": {"fault": "no time limit"}}, "needs a `time_limit`"),
        ({"env_options": {"iteratons": "1"}}, "Did you mean --iterations"),
        (
            {"thoughts": "expert"},
            "Choose from: none, or give a FILE.toml, llm:MODEL or local:MODEL",
        ),
        ({"method": "direct-prompt"}, "needs --thoughts FILE"),
        ({"warm_start": 1}, "no expert"),
        ({"env": object}, "object"),
        ({"env": "alfworld"}, "missing a required argument: 'data'"),
    ],
)
def test_a_refused_run_leaves_no_directory(build_config, tmp_path, options, message):
    with pytest.raises(BilevelError, match=message):
        bilevel_jax.train(build_config(**options), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_benchmark_needs_a_jittable_environment(build_config):
    with pytest.raises(BilevelError, match="jitted"):
        bilevel_jax.benchmark(build_config())
