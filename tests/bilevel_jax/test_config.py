import copy
import dataclasses
import pickle

import numpy as np
import pytest

import bilevel_jax
import envs_jax
from bilevel_jax import BilevelError, Config, LoraConfig, PolicyConfig, PromptConfig
from bilevel_jax.cli import display
from bilevel_jax.cli.main import main
from bilevel_jax.config import parse_config, resolve_length, update_config
from bilevel_jax.defaults import Default, get_values
from bilevel_jax.presets import METHODS

PAPER = Config(method="bilevel-paper")


@pytest.fixture
def parse_flags(monkeypatch, tmp_path):
    """Returns the config that `bilevel train` builds from flags and the text of a config file."""
    configs = []
    monkeypatch.setitem(vars(bilevel_jax), "train", lambda config, out: configs.append(config))
    monkeypatch.setattr(display, "show_summary", lambda summary: None)

    def parse_flags(flags, text=""):
        (tmp_path / "config.toml").write_text(text)
        main(["train", "--config", str(tmp_path / "config.toml"), *flags.split()])
        return configs.pop()

    return parse_flags


@pytest.mark.parametrize("name", METHODS)
def test_a_method_has_the_same_defaults_by_every_route(name, parse_flags):
    expected = Config(method=name)
    assert get_values(expected.action) == get_values(PolicyConfig()) | METHODS[name].action
    assert get_values(expected.prompt) == get_values(PromptConfig()) | METHODS[name].prompt
    assert parse_config({"method": name}) == parse_config(get_values(expected)) == expected
    assert parse_config(dataclasses.asdict(expected)) == expected
    assert dataclasses.replace(PAPER, method=name) == update_config(PAPER, method=name) == expected
    assert parse_flags(f"--method {name}", 'method = "ucb"') == expected
    assert parse_flags("", f'method = "{name.upper()}"') == expected


def test_one_explicit_field_resets_no_other(parse_flags):
    expected = get_values(PAPER.action) | {"learning_rate": 0.5}
    for config in (
        Config(method="bilevel-paper", action=PolicyConfig(learning_rate=0.5)),
        dataclasses.replace(PAPER, action=dataclasses.replace(PAPER.action, learning_rate=0.5)),
        update_config(PAPER, **{"action.learning_rate": 0.5}),
        parse_flags("--method bilevel-paper", "action.learning_rate = 0.5"),
        parse_flags("--action.learning-rate 0.5", 'method = "bilevel-paper"'),
    ):
        assert get_values(config.action) == expected
        changed = dataclasses.replace(config, method="bilevel")
        assert changed.action == PolicyConfig(learning_rate=0.5)


def test_a_field_that_is_set_to_the_class_default_stays(parse_flags):
    values = {"value_weight": 0.01, "value_trains_adapter": False}
    inherited = {name: getattr(Config().action, name) for name in values}
    assert inherited == values
    flags = "--action.value-weight 0.01 --action.no-value-trains-adapter"
    for config in (
        *(Config(action=PolicyConfig(**fields)) for fields in (values, inherited)),
        *(Config(action=dataclasses.replace(PAPER.action, **f)) for f in (values, inherited)),
        parse_config({"action": values}),
        parse_flags(flags),
        parse_flags("", "[action]\nvalue_weight = 0.01\nvalue_trains_adapter = false"),
    ):
        action = dataclasses.replace(config, method="bilevel-paper").action
        assert get_values(action) == get_values(PAPER.action) | values


def test_a_value_that_is_read_from_another_field_is_explicit():
    action = dataclasses.replace(PAPER.action, entropy_bonus=PAPER.action.learning_rate)
    assert Config(action=action) == Config(action=PolicyConfig(entropy_bonus=3e-4))


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda config: pickle.loads(pickle.dumps(config))]
)
def test_a_copy_knows_which_fields_are_explicit(duplicate):
    config = duplicate(Config(method="bilevel-paper", action=PolicyConfig(value_gain=1.0)))
    assert config == PAPER
    action = dataclasses.replace(config.action, clip=0.3)
    changed = dataclasses.replace(config, method="bilevel", action=action)
    assert changed == Config(action=PolicyConfig(value_gain=1.0, clip=0.3))


def test_num_envs_follows_the_device_unless_it_is_set(parse_flags):
    for config in (Config(), parse_flags(""), update_config(Config(), seed=1)):
        assert isinstance(config.num_envs, Default)
    for config in (parse_flags("--num-envs 8"), parse_flags("", "num_envs = 8")):
        assert not isinstance(update_config(config, seed=1).num_envs, Default)


def test_no_environment_has_defaults_of_its_own():
    assert all(Config(env=name).action == Config().action for name in envs_jax.names())


def test_numpy_numbers_become_plain_values():
    config = Config(
        seed=np.int64(3),
        num_envs=np.int32(4),
        iterations=np.uint8(5),
        host=np.True_,
        lora=LoraConfig(rank=np.int64(2)),
        action=PolicyConfig(clip=np.float32(0.25)),
    )
    config = update_config(config)
    values = [config.seed, config.num_envs, config.iterations, config.host, config.lora.rank]
    assert repr([*values, config.action.clip]) == "[3, 4, 5, True, 2, 0.25]"


def test_the_default_length_depends_on_the_run():
    configs = Config(), Config(stop_at_success=0.9), Config(wean=30), Config(iterations=0)
    configs = map(resolve_length, [*configs, Config(method="gflan")])
    lengths = [(config.iterations, config.stop_at_success) for config in configs]
    assert lengths == [(200, 0.95), (1000, 0.9), (60, None), (0, None), (100, None)]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"algorithm": "grpo", "num_envs": 12}, r"group_size \(8\) must divide num_envs"),
        ({"algorithm": "rloo", "group_size": 1}, "Bad group_size"),
        ({"keep_thoughts": True, "wean": 3}, "contradict"),
        ({"action": {"schedule": "step"}}, "Bad action.schedule"),
    ],
)
def test_contradictory_options_are_refused(values, message):
    with pytest.raises(BilevelError, match=message):
        parse_config(values)


def test_a_reward_that_the_estimator_would_ignore_is_refused():
    with pytest.raises(BilevelError, match="must be gae"):
        parse_config({"prompt": {"reward": "environment"}})
