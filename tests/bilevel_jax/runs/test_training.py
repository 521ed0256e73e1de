import dataclasses
import gc
import json
import runpy
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bilevel_jax
import envs_jax
from bilevel_jax import BilevelError, LoraConfig, Parts, PolicyConfig, Prediction
from bilevel_jax.builder import build_experiment
from bilevel_jax.config import update_config
from bilevel_jax.runs.checkpoints import CheckpointStore
from bilevel_jax.runs.directory import RunDirectory


@pytest.fixture
def read_checkpoint(tiny_model):
    return lambda run: CheckpointStore(RunDirectory(run).path, tiny_model).require_latest()


def test_flan_t5_learns_frozen_lake_and_then_plays_gymnasiums_alone(train_as_a_user, tmp_path):
    result = train_as_a_user("frozen-lake")
    assert result["untrained_success_rate"] < 0.25 and result["evaluation_thoughts"] == "none"
    assert result["success_rate"] == result["success_rate_without_thoughts"] >= 0.95
    assert result["episodes"] == result["episodes_to_95"] <= 200
    assert result["question_shares"][result["questions"].index("Which way is best?")] > 0.9

    page = (Path(__file__).parents[3] / "docs" / "deployment.md").read_text()
    source = page.split("```python")[1].split("```")[0].replace("runs/lake", str(tmp_path / "run"))
    exec(source, names := {})
    assert names["win_count"] >= 90  # Of 100.


def test_the_run_directory(finished_run, read_metrics, read_checkpoint):
    lines = read_metrics(finished_run)
    assert [(m["iteration"], m["env_steps"]) for m in lines] == [(i, 64 * i) for i in range(1, 7)]
    names = "loss", "return", "entropy", "kl", "clip_fraction", "explained_variance"
    assert all(isinstance(lines[-1][f"action_{n}"], float) for n in (*names, "gradient_norm"))
    assert all(f"prompt_{name}" in lines[-1] for name in names)
    assert (len(lines[-1]["prompt_trust"]), len(lines[-1]["question_probabilities"])) == (4, 5)
    # Each of the 8 environments has at most one episode started and not finished.
    unfinished_count = lines[-1]["episodes"] - sum(line["episodes_finished"] for line in lines)
    assert 0 < unfinished_count <= 8
    summary = json.loads((finished_run / "summary.json").read_text())
    assert (summary["env_steps"], summary["episodes"]) == (384, lines[-1]["episodes"])
    assert (summary["episodes_to_95"], summary["seconds_to_95"]) == (None, None)
    assert (summary["evaluation_episodes"], summary["prompt_input_tokens"]) == (1000, 38)
    arrays = read_checkpoint(finished_run).arrays
    records = {"prompt", "action", "episodes", "key", "reward_range", "trust"}
    assert {key.split(".")[0] for key in arrays} == records
    assert max(array.size for array in arrays.values()) < 1000  # So none is of the frozen model.


def test_resuming_to_a_new_total_equals_an_uninterrupted_run(
    tiny_config, finished_run, read_metrics, read_files, tmp_path
):
    bilevel_jax.train(dataclasses.replace(tiny_config, iterations=2), tmp_path, quiet=True)
    before = read_files(tmp_path)
    with pytest.raises(BilevelError, match="has done 2 iterations"):
        bilevel_jax.resume(tmp_path, 1)
    assert read_files(tmp_path) == before
    bilevel_jax.resume(tmp_path, 6, quiet=True)
    assert read_metrics(tmp_path) == read_metrics(finished_run)
    assert (tmp_path / "config.json").read_text() == (finished_run / "config.json").read_text()


def test_resume_refuses_a_max_input_tokens_that_is_too_low(run_copy, read_files):
    before = read_files(run_copy)
    with pytest.raises(BilevelError, match="over the limit of 10"):
        bilevel_jax.resume(run_copy, 7, max_input_tokens=10)
    assert read_files(run_copy) == before


def test_a_non_finite_loss_stops_the_run_and_keeps_a_valid_checkpoint(
    tiny_config, read_checkpoint, read_metrics, tmp_path
):
    config = dataclasses.replace(tiny_config, action=PolicyConfig(learning_rate=1e30))
    with pytest.raises(BilevelError, match="not finite") as error:
        bilevel_jax.train(config, tmp_path, quiet=True)
    _, arrays, progress = read_checkpoint(tmp_path)
    assert f"The checkpoint of iteration {progress.iteration} is kept" in str(error.value)
    assert all(np.isfinite(array).all() for array in arrays.values())
    assert len(read_metrics(tmp_path)) == progress.iteration


