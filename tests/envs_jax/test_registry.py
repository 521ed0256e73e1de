import subprocess
import sys

import pytest

import envs_jax
from envs_jax import registry


def test_options_may_be_text():
    assert envs_jax.make("frozen-lake-8x8", time_limit="7").time_limit == 7


def test_finds_a_class_in_a_module_or_a_file(tmp_path):
    assert envs_jax.make("envs_jax:FrozenLake").time_limit == 30
    (tmp_path / "sibling_module.py").write_text("VERSION = 5")
    (tmp_path / "mine.py").write_text(
        "import envs_jax, sibling_module\n"
        "class Mine(envs_jax.FrozenLake):\n    version = sibling_module.VERSION\n"
    )
    assert envs_jax.make(f"{tmp_path}/mine.py:Mine").version == 5


def test_register(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTRY", {})
    envs_jax.register("pond", lambda: envs_jax.FrozenLake("SG"))
    assert envs_jax.make("pond").rows == ("SG",)
    with pytest.raises(envs_jax.EnvError, match="already registered"):
        envs_jax.register("pond", envs_jax.FrozenLake)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("FrozenLake", {}, "Did you mean 'frozen-lake'"),
        ("frozen-lake", {"mapp": "8x8"}, "Did you mean 'map'"),
        ("frozen-lake", {"time_limit": "soon"}, "Bad time_limit"),
        ("frozen-lake", {"time_limit": 0}, "at least 1"),
        ("frozen-lake", {"map": "nowhere.txt"}, "not a readable UTF-8 file"),
        ("nowhere.py:Env", {}, "no file nowhere.py"),
        ("no.such.module:Env", {}, "Can't import"),
        ("envs_jax:Nothing", {}, "has no 'Nothing'"),
        ("argparse:Namespace", {}, "not an environment"),
        ("gymnasium:Env", {}, "not an envs_jax.Environment"),
        ("alfworld", {}, "missing a required argument: 'data'"),
        ("alfword", {}, "Did you mean 'alfworld'"),
        ("envs_jax:Environment", {}, "must define describe, start, transition"),
    ],
)
def test_invalid_input_raises_a_specific_error(name, options, message):
    with pytest.raises(envs_jax.EnvError, match=message):
        envs_jax.make(name, **options)


def test_describe_all_includes_host_environments():
    options = {entry["name"]: entry["options"] for entry in registry.describe_all()}
    assert list(options) == [*envs_jax.names(), "alfworld"]
    assert options["alfworld"] == ["data", "games", "answer", "time_limit"]


def test_host_modules_import_no_jax():
    modules = "envs_jax.common.files, envs_jax.host.remote, envs_jax.host.alfworld.environment"
    code = f"import sys, {modules}; print({{'jax', 'rpo', 'bilevel_jax'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
