"""Runs of an MLP, which compile in a fraction of a language model's time."""

import dataclasses
import functools
import shutil

import pytest

import bilevel_jax
from bilevel_jax import builder
from bilevel_jax.models import loading

DOORS = """
import jax, jax.numpy as jnp, envs_jax

class Doors(envs_jax.Environment):  # A comment.
    actions = ("open the red door", "open the door", "open the door with the key")
    phrases = [["Two doors.", "One door."]]
    time_limit = 3

    def __init__(self, prize: float = 1.0):
        self.prize = prize

    def start(self, key):
        return {"key": key}

    def transition(self, key, world, action):
        return envs_jax.Outcome(world, self.prize * (action == 1), action < 2, action == 1)

    def describe(self, world):
        return jnp.array([0])

    def valid_actions(self, world):
        return jnp.array([False, True, True])
"""


@pytest.fixture(autouse=True)
def reuse_tiny_model(tiny_model_directory, load_tiny_model, monkeypatch):
    """Saves a second in each run. Every other model, and any copy of this one, is really loaded."""

    def load_model(name, revision, select_compute):
        if name != str(tiny_model_directory):
            return loading.load_model(name, revision, select_compute)
        compute = select_compute(load_tiny_model(None).backbone)
        return load_tiny_model(compute)

    monkeypatch.setattr(builder, "load_model", load_model)


@pytest.fixture(scope="session")
def load_tiny_model(tiny_model_directory):
    """Returns the tiny model for a `ComputeConfig`."""
    name = str(tiny_model_directory)
    return functools.cache(lambda c: loading.load_model(name, None, c and (lambda _: c)))


@pytest.fixture(scope="session")
def doors_source():
    """An environment with a mask, no questions and a random key in its world."""
    return DOORS


@pytest.fixture(scope="session")
def mlp_config(tiny_config):
    return dataclasses.replace(tiny_config, method="vanilla-ppo")


@pytest.fixture(scope="session")
def mlp_flags(tiny_model_directory):
    """The options of `mlp_config` as arguments, but for those of iterations and checkpoints."""
    lake = ["frozen-lake", "--map", "SFF/FHG", "--time-limit", "6", "--method", "vanilla-ppo"]
    model = ["--model", str(tiny_model_directory), "--precision", "float32"]
    return [*lake, *model, "--chunk-tokens", "1"]


@pytest.fixture(scope="session")
def mlp_run(mlp_config, tmp_path_factory):
    """An uninterrupted run. Copy it before changing it."""
    directory = tmp_path_factory.mktemp("mlp") / "run"
    bilevel_jax.train(mlp_config, directory, quiet=True)
    return directory


@pytest.fixture
def mlp_copy(mlp_run, tmp_path):
    return shutil.copytree(mlp_run, tmp_path / "copy")


@pytest.fixture(scope="session")
def read_files():
    """Returns the bytes of each file and the name of each directory, but for the empty lock."""

    def read(directory):
        paths = (path for path in directory.rglob("*") if path.name != ".lock")
        return {path: path.is_file() and path.read_bytes() for path in paths}

    return read