def test_init_from_takes_only_the_params(tiny_config, finished_run, read_checkpoint, tmp_path):
    config = dataclasses.replace(tiny_config, iterations=0, init_from=finished_run)
    bilevel_jax.train(config, tmp_path / "new", quiet=True)
    old, new = read_checkpoint(finished_run).arrays, read_checkpoint(tmp_path / "new").arrays
    for key, array in new.items():
        if ".params." in key:
            np.testing.assert_array_equal(array, old[key])
        elif ".optimizer." in key:
            assert not array.any()
    with pytest.raises(BilevelError, match="has other adapters"):
        bilevel_jax.train(dataclasses.replace(config, lora=LoraConfig(alpha=1)), tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_train_never_overwrites(mlp_config, mlp_copy, read_files, tmp_path):
    before = read_files(tmp_path)
    for path in (mlp_copy, tmp_path, mlp_copy / "metrics.jsonl"):
        with pytest.raises(BilevelError, match="exists and is not empty"):
            bilevel_jax.train(mlp_config, path)
    assert read_files(tmp_path) == before


def test_the_default_directory_is_a_new_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "lake").mkdir(parents=True)
    assert RunDirectory.find_unused("lake").path.name == "lake-2"


def test_resume_stores_a_higher_max_input_tokens(mlp_copy):
    assert bilevel_jax.resume(mlp_copy, max_input_tokens=1024, quiet=True)["iterations"] == 6
    assert RunDirectory(mlp_copy).read_setup().config.max_input_tokens == 1024


def test_a_locked_run_is_refused(mlp_copy):
    with RunDirectory(mlp_copy).lock(), pytest.raises(BilevelError, match="Another process"):
        bilevel_jax.resume(mlp_copy)


def test_a_run_needs_neither_its_map_file_nor_its_working_directory(
    mlp_config, tiny_model_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model_directory, "model")
    (tmp_path / "lake.txt").write_text("SFF\nFHG\n")
    options = mlp_config.env_options | {"map": "lake.txt"}
    config = dataclasses.replace(mlp_config, model="model", env_options=options, iterations=0)
    bilevel_jax.train(config, "run", quiet=True)
    (tmp_path / "lake.txt").unlink()
    monkeypatch.chdir(tmp_path / "run")
    assert bilevel_jax.evaluate(".", episodes=3)["env_options"]["map"] == "SFF/FHG"


def test_a_bucket_gets_all_metrics_at_each_checkpoint(mlp_copy, read_metrics):
    directory = RunDirectory(mlp_copy)
    directory.is_local = False
    directory.truncate_metrics(2)
    directory.append_metrics({"iteration": 3})
    assert len(read_metrics(mlp_copy)) == 2
    directory.flush_metrics()
    assert [line["iteration"] for line in read_metrics(mlp_copy)] == [1, 2, 3]


def test_a_second_run_compiles_nothing_and_keeps_no_array(mlp_config, tmp_path, monkeypatch):
    monkeypatch.undo()  # Each run loads its own model.

    def count_live_objects():
        gc.collect()
        programs = jax.devices()[0].client.live_executables()
        return np.array([len(programs), sum(array.nbytes for array in jax.live_arrays())])

    def record_event(event, duration, **labels):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            compiled.append(labels.get("fun_name"))

    bilevel_jax.train(mlp_config, tmp_path / "first", quiet=True)
    before, compiled = count_live_objects(), []
    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        config = update_config(mlp_config, seed=1, iterations=3, **{"action.learning_rate": 0.01})
        bilevel_jax.train(config, tmp_path / "second", quiet=True)
        bilevel_jax.evaluate(tmp_path / "second", episodes=77, seed=5)
        program_count, byte_count = count_live_objects() - before
        assert compiled == []
        jax.jit(lambda x: x + 1)(1)
        assert compiled  # The listener works.
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert program_count <= 0 and byte_count < 10_000  # The model has 4 MB.


