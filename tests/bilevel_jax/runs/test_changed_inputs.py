"""A run notices that its model or its environment is no longer the one that it learned with."""

import dataclasses
import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

import bilevel_jax
from bilevel_jax import BilevelError
from bilevel_jax.runs import training
from bilevel_jax.runs.trained import open_trained_run

ERRANDS = (Path(__file__).parents[3] / "examples" / "errands.py").read_text()
QUERY = "encoder.block.1.layer.0.SelfAttention.q.weight"


@pytest.fixture
def model_copy(mlp_copy, tiny_model_directory, edit_config, tmp_path):
    model = shutil.copytree(tiny_model_directory, tmp_path / "model")
    edit_config(mlp_copy, model=str(model))
    return model


@pytest.fixture
def assert_refused(read_files, tmp_path):
    def check(run, message, commands=("evaluate", "play", "resume", "export")):
        before = read_files(run)
        arguments = {"resume": [7], "export": [tmp_path / "out"]}
        for name in commands:
            with pytest.raises(BilevelError, match=message):
                getattr(bilevel_jax, name)(run, *arguments.get(name, []))
        assert read_files(run) == before

    return check


@pytest.mark.parametrize(
    "change",
    [
        lambda matrix: matrix[::-1].copy(),
        lambda matrix: matrix + np.float32(1e-3) * np.outer(matrix[:, 0], matrix[0]),
    ],
    ids=["shuffled", "merged adapter"],
)
def test_other_weights_are_refused(change, mlp_copy, model_copy, assert_refused):
    weights = safetensors.numpy.load_file(model_copy / "model.safetensors")
    weights[QUERY] = change(weights[QUERY])
    safetensors.numpy.save_file(weights, model_copy / "model.safetensors")
    assert_refused(mlp_copy, "another model's weights", ["evaluate", "resume"])


def test_another_tokenizer_is_refused(mlp_config, mlp_run, mlp_copy, model_copy, assert_refused):
    definition = json.loads((model_copy / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary[100], vocabulary[101] = vocabulary[101], vocabulary[100]
    (model_copy / "tokenizer.json").write_text(json.dumps(definition))
    assert_refused(mlp_copy, "another model's tokenizer", ["export"])
    config = dataclasses.replace(mlp_config, model=str(model_copy), init_from=mlp_run)
    with pytest.raises(BilevelError, match="another model's tokenizer"):
        bilevel_jax.train(config, mlp_copy.parent / "new")


def test_the_same_weights_open_in_shards_and_at_another_precision(
    mlp_copy, model_copy, edit_config
):
    weights = safetensors.numpy.load_file(model_copy / "model.safetensors")
    (model_copy / "model.safetensors").unlink()
    files = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(weights)}
    for file in set(files.values()):
        shard = {name: tensor for name, tensor in weights.items() if files[name] == file}
        safetensors.numpy.save_file(shard, model_copy / file)
    (model_copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    edit_config(mlp_copy, precision="bfloat16")
    with open_trained_run(mlp_copy) as trained:
        assert trained.trainer.experiment.model.backbone.compute.precision == "bfloat16"
        assert trained.state.iteration == 6


def test_the_hub_revision_is_recorded_and_used(
    mlp_config, tiny_model_directory, tmp_path, monkeypatch
):
    def download(name, file_name, revision=None):
        return tmp_path / (revision or latest_commit) / file_name

    (tmp_path / (latest_commit := "abc123")).symlink_to(tiny_model_directory)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    config = dataclasses.replace(mlp_config, model="someone/tiny", iterations=0)
    bilevel_jax.train(config, run := tmp_path / "run", quiet=True)
    assert json.loads((run / "config.json").read_text())["model_revision"] == "abc123"
    latest_commit = "def456"  # It has no files.
    assert bilevel_jax.resume(run, 1, quiet=True)["iterations"] == 1
    assert bilevel_jax.evaluate(run, episodes=1)["iteration"] == 1


def test_another_env_version_is_refused(mlp_copy, edit_config, assert_refused):
    edit_config(mlp_copy, env_version=0)
    assert_refused(mlp_copy, "used version 0 of frozen-lake")


def test_an_edited_jittable_environment_is_refused(
    mlp_config, doors_source, assert_refused, tmp_path, monkeypatch
):
    monkeypatch.setattr("envs_jax.check_env", lambda env: None)  # It takes a second each time.
    (file := tmp_path / "doors.py").write_text(doors_source)
    config = dataclasses.replace(mlp_config, env=f"{file}:Doors", env_options={}, iterations=0)
    bilevel_jax.train(config, run := tmp_path / "run", quiet=True)
    for old, new, part, commands in [
        ("prize * (action == 1)", "prize * (action == 2)", "rules", ["resume"]),
        ("red door", "blue door", "actions", ["evaluate", "export"]),
        ("Two doors.", "Doors.", "phrases", ["play"]),
    ]:
        file.write_text(doors_source.replace(old, new))
        assert_refused(run, f"has changed since the run was trained, in its {part}\\.", commands)
    with pytest.raises(BilevelError, match="has changed"):
        bilevel_jax.evaluate(run, env_options={"prize": 2})

    file.write_text(doors_source.replace("A comment.", "Another comment."))
    steps = bilevel_jax.play(run, env_options={"prize": 2})
    assert [step.action for step in steps[:-1]] == ["open the door with the key"] * (len(steps) - 1)
    assert steps[-1].reward == 2 * steps[-1].success and (steps[-1].success or len(steps) == 3)
    assert {(step.question, step.thought) for step in steps} == {("", "")}


def test_an_edited_gymnasium_environment_is_refused(
    tiny_config, assert_refused, tmp_path, monkeypatch
):
    (file := tmp_path / "errands.py").write_text(ERRANDS)
    # Saving the first state without its evaluation compiles no model.
    monkeypatch.setattr(
        training,
        "_run_until_stopped",
        lambda loop, *_: loop._checkpoints.save(loop.state, loop.progress, 2),
    )
    config = dataclasses.replace(tiny_config, env=f"{file}:Errands", env_options={}, workers=1)
    bilevel_jax.train(config, run := tmp_path / "run")
    edited = ERRANDS.replace("float(success)", "2.0 * success").replace("You are", "You stand")
    file.write_text(edited.replace("It is sunny.", "It rains."))
    assert_refused(run, "in its observations, rules, thoughts", ["resume"])
    file.write_text(ERRANDS.replace("time_limit = 3", "time_limit, version = 3, 2"))
    assert_refused(run, "used version 1", ["evaluate"])
    file.write_text(ERRANDS.replace("All randomness", "Randomness"))
    assert len(bilevel_jax.export(run, tmp_path / "out")) == 2
