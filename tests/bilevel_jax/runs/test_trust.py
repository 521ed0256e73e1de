"""A stored run may name code or a paid service only with the user's consent."""

import dataclasses
import shutil

import pytest

import bilevel_jax
import rpo
from bilevel_jax import BilevelError
from bilevel_jax.cli.main import main

FUNCTIONS = {
    "eval": bilevel_jax.evaluate,
    "play": bilevel_jax.play,
    "resume": bilevel_jax.resume,
    "export": lambda run, **options: bilevel_jax.export(run, "out", **options),
    "refine": lambda run, **options: bilevel_jax.refine(run, rpo.LLM("m"), **options),
}
LAKE = """
import pathlib, envs_jax
pathlib.Path("marker").touch()

class Lake(envs_jax.FrozenLake): ...
"""


class Accepted(Exception):
    pass


@pytest.fixture(autouse=True)
def server(serve, tmp_path, monkeypatch):
    """The only LLM server that a test can reach. It must get no request."""
    server = serve(lambda request: "Go right.")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lake.py").write_text(LAKE)
    yield server
    assert not server.requests


@pytest.fixture
def stop_at_loading(monkeypatch):
    """Raises `Accepted` once the environment is built, and so before anything compiles."""

    def load_model(*arguments):
        raise Accepted

    monkeypatch.setattr("bilevel_jax.builder.load_model", load_model)
    monkeypatch.setattr("envs_jax.check_env", lambda env: None)


def run_command(command, run, *flags):
    arguments = {"export": ["out"], "refine": ["--model", "m"]}.get(command, [])
    main([command, str(run), *arguments, *flags])


@pytest.mark.parametrize("command", FUNCTIONS)
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"env": "os:system", "env_options": {"command": "touch marker"}}, "touch marker"),
        ({"env": "lake.py:Lake"}, "run the code 'lake.py:Lake'"),
        ({"thoughts": "llm:costly", "keep_thoughts": True}, "call 'llm:costly'"),
    ],
    ids=["module", "file", "llm"],
)
def test_an_edited_run_is_refused_before_anything_runs(
    command, changes, expected, run_copy, edit_config, read_files, tmp_path, capsys
):
    edit_config(run_copy, **changes)
    before = read_files(tmp_path)
    with pytest.raises(BilevelError, match=f"{expected}.* --trust-code"):
        FUNCTIONS[command](run_copy)
    with pytest.raises(SystemExit):
        run_command(command, run_copy, *["--seed", "1"] * (command in ("eval", "play")))
    assert expected in capsys.readouterr().err
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("command", FUNCTIONS)
def test_the_flag_is_consent(command, run_copy, edit_config, stop_at_loading, tmp_path):
    edit_config(run_copy, env="lake.py:Lake", thoughts="llm:costly")
    with pytest.raises(Accepted):
        FUNCTIONS[command](run_copy, trust_code=True)
    with pytest.raises(Accepted):
        run_command(command, run_copy, "--trust-code")
    assert (tmp_path / "marker").exists()
    with pytest.raises(BilevelError, match="--trust-code"):  # Consent is not stored.
        FUNCTIONS[command](run_copy)


def test_a_run_that_acts_alone_needs_no_consent_to_its_llm(run_copy, edit_config):
    edit_config(run_copy, thoughts="llm:costly")
    assert bilevel_jax.load_agent(run_copy).act("You are at row 0, column 0.")


def test_a_trusted_target_must_still_be_an_environment(run_copy, edit_config, tmp_path):
    edit_config(run_copy, env="os:system", env_options={"command": "touch marker"})
    with pytest.raises(BilevelError, match="is not an environment"):
        bilevel_jax.evaluate(run_copy, trust_code=True)
    assert not (tmp_path / "marker").exists()


def test_an_argument_is_consent_to_its_own_value(run_copy, edit_config, stop_at_loading, tmp_path):
    edit_config(run_copy, env="lake.py:Lake", thoughts="llm:costly", keep_thoughts=True)
    with pytest.raises(BilevelError, match="would run the code"):
        bilevel_jax.evaluate(run_copy, thoughts="llm:costly", env_options={"time_limit": 3})
    with pytest.raises(BilevelError, match="would call 'llm:costly'"):
        bilevel_jax.evaluate(run_copy, env="lake.py:Lake")
    assert not (tmp_path / "marker").exists()
    with pytest.raises(Accepted):
        bilevel_jax.evaluate(run_copy, env="lake.py:Lake", thoughts="llm:costly")


def test_own_values_need_no_flag_until_they_are_edited(
    tiny_config, edit_config, tmp_path, monkeypatch, request
):
    def stop_training(*arguments):
        raise Accepted

    monkeypatch.setattr("bilevel_jax.runs.loop.TrainingLoop.run", stop_training)
    config = dataclasses.replace(
        tiny_config, env="lake.py:Lake", thoughts="llm:mine", keep_thoughts=True
    )
    with pytest.raises(Accepted):
        bilevel_jax.train(config, "run")
    request.getfixturevalue("stop_at_loading")
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    for function in FUNCTIONS.values():
        with pytest.raises(Accepted):
            function(copy)

    edit_config(copy, env_options={"map": "SG"})
    with pytest.raises(BilevelError, match=r'options \{"map": "SG"\}\. You did not'):
        bilevel_jax.evaluate(copy)
    edit_config(copy, env_options=config.env_options, thoughts="llm:costly")
    with pytest.raises(BilevelError, match="would call 'llm:costly'"):
        bilevel_jax.evaluate(copy)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another-user"))
    with pytest.raises(BilevelError, match=r"run the code .* and call 'llm:mine'"):
        bilevel_jax.evaluate("run")
