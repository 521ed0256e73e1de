"""Files of format version 1, which every later version must open. Never write them again.

Commit 87b6c90 wrote the runs. `expected.json` has its evaluations, and its third iterations.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

import bilevel_jax
import rpo
from bilevel_jax.builder import build_experiment
from bilevel_jax.reasoners.table import read_table
from bilevel_jax.runs import formats
from bilevel_jax.runs.directory import RunDirectory
from envs_jax.common.files import get_cache_path, write_text_atomic
from rpo.llm.client import Client
from rpo.llm.options import CallOptions

STORED = Path(__file__).parent / "1"
ERRANDS = Path(__file__).parents[2] / "examples" / "errands.py"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def copy_run(tiny_model_directory, edit_config, tmp_path):
    def copy(name):
        run = shutil.copytree(STORED / "runs" / name, tmp_path / name)
        edit_config(run, model=str(tiny_model_directory))
        if name == "host":
            edit_config(run, env=f"{ERRANDS}:Errands")
        return run

    return copy


@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_evaluates_and_resumes_alike(name, copy_run, read_metrics, assert_metrics_close):
    run, trust_code = copy_run(name), name == "host"
    result = bilevel_jax.evaluate(run, episodes=200, trust_code=trust_code)
    assert_metrics_close([result], [EXPECTED[name]["evaluation"]])

    bilevel_jax.resume(run, 3, trust_code=trust_code, quiet=True)
    *earlier, latest = read_metrics(run)
    expected = EXPECTED[name]["next_metrics"]
    if name == "host":  # Version 1 counted the padding too.
        expected = {k: v for k, v in expected.items() if not k.endswith("_input_tokens")}
    assert earlier == read_metrics(STORED / "runs" / name)
    assert_metrics_close([latest], [expected])
    config = json.loads((run / "config.json").read_text())
    assert (config["format_version"], config["terminate_prefixes"]) == (3, False)
    assert len(config["questions"]) == 2 and not config["normalize_rewards"]


@pytest.mark.parametrize(("version", "expected"), [(1, "Paid for."), (3, "New.")])
def test_only_a_run_of_version_1_finds_its_unscoped_replies(
    copy_run, edit_config, serve, tmp_path, version, expected
):
    server, messages = serve(lambda request: "New."), [{"role": "user", "content": "Which way?"}]
    client = Client({"reasoner": server.llm()}, CallOptions(cache=tmp_path / "replies"))
    key = [client.servers["reasoner"].address, {"model": server.llm().model, "max_tokens": 4096}]
    reply = {"text": "Paid for.", "cut": False, "prompt_tokens": 1, "completion_tokens": 1}
    path = get_cache_path(tmp_path / "replies", [*key, messages, 0, ""])
    write_text_atomic(path, json.dumps(reply | {"estimated": False}))
    edit_config(run := copy_run("language"), format_version=version)
    RunDirectory(run).attach_client(client)
    assert client.complete("reasoner", messages).text == expected


def swap_principles(run):
    lines = (run / "thoughts.toml").read_text().splitlines()
    index = lines.index("[principles]") + 1
    lines[index], lines[index + 1] = lines[index + 1], lines[index]
    (run / "thoughts.toml").write_text("\n".join(lines))


@pytest.mark.slow
def test_swapped_principles_change_nothing(copy_run, read_metrics, assert_metrics_close, tmp_path):
    run, expected = copy_run("language"), EXPECTED["language"]
    swap_principles(run)
    questions = ["Which way is best?", "Is it cold?"]
    result = bilevel_jax.evaluate(run, episodes=200)
    assert_metrics_close([result], [expected["evaluation"] | {"questions": questions}])
    bilevel_jax.resume(run, 3, quiet=True)
    assert_metrics_close(read_metrics(run)[2:], [expected["next_metrics"]])

    (run / "summary.json").unlink()  # Format 2 has the order in `config.json`.
    bilevel_jax.export(run, tmp_path / "out")
    assert json.loads((tmp_path / "out/prompt/template.json").read_text())["questions"] == questions
    config = RunDirectory(run).read_setup().config
    config = dataclasses.replace(config, init_from=run, iterations=0)
    assert bilevel_jax.train(config, tmp_path / "new", quiet=True)["questions"] == questions

    table = run / "thoughts.toml"
    table.write_text(table.read_text().replace("Is it cold?", "Is it warm?"))
    with pytest.raises(bilevel_jax.BilevelError, match="'Is it cold\\?' was removed"):
        bilevel_jax.evaluate(run)


@pytest.mark.parametrize(
    ("name", "policies"),
    [("language", ["action", "prompt"]), ("mlp", ["prompt"]), ("host", ["action", "prompt"])],
)
def test_a_run_exports_its_stored_adapters(name, policies, copy_run, tmp_path):
    run = copy_run(name)
    written = bilevel_jax.export(run, tmp_path / "out", trust_code=name == "host")
    assert [Path(directory).name for directory in written] == policies
    stored = ocp.PyTreeCheckpointer().restore(run / "checkpoints" / "2" / "state")
    for policy in policies:
        tensors = safetensors.numpy.load_file(
            tmp_path / "out" / policy / "adapter_model.safetensors"
        )
        factors = (v for k, v in stored.items() if k.startswith(f"{policy}.params.adapter"))
        exported, expected = (np.concatenate(list(x), None) for x in (tensors.values(), factors))
        np.testing.assert_array_equal(np.sort(exported), np.sort(expected))


def test_the_runs_report(tmp_path):
    text = bilevel_jax.report([STORED / "runs"], tmp_path / "report")
    assert all(label in text for label in ("bilevel (table)", "symbolic (table)", "Errands"))


def test_a_run_refuses_another_model(copy_run, tiny_model_directory, edit_config, tmp_path):
    run, model = copy_run("mlp"), shutil.copytree(tiny_model_directory, tmp_path / "model")
    weights = safetensors.numpy.load_file(model / "model.safetensors")
    scaled = {name: 2 * tensor for name, tensor in weights.items()}
    safetensors.numpy.save_file(scaled, model / "model.safetensors")
    edit_config(run, model=str(model))
    with pytest.raises(bilevel_jax.BilevelError, match="another model's weights"):
        bilevel_jax.evaluate(run)


def test_a_run_on_version_1_of_overcooked_opens(copy_run, edit_config, tmp_path):
    """An adapter has the same shape in every environment."""
    run = copy_run("language")
    edit_config(run, env="overcooked-tomato", env_options={}, thoughts="expert", env_version=1)
    assert len(bilevel_jax.export(run, tmp_path / "out")) == 2


@pytest.mark.parametrize("name", ["language", "mlp"])
def test_the_current_checkpoint_keys_are_the_stored_ones(name, copy_run):
    """`resume` needs each current key, which the first test covers. This finds a dropped one."""
    run = copy_run(name)
    experiment = build_experiment(RunDirectory(run).read_setup().config)
    stored_keys = [path.name for path in (run / "checkpoints/2/state").iterdir() if path.is_dir()]
    assert sorted(list_array_keys(experiment)) == sorted(stored_keys)


def test_the_checkpoint_keys_of_ucb_and_of_the_progress(tiny_config):
    keys = list_array_keys(build_experiment(dataclasses.replace(tiny_config, method="ucb")))
    assert [key for key in keys if key.startswith("prompt")] == ["prompt.pulls", "prompt.rewards"]
    stored = json.loads((STORED / "runs/mlp/checkpoints/2/notes/metadata").read_text())["tally"]
    progress = formats.decode_progress(stored)
    assert (progress.iteration, progress.env_steps, progress.reached_stop) == (2, 128, False)
    assert formats.encode_progress(progress) == stored


def list_array_keys(experiment):
    arguments = jax.random.key(0), experiment.model.base_params
    state = jax.eval_shape(experiment.algorithm.init_state, *arguments)
    pairs = zip(formats.list_array_keys(state), jax.tree.leaves(state), strict=False)
    return [key for key, leaf in pairs if leaf.size]


def test_a_table_of_thoughts():
    table = read_table(STORED / "runs" / "language" / "thoughts.toml")
    assert table.principles == {"Which way is best?": "Name one direction.", "Is it cold?": ""}
    assert table.thoughts["You are at row 0, column 2."]["Which way is best?"] == "Go down."
    assert len(table.thoughts) == 6 and len(table.originals) == 1


def test_principles():
    principles = rpo.read_principles(STORED / "principles.md")
    assert principles == {"search": "Search first.\n# of hits: few.", "finish": ""}
