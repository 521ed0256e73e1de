"""Runs the examples of the docs verbatim."""

import json
import os
import re
import shlex
from pathlib import Path

import huggingface_hub
import jax
import pytest

import bilevel_jax
import envs_jax
import rpo.cli
from bilevel_jax.benchmarks import stages
from bilevel_jax.cli.main import main
from bilevel_jax.execution import compute, processes
from bilevel_jax.models import random_model

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
SLOW = pytest.mark.slow
PAGES = ["../README.md", *sorted(page.name for page in DOCS.glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def find_commands(page):
    """Returns the arguments of each `bilevel` and `rpo` command in a page's samples."""
    lines = "".join(find_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    split = (shlex.split(line.removeprefix("srun "), comments=True) for line in lines)
    return [arguments for arguments in split if arguments[:1] in (["bilevel"], ["rpo"])]


def run_command(arguments):
    {"bilevel": main, "rpo": rpo.cli.main}[arguments[0]](arguments[1:])


@pytest.fixture
def tiny_checkout(tmp_path, tiny_model_directory, monkeypatch):
    """A working directory like a checkout, in which every model is tiny."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, file, revision: tiny_model_directory / file
    )
    monkeypatch.setattr(random_model, "SIZES", dict.fromkeys(random_model.SIZES, (16, 24, 1, 1)))
    monkeypatch.setattr(compute, "CPU_CHUNK_TOKENS", 1)  # One size to compile.
    monkeypatch.setattr(stages, "ENV_STEPS", 4096)


@pytest.mark.parametrize("page", [page for page in PAGES if find_commands(page)])
def test_each_commands_flags_reach_its_function(page, monkeypatch):
    """This covers those that need a server or other hosts too."""

    class Reached(Exception):
        pass

    def raise_reached(*arguments, **options):
        raise Reached

    for name in filter(str.islower, bilevel_jax.__all__):
        monkeypatch.setitem(vars(bilevel_jax), name, raise_reached)
    # It reads the runs and files that earlier commands would have written.
    monkeypatch.setattr("bilevel_jax.cli.main._check_unambiguous", lambda *arguments: None)
    monkeypatch.setattr(rpo, "load", raise_reached)
    monkeypatch.setattr(processes, "connect_processes", raise_reached)
    for arguments in find_commands(page):
        with pytest.raises(Reached):
            run_command(arguments)


@SLOW
@pytest.mark.parametrize(
    ("pages", "expected_files"),
    [
        (["../README.md", "speed.md"], ["hanoi.gif", "scale.png", "traces/plugins"]),
        (["training.md", "reports.md"], ["lake.gif", "report/report.md"]),
        (["index.md"], ["lake.gif", "runs/mlp/seed=2", "report/curves.png"]),
        (["text-environments.md"], ["runs/errands/summary.json"]),
    ],
)
def test_the_commands_that_need_no_server(tiny_checkout, pages, expected_files):
    commands = (
        tuple(arguments)
        for page in pages
        for arguments in find_commands(page)
        if arguments[0] == "bilevel" and "alfworld" not in arguments
    )
    for arguments in dict.fromkeys(commands):
        is_open_ended = arguments[1] in ("bench", "train") and "--iterations" not in arguments
        run_command([*arguments, *["--iterations", "1"] * is_open_ended])
    assert all(map(os.path.exists, expected_files))


@SLOW
def test_the_config_and_the_script_of_the_training_page(tiny_checkout):
    Path("run.toml").write_text(*find_code_blocks("training.md", "toml"))
    main(["train", "--config", "run.toml", "--iterations", "0", "--out", "run"])
    assert json.loads(Path("run/config.json").read_text())["prompt"]["estimator"] == "gae"
    namespace = {}
    exec(*find_code_blocks("training.md", "python"), namespace)
    assert (namespace["summary"]["iterations"], namespace["summary"]["thoughts"]) == (2, "own")


def test_the_sample_of_the_model_page(capsys):
    (source,) = find_code_blocks("model.md", "python")
    exec(source, {})
    assert source.endswith(f"# {capsys.readouterr().out}")


def test_the_sample_of_the_rpo_page(serve, tmp_path, monkeypatch):
    server = serve(lambda request: "1. price: Ask." if "coach" in str(request) else "finish(6)")
    monkeypatch.chdir(tmp_path)
    (source,), namespace = find_code_blocks("rpo.md", "python"), {}
    exec(source.replace("http://127.0.0.1:8080/v1", server.url), namespace)
    assert namespace["result"].principles["price"] == "Ask."


def test_the_samples_of_the_environments_page():
    namespace = {}
    for source in find_code_blocks("environments.md", "python"):
        exec(source, namespace)
    assert (
        namespace["text"] == "You are at row 1, column 0."
        and namespace["states"].steps.sum() == 1024
    )


def test_the_sample_with_levels(tmp_path):
    (file := tmp_path / "corridor.py").write_text(
        find_code_blocks("add-an-environment.md", "python")[1]
    )
    envs_jax.check_env(envs_jax.make(f"{file}:Corridor", level_count=500), episodes=4, steps=20)
    env = envs_jax.make(f"{file}:Corridor", levels="..@....G\n")
    assert env.text(env.reset(jax.random.key(0))[0]) == "You are in cell 2. The goal is in cell 7."


@SLOW
def test_the_key_and_door_world_learns(tmp_path, train_as_a_user):
    (source, _), (commands,) = (
        find_code_blocks("add-an-environment.md", kind) for kind in ("python", "sh")
    )
    assert len(source.splitlines()) <= 50
    (tmp_path / "key_door.py").write_text(source)
    summary = train_as_a_user(*shlex.split(commands.splitlines()[-1])[2:])
    assert summary["untrained_success_rate"] < 0.8 and summary["success_rate"] >= 0.95
