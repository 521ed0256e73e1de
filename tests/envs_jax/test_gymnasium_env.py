import inspect
import json

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import envs_jax
from envs_jax.gymnasium_env import GymnasiumEnv


@pytest.mark.filterwarnings("ignore:.*WARN")  # It warns about any space that is not numeric.
@pytest.mark.parametrize(("symbolic", "mode"), [(False, "ansi"), (True, "rgb_array")])
@pytest.mark.parametrize("name", ["frozen-lake-slippery", "four-room", "overcooked-tomato"])
def test_passes_gymnasiums_checker(name, symbolic, mode):
    check_env(GymnasiumEnv(envs_jax.make(name), symbolic, mode))


def test_observations_and_actions_are_strings():
    env = GymnasiumEnv(envs_jax.make("frozen-lake", map="SG"), render_mode="ansi")
    assert env.state is None
    observation, info = env.reset(seed=0)
    assert (observation, env.render()) == ("You are at row 0, column 0.", "@ G")
    assert info["valid_actions"] == ("left", "down", "right", "up") and not info["success"]
    with pytest.raises(envs_jax.EnvError, match="Unknown action 'east'"):
        env.step("east")
    *result, info = env.step("right")
    assert result == ["You are at row 0, column 1.", 1.0, True, False] and info["success"]
    assert (env.state.world, env.state.steps) == (1, 1)


def test_symbolic_mode_uses_indices_and_vectors():
    hanoi = envs_jax.make("hanoi", disks=2)
    env = GymnasiumEnv(envs_jax.mask_actions(hanoi, hanoi.legal_moves), symbolic=True)
    assert env.reset(seed=0)[0].tolist() == [1, 0, 0, 1, 0, 0]
    observation, *_, info = env.step(1)
    assert observation.tolist() == [0, 0, 1, 1, 0, 0] and info["valid_actions"] == (0, 4, 5)
    assert env.action_space.sample(info["action_mask"]) in (0, 4, 5)


def test_every_member_that_needs_no_world_is_forwarded():
    lake = envs_jax.make("frozen-lake")
    lake.compatible_versions = (0,)
    env = GymnasiumEnv(lake)
    names = set(inspect.get_annotations(envs_jax.Environment))
    for name, method in inspect.getmembers(envs_jax.Environment, inspect.isfunction):
        parameters = set(inspect.signature(method).parameters)
        if not (name.startswith("_") or parameters & {"key", "world", "state"}):
            names.add(name)
    assert {"variation", "pinned_options", "compatible_versions"} < names
    for name in names - {"expert_action", "thought_sources", "with_levels", "with_split"}:
        assert getattr(env, name) == getattr(lake, name)
    env.reset(seed=0)
    assert env.expert_action() == "down"
    assert env.thought_sources()["expert"]("Which way is best?") == "You should go down."


@pytest.mark.parametrize("number_type", [np.int64, np.uint8, np.float32])
def test_numpy_numbers_are_accepted(number_type):
    lake = envs_jax.FrozenLake("SG", time_limit=number_type(3))
    env = GymnasiumEnv(lake, symbolic=True)
    env.reset(seed=number_type(0))
    assert lake.step(None, env.state, number_type(2))[1].success
    assert env.step(number_type(2))[1] == 1 and json.dumps(env.time_limit) == "3"
