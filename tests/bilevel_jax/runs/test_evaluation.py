import dataclasses
import json

import gymnasium
import jax
import numpy as np
import pytest

import bilevel_jax
import envs_jax
from bilevel_jax import BilevelError, Parts, build_uniform_policy
from bilevel_jax.algorithms.evaluation import compute_success_interval
from bilevel_jax.cli.main import main
from bilevel_jax.collectors import playback
from bilevel_jax.runs.trainer import Trainer


def test_random_play_scores_what_gymnasiums_table_gives(run_copy):
    rows, time_limit = ["SFF", "FHG"], 6
    table = gymnasium.make("FrozenLake-v1", desc=rows, is_slippery=False).unwrapped.P
    values = np.zeros(len(table))
    for _ in range(time_limit):
        values = [np.mean([r + values[to] for [(_, to, r, _)] in table[s].values()]) for s in table]
    parts = Parts(prompt_policy=build_uniform_policy(4), action_policy=build_uniform_policy(4))
    result = bilevel_jax.evaluate(run_copy, parts=parts, episodes=20_050, thoughts="expert")
    assert result["success_rate"] == pytest.approx(values[0], abs=0.006)
    assert result["mean_return"] == result["success_rate"]
    assert result["normalized_return"] == pytest.approx(0, abs=0.012)
    np.testing.assert_allclose(result["question_shares"], 0.25, atol=0.01)


def test_evaluates_on_another_environment_and_without_thoughts(run_copy, read_files):
    before = read_files(run_copy)
    result = bilevel_jax.evaluate(run_copy, env="frozen-lake-8x8", thoughts="none", episodes=50)
    assert (result["iteration"], result["thoughts"], result["env_options"]) == (6, "none", {})
    assert result["mean_length"] > 6  # The run's own time limit.
    assert {p: x for p, x in read_files(run_copy).items() if "evaluations" not in p.parts} == before


@pytest.mark.parametrize("episodes", [0, 2**31])
def test_an_episode_count_out_of_range_is_refused(finished_run, episodes):
    with pytest.raises(BilevelError, match="episodes must be from 1"):
        bilevel_jax.evaluate(finished_run, episodes=episodes)


def test_play_is_one_complete_episode(finished_run):
    options = {"map": "S" + "F" * 30 + "G", "time_limit": 70}
    steps = bilevel_jax.play(finished_run, env_options=options, thoughts="expert")
    assert len(steps) > playback.STEPS_PER_CALL
    env = envs_jax.make("frozen-lake", **options)
    source, key = env.thought_sources()["expert"], jax.random.key(0)
    think, step_env = jax.jit(source.think), jax.jit(env.step)
    state, timestep = env.reset(key)
    for step in steps:
        assert not timestep.done and step.observation == env.text(state)
        thoughts = {q: think(key, state.world, n, 1.0) for n, q in enumerate(env.questions)}
        thought = thoughts.get(step.question, [envs_jax.BLANK])
        assert step.thought == envs_jax.join_phrases(source.phrases, thought)
        state, timestep = step_env(key, state, env.actions.index(step.action))
        assert step.reward == timestep.reward
    assert timestep.done


def test_wilsons_interval():
    np.testing.assert_allclose(compute_success_interval(0.5, 100), [0.4038, 0.5962], atol=1e-4)
    np.testing.assert_allclose(compute_success_interval(0, 10), [0, 0.2775], atol=1e-4)
    np.testing.assert_allclose(compute_success_interval(1, 10), [0.7225, 1], atol=1e-4)


def test_the_command_stores_each_setting_once_and_the_report_lists_it(mlp_copy, tmp_path, capsys):
    for flags in ([], [], ["--greedy", "--checkpoint", "5"]):
        main(["eval", str(mlp_copy), "--episodes", "300", *flags])
    output = capsys.readouterr().out
    assert (
        output.count("95% interval") == 3
        and "iteration 5 on frozen-lake, thoughts: none, greedy" in output
    )
    greedy, sampled = (json.loads(f.read_text()) for f in sorted(mlp_copy.glob("evaluations/*")))
    assert greedy["success_rate"] in (0, 1) and 0 < sampled["success_rate"] < 1
    text = bilevel_jax.report(mlp_copy, tmp_path / "report")
    assert (
        "{:.1%} [{:.1%}, {:.1%}]".format(sampled["success_rate"], *sampled["success_interval"])
        in text
    )
    assert "greedy, seed 0" in text
    next(mlp_copy.glob("evaluations/*")).write_text("{")
    with pytest.raises(BilevelError, match=r"evaluations/.*json is damaged"):
        bilevel_jax.report(mlp_copy, tmp_path / "report")


def test_a_result_is_returned_even_if_it_cannot_be_stored(mlp_copy):
    (mlp_copy / "evaluations").write_text("Not a directory.")
    result = bilevel_jax.evaluate(mlp_copy, episodes=10)
    assert (result["episodes"], result["file"]) == (10, None)


def test_the_best_checkpoint_outlasts_worse_ones_and_a_resume(mlp_config, tmp_path, monkeypatch):
    rates, evaluate = [0.1, 0.2, 0.8, 0.3, 0.4, 0.5, 0.6], Trainer.evaluate
    monkeypatch.setattr(
        Trainer,
        "evaluate",
        lambda self, key, state, *rest: evaluate(self, key, state, *rest)._replace(
            success_rate=rates[int(state.iteration)]
        ),
    )
    options = {"checkpoint_seconds": 1e9, "iterations": 4, "eval_episodes": 30}
    lines, run = [], tmp_path / "run"
    config = dataclasses.replace(mlp_config, **options)
    bilevel_jax.train(config, run, callback=lines.append, quiet=True)
    sizes = [(line["iteration"], line["evaluation_episodes"]) for line in lines]
    assert sizes == [(0, 150), (1, 30), (2, 30), (3, 30), (4, 30)]
    summary = bilevel_jax.resume(run, 6, quiet=True)
    assert (summary["best_iteration"], summary["best_success_rate"]) == (2, 0.8)
    monkeypatch.undo()

    bilevel_jax.train(dataclasses.replace(config, iterations=2), tmp_path / "short", quiet=True)
    expected = bilevel_jax.evaluate(tmp_path / "short") | {"file": None}
    for name in ("best", 2):
        assert bilevel_jax.evaluate(run, checkpoint=name) | {"file": None} == expected
    with pytest.raises(BilevelError, match=r"no checkpoint 3\. It has latest, best, 2, 4, 6"):
        bilevel_jax.play(run, checkpoint=3)
