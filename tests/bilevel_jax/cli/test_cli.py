import dataclasses
import json

import PIL.Image
import pytest

import bilevel_jax
import envs_jax
from bilevel_jax.cli.main import COMMANDS, main
from envs_jax import registry
from envs_jax.common.terminal import print_message

ENV_SOURCE = """
import envs_jax

class Braces(envs_jax.FrozenLake):
    action_request = "Pick from {left, right}."

class BadIndex(envs_jax.FrozenLake):
    def describe(self, world):
        return super().describe(world) + 1

def build_lake(seed: int = 0, host: bool = False, prompt: str = "", count: int = 0):
    return envs_jax.FrozenLake()
"""


class CallCaptured(Exception):
    pass


@pytest.fixture
def capture_call(monkeypatch, tmp_path):
    """Returns the arguments with which a command calls its function."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lake.py").write_text(ENV_SOURCE)

    def raise_arguments(*arguments, **options):
        raise CallCaptured(arguments, options)

    def capture_call(command):
        with pytest.raises(CallCaptured) as call:
            main(command.split())
        return call.value.args

    for name in ("train", "sweep", "evaluate", "play", "write_questions", "write_thoughts"):
        monkeypatch.setitem(vars(bilevel_jax), name, raise_arguments)
    return capture_call


@pytest.fixture
def capture_error(capsys):
    def capture_error(command):
        with pytest.raises(SystemExit) as exit_info:
            main(command.split())
        assert exit_info.value.code == 1
        (message,) = [line for line in capsys.readouterr().err.splitlines() if "Error" in line]
        return message

    return capture_error


def test_flags_override_a_config_file_as_editors_save_it(tmp_path, capture_call):
    text = """
        Seed = 3
        num-envs = 4
        minibatch_size = 12  # It divides the rollout only with the flags.
        out = "there"

        [prompt]
        learning_rate = 0.5
        clip = 0.3
        estimator = "GAE"

        [env_options]
        map = "8x8"
        time_limit = 9
        reward = "Dense"
    """
    (tmp_path / "run.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags = "--seed 0 --rollout-steps 3 --prompt.clip 0.1 --time-limit=7 --slippery"
    expected = bilevel_jax.Config(
        num_envs=4,
        rollout_steps=3,
        minibatch_size=12,
        prompt=bilevel_jax.PromptConfig(learning_rate=0.5, clip=0.1, estimator="gae"),
        env_options={"map": "8x8", "time_limit": "7", "reward": "Dense", "slippery": "true"},
    )
    assert capture_call(f"train frozen-lake --config run.toml {flags}")[0] == (expected, "there")


@pytest.mark.parametrize(
    "arguments",
    ["--map SG", "--map SG frozen-lake", "frozen-lake --map=SG", "--seed 0 --map SG --epochs 4"],
)
def test_the_environment_is_optional_and_may_be_at_any_position(capture_call, arguments):
    (config, _), _ = capture_call(f"train {arguments}")
    assert config == bilevel_jax.Config(env_options={"map": "SG"})


@pytest.mark.parametrize("separator", ["", "--grid"])
def test_sweep_takes_seeds_and_a_grid(capture_call, capture_error, separator):
    grid = f"--grid action.learning-rate=1,2 {separator} env.map=4x4,8x8"
    (config, out), options = capture_call(f"sweep hanoi --seeds 0 1 {grid} --out here")
    expected = {"action.learning_rate": ["1", "2"], "env_options.map": ["4x4", "8x8"]}
    assert (config.env, out, options) == ("hanoi", "here", {"seeds": (0, 1), "grid": expected})
    for entries in ("epochs", f"epochs=1 {separator} epochs=2"):
        assert "NAME=A,B once for each name" in capture_error(f"sweep --grid {entries}")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("train lake.py:build_lake --seed 3", "seed"),
        ("train --seed=3 lake.py:build_lake", "seed"),
        ("train lake.py:build_lake --no-host", "host"),
        ("train lake.py:build_lake --prompt=Hello", "prompt"),
        ("sweep lake.py:build_lake --seed 3", "seed"),
        ("eval run --env lake.py:build_lake --seed 3", "seed"),
        ("thoughts lake.py:build_lake --model m --seed 3", "seed"),
        ("questions lake.py:build_lake --model m --count 3", "count"),
    ],
)
def test_an_ambiguous_flag_is_refused(capture_call, capture_error, command, name):
    assert f"Write --env.{name} for the environment, or --run.{name}" in capture_error(command)


def test_prefixes_resolve_an_ambiguous_flag(capture_call):
    flags = "lake.py:build_lake --env.seed 3 --run.seed=4 --env.host"
    expected = {"seed": "3", "host": "true"}
    (config, _), _ = capture_call(f"train {flags}")
    assert (config.env_options, config.seed, config.host) == (expected, 4, False)
    for command in ("thoughts --model m", "eval run --env", "play run --env"):
        _, options = capture_call(f"{command} {flags}")
        assert (options["env_options"], options["seed"]) == (expected, 4)


@pytest.mark.parametrize("command", ["eval", "play"])
def test_a_stored_environment_is_inspected_only_with_consent(
    capture_call, capture_error, tmp_path, command
):
    (tmp_path / "run").mkdir()
    values = {"format_version": 1, "env_version": 1, "own_parts": [], "env": "lake.py:build_lake"}
    (tmp_path / "run" / "config.json").write_text(json.dumps(values))
    assert "would run the code" in capture_error(f"{command} run --seed 3")
    assert "Write --env.seed" in capture_error(f"{command} run --seed 3 --trust-code")


def test_no_built_in_option_has_the_name_of_a_flag():
    types = [t for c in COMMANDS.values() for t in (c, *getattr(c, "FLATTENED", ()))]
    flags = {field.name for each in types for field in dataclasses.fields(each)}
    flags.remove("levels")  # The flag sets the option of that name.
    for name in (*registry.BUILT_IN, *registry.HOST_ENVS):
        assert flags.isdisjoint(registry.list_options(registry.find_factory(name))), name


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("frozen-lak", "Did you mean 'frozen-lake'?"),
        ("frozen-lake --num-envs 0", "Bad num_envs in the options: 0"),
        ("frozen-lake --action.learning-rate nan", "Bad action.learning_rate"),
        ("frozen-lake --stop-at-success 95", "less than or equal to 1"),
        ("frozen-lake --minibatch-size 5", "must divide"),
        ("frozen-lake --iteratons 5", "Did you mean --iterations?"),
        ("frozen-lake --lora.targets query", "no matrix 'query'"),
        ("frozen-lake --thoughts oracle", "Choose from: expert, guide, none"),
        ("frozen-lake --history 100", "over the limit of 512"),
        ("frozen-lake --model ./nowhere", "no such directory"),
        ("frozen-lake --init-from nowhere", "is not a run"),
        ("frozen-lake --config broken.toml", "line 1"),
        ("frozen-lake --config typo.toml", "Did you mean action.clip?"),
        ("frozen-lake --config nowhere.toml", "Can't read nowhere.toml"),
        ("frozen-lake --out file://here", "must be local or begin with gs://"),
        ("frozen-lake --config nested.toml", "nested more than 100 levels"),
        ("frozen-lake --config dotted.toml", "nested more than 100 levels"),
        ("frozen-lake --run.map=8x8", "Unexpected argument '--map=8x8'"),
        ("frozen-lake --method gflan --history 2", "would have no effect"),
        ("frozen-lake extra", "Unexpected argument 'extra'"),
        ("lake.py:Braces", "can't represent '{'"),
        ("lake.py:BadIndex", "`describe` gave the index 4"),
        ("lake.py:BadIndex --host", "`describe` gave the index 4"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(
    tiny_model_directory, tmp_path, monkeypatch, capture_error, command, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.toml").write_text("seed = = 1")
    (tmp_path / "typo.toml").write_text("[action]\nclipp = 1")
    (tmp_path / "lake.py").write_text(ENV_SOURCE)
    (tmp_path / "nested.toml").write_text(f"seed = {'[' * 5000}{']' * 5000}")
    (tmp_path / "dotted.toml").write_text(f"env_options{'.a' * 500} = 1")
    assert cause in capture_error(f"train --model {tiny_model_directory} {command}")
    assert not (tmp_path / "runs").exists()


def test_eval_and_play_take_another_map(finished_run, capsys, tmp_path):
    main(["eval", str(finished_run), "--map", "SG", "--episodes", "10", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert (result["episodes"], result["env_options"]["map"]) == (10, "SG")
    main(
        [
            "play",
            str(finished_run),
            "--map",
            "GS",
            "--greedy",
            "--gif",
            str(tmp_path / "play.gif"),
        ]
    )
    output = capsys.readouterr().out
    assert output.startswith("Step 1       You are at row 0, column 1.\nAction") and "G @" in output
    with PIL.Image.open(tmp_path / "play.gif") as gif:
        assert gif.n_frames == output.count("Step ") + 1


def test_envs_lists_each_name_with_its_options(capsys):
    main(["envs"])
    output = capsys.readouterr().out
    assert [line.split()[0] for line in output.splitlines()[::3]] == [*envs_jax.names(), "alfworld"]
    assert "--disks --random-start --time-limit" in output and "--data --games --answer" in output


def test_help_shows_the_defaults_without_importing_jax(start_python):
    code = """
import contextlib, sys
from bilevel_jax.cli.main import COMMANDS, main
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
print({"jax", "numpy", "openai"} & sys.modules.keys())
"""
    output = " ".join(start_python("-c", code).communicate()[0].replace("│", "").split())
    assert output.endswith("set()")
    assert output.count("usage: bilevel") == len(COMMANDS)
    assert "Adam's step size. (default: 0.001)" in output
    assert "model's prior. (default: False)" in output


def test_text_stays_text_in_the_terminal(capsys):
    print_message("[red]ice[/red] \x1b[2J :smile:")
    assert capsys.readouterr().out == "[red]ice[/red] \\x1b[2J :smile:\n"


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("bilevel_jax.runs.training", ["torch", "transformers"]),
        ("envs_jax", ["bilevel_jax", "tokenizers", "flax"]),
    ],
)
def test_a_module_imports_no_more_than_it_needs(start_python, module, absent):
    code = f"import sys, {module}; print([name for name in {absent} if name in sys.modules])"
    assert start_python("-c", code).communicate()[0].strip() == "[]"
