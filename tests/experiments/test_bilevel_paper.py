"""The paper's scripts, on the recorded results. Nothing is trained."""

import contextlib
import dataclasses
import importlib
import multiprocessing
import runpy
import shutil
import sys
import types
from pathlib import Path

import pytest

import bilevel_jax
import envs_jax
from bilevel_jax import presets

SCRIPTS = Path(__file__).parents[2] / "experiments" / "bilevel_paper"


@pytest.fixture
def study_module(monkeypatch, tmp_path):
    (tmp_path / "cpu").mkdir()
    shutil.copy(SCRIPTS / "results" / "cpu" / "runs.jsonl", tmp_path / "cpu")
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module("study")


@pytest.mark.parametrize(("name", "seed_count"), [("table2", 10), ("figure6", 3)])
def test_the_tables_are_made_from_the_recorded_results(
    study_module, monkeypatch, tmp_path, name, seed_count
):
    flags = ["--only", "none", "--results", tmp_path, "--seeds", *range(seed_count)]
    monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
    runpy.run_path(str(SCRIPTS / f"{name}.py"), run_name="__main__")
    (table,) = (tmp_path / "cpu").glob("*.md")
    assert table.read_text() == (SCRIPTS / "results" / "cpu" / table.name).read_text()


def test_a_result_is_run_again_after_a_default_changed(study_module, monkeypatch, tmp_path):
    directories = []

    def record_run(function, arguments):
        directories.append(arguments[1])
        return {"summary": len(directories), "returns": [], "entropies": [], "stopped": False}

    pool = contextlib.nullcontext(types.SimpleNamespace(apply=record_run))
    monkeypatch.setattr(multiprocessing.get_context("spawn"), "Pool", lambda size: pool)
    study = study_module.Study(seeds=(99,), results=tmp_path)

    def get_run_number():
        return study.train_jobs([study_module.Job("frozen-lake", "gflan")])[0].summary

    assert [get_run_number(), get_run_number()] == [1, 1]
    with monkeypatch.context() as patch:
        patch.setitem(presets.LOW_ADVANTAGE_FLOOR, "advantage_floor", 0.5)
        assert get_run_number() == 2
    assert get_run_number() == 1
    assert directories[0] != directories[1]


def test_the_key_covers_the_table_and_the_environment(study_module, monkeypatch, tmp_path):
    (table := tmp_path / "thoughts.toml").write_text("a = 1")
    config = bilevel_jax.Config(thoughts=str(table))
    keys = [study_module.compute_config_key(config)]
    moved = dataclasses.replace(config, thoughts=str(shutil.copy(table, tmp_path / "copy.toml")))
    assert study_module.compute_config_key(moved) == keys[0]
    table.write_text("a = 2")
    keys.append(study_module.compute_config_key(config))
    monkeypatch.setattr(envs_jax.FrozenLake, "version", 99)
    assert study_module.compute_config_key(config) not in keys
    assert keys[0] != keys[1]