@pytest.mark.parametrize(
    "changes",
    [
        {"num_envs": 10**9},
        {"num_envs": 10**30},
        {"num_envs": 10**9, "host": True},
        {"rollout_steps": 10**10},
        {"epochs": 10**12},
        {"lora.rank": 10**8},
        {"lora.rank": 10**30},
        {"history": 10**9},
        {"seed": 10**30},
    ],
    ids=str,
)
def test_an_excessive_option_is_refused_and_leaves_no_directory(changes, tiny_config, tmp_path):
    name = next(iter(changes))
    with pytest.raises(BilevelError, match=name):
        bilevel_jax.train(update_config(tiny_config, **changes), tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()


def test_a_run_that_exhausts_memory_does_not_block_the_corrected_one(
    mlp_config, tmp_path, monkeypatch
):
    def fail_to_allocate(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 TB.")

    with monkeypatch.context() as patch:
        patch.setattr("bilevel_jax.runs.trainer.Trainer.run_iteration", fail_to_allocate)
        with pytest.raises(BilevelError, match=r"out of memory .* Lower num_envs"):
            bilevel_jax.train(mlp_config, tmp_path, quiet=True)
    config = dataclasses.replace(mlp_config, iterations=1)
    assert bilevel_jax.train(config, tmp_path, quiet=True)["iterations"] == 1


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints", "summary.json"])
def test_a_failed_write_names_its_file(name, mlp_config, tmp_path):
    path = tmp_path / name

    def block_writes(metrics):
        if metrics["iteration"] == 1:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            path.touch() if name == "checkpoints" else path.mkdir()

    config = dataclasses.replace(mlp_config, iterations=2)
    with pytest.raises(BilevelError, match=f"Can't write {path}"):
        bilevel_jax.train(config, tmp_path, callback=block_writes, quiet=True)


def test_own_parts_get_state_and_progress_and_a_stop_can_be_lifted(tiny_config, tmp_path):
    """The thought names the direction of the goal once half of training is over."""
    thoughts = envs_jax.ThoughtSource(
        [["left", "down", "right"]], lambda key, world, _, progress: 2 * (progress >= 0.5)[None]
    )
    follower = bilevel_jax.build_uniform_policy(4)._replace(
        init=lambda key, base_params: jnp.int32(0),
        read=lambda view: view.thought[0],
        predict=lambda _, state, index: Prediction(99 * jnp.eye(4)[index], jnp.zeros(len(index))),
        update=lambda key, base_params, count, samples: (count + 1, {"updates": count + 1}),
    )
    parts, lines = Parts(bilevel_jax.build_uniform_policy(4), thoughts, follower), []
    config = dataclasses.replace(
        tiny_config, env_options={"map": "SG"}, stop_at_success=1, keep_thoughts=True
    )
    result = bilevel_jax.train(config, tmp_path, parts=parts, callback=lines.append, quiet=True)
    assert [(m["action_updates"], m["success_rate"]) for m in lines[1:]] == [(1, 0), (2, 0), (3, 1)]
    assert (result["episodes_to_95"], result["normalized_return"]) == (8, 1)
    with pytest.raises(BilevelError, match="trained with its own prompt_policy"):
        bilevel_jax.evaluate(tmp_path)
    assert bilevel_jax.resume(tmp_path, parts=parts, quiet=True)["iterations"] == 3
    assert bilevel_jax.resume(tmp_path, 6, parts=parts, quiet=True)["iterations"] == 6


@pytest.mark.parametrize("is_instance", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_run_on_an_object_needs_it_again(is_instance, mlp_config, doors_source, tmp_path):
    """The directory's name has the characters of a glob."""
    (tmp_path / "doors.py").write_text(doors_source)
    doors, run = runpy.run_path(tmp_path / "doors.py")["Doors"], tmp_path / "lr[1] run*"
    env, options = (doors(prize=2), {}) if is_instance else (doors, {"prize": 2})
    config = dataclasses.replace(mlp_config, env=env, env_options=options, iterations=1)
    bilevel_jax.train(config, run, quiet=True)
    for function in (bilevel_jax.evaluate, bilevel_jax.play, bilevel_jax.resume):
        with pytest.raises(BilevelError, match=r"its own env\. Pass the same `env` from Python"):
            function(run)
    if is_instance:
        with pytest.raises(BilevelError, match="Doors has changed"):
            bilevel_jax.resume(run, 3, env=doors(prize=3))
        result = bilevel_jax.resume(run, 3, env=env, quiet=True)
        assert (result["iterations"], result["normalized_return"]) == (3, None)
        assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["2", "3"]
    result = bilevel_jax.evaluate(run, env=env, episodes=50)
    assert result["mean_return"] == 2 * result["success_rate"] > 0 and result["questions"] == []


@pytest.mark.parametrize(
    ("name", "thoughts", "history"),
    [("chain-world-partial", None, 2), ("hanoi", "guide", 0), ("overcooked-tomato", None, 0)],
)
def test_an_environment_fills_in_unset_options(tiny_config, name, thoughts, history):
    config = dataclasses.replace(tiny_config, env=name, env_options={}, thoughts=thoughts)
    config, _, _, model, _, algorithm = build_experiment(config)
    assert (config.thoughts, config.history) == (thoughts or "expert", history)
    state = jax.eval_shape(algorithm.init_state, jax.random.key(0), model.base_params)
    assert state.episodes.observation_history.shape[1] == history + 1


def test_a_costly_evaluation_is_rarer_and_has_fewer_episodes(tiny_config, read_metrics, tmp_path):
    config = dataclasses.replace(
        tiny_config,
        env="four-room",
        env_options={"time_limit": 10},
        iterations=9,
        keep_thoughts=True,
    )
    policy = bilevel_jax.build_uniform_policy(4)
    policy = policy._replace(read=lambda view: view.observation_history[-1])
    parts = Parts(prompt_policy=policy, action_policy=policy)
    result = bilevel_jax.train(config, tmp_path, parts=parts, quiet=True)
    # 200 episodes of 10 steps see some 1,000 observations: 2,000 inputs, to an iteration's 1,344.
    evaluated = [line["iteration"] for line in read_metrics(tmp_path) if "success_rate" in line]
    assert evaluated == [2, 4, 6, 8]
    assert {line.get("evaluation_episodes") for line in read_metrics(tmp_path)} == {None, 40}
    assert (result["evaluation_iteration"], result["evaluation_episodes"]) == (9, 200)
