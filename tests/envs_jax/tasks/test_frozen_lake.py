import collections
import functools

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import envs_jax
from envs_jax import State

KEY = jax.random.key(0)


get_sources = functools.cache(lambda env: env.thought_sources())


def get_thought(env, cell, question, name="expert"):
    source = get_sources(env)[name]
    return envs_jax.join_phrases(source.phrases, source.think(KEY, cell, question, 0.0))


@pytest.mark.parametrize("name", ["4x4", "8x8"])
def test_equals_gymnasium_in_every_state_and_action(name):
    table = gymnasium.make("FrozenLake-v1", map_name=name, is_slippery=False).unwrapped.P
    step = jax.jit(envs_jax.make("frozen-lake", map=name).step)
    for cell, actions in table.items():
        for action, [(_, *expected)] in actions.items():
            state, timestep = jax.device_get(step(KEY, State(np.int32(cell)), action))
            assert [state.world, timestep.reward, timestep.terminated] == expected
            assert timestep.success == (timestep.reward == 1)


@pytest.mark.parametrize("name", ["4x4", "8x8"])
def test_slippery_ice_equals_gymnasium_in_every_state_and_action(name):
    table = gymnasium.make("FrozenLake-v1", map_name=name, is_slippery=True).unwrapped.P
    env, keys = envs_jax.make("frozen-lake-slippery", map=name), jax.random.split(KEY, 6000)
    step = jax.jit(jax.vmap(env.transition, in_axes=(0, None, None)))
    for cell, actions in table.items():
        for action, outcomes in actions.items():
            expected = collections.Counter()
            for probability, *outcome in outcomes:
                expected[tuple(outcome)] += probability * len(keys)
            fields = (field.tolist() for field in step(keys, cell, action)[:3])
            assert collections.Counter(zip(*fields, strict=True)) == pytest.approx(
                expected, abs=150
            )


def test_the_slippery_expert_is_nearly_optimal():
    env = envs_jax.make("frozen-lake-slippery")
    table = gymnasium.make("FrozenLake-v1", is_slippery=True).unwrapped.P
    actions = jax.vmap(env.expert_action)(jnp.arange(16)).tolist()

    def get_q_value(values, cell, action):
        return sum(
            probability * (reward + values[next_cell])
            for probability, next_cell, reward, _ in table[cell][action]
        )

    expert = best = [0] * 16
    for _ in range(env.time_limit):
        expert = [get_q_value(expert, cell, actions[cell]) for cell in table]
        best = [max(get_q_value(best, cell, action) for action in range(4)) for cell in table]
    assert expert[0] == pytest.approx(0.74, abs=0.005) and best[0] - expert[0] < 0.005


def test_a_random_map_is_solvable_and_determined_by_its_name():
    lakes = [envs_jax.make("frozen-lake", map=f"random-6-{seed % 20}") for seed in range(40)]
    assert len({lake.rows for lake in lakes}) == 20
    assert np.mean(["".join(lake.rows).count("H") / 34 for lake in lakes]) > 0.1
    assert envs_jax.make("frozen-lake", map="Random-64").time_limit > 2 * 126


def test_text_gives_the_position():
    env = envs_jax.make("frozen-lake")
    state, _ = env.reset(KEY)
    assert env.text(state) == "You are at row 0, column 0."
    assert env.text(env.step(KEY, state, 1)[0]) == "You are at row 1, column 0."


@pytest.mark.parametrize(("action", "expected"), [(0, (False, True)), (2, (True, False))])
def test_the_time_limit_truncates_unless_the_rules_end_the_episode(action, expected):
    env = envs_jax.make("frozen-lake", map="SG", time_limit=2)
    state, timestep = env.step(KEY, env.reset(KEY)[0], 0)
    assert not timestep.done
    _, timestep = env.step(KEY, state, action)
    assert (timestep.terminated, timestep.truncated) == expected


def test_steps_under_jit_and_vmap_with_one_trace():
    env = envs_jax.make("frozen-lake")
    keys = jax.random.split(KEY, 4)
    step = jax.jit(jax.vmap(chex.assert_max_traces(env.step, n=1)))
    state, _ = jax.vmap(env.reset)(keys)
    for _ in range(2):
        state, _ = step(keys, state, jnp.arange(4))
    np.testing.assert_array_equal(state.world, [0, 8, 2, 0])


@pytest.mark.parametrize("name", ["frozen-lake", "frozen-lake-8x8"])
def test_expert_thoughts_lead_from_every_cell_to_the_goal_in_the_stated_steps(name):
    env = envs_jax.make(name)
    step = jax.jit(env.step)
    advice = [get_thought(env, cell, 2) for cell in range(len("".join(env.rows)))]
    for cell, letter in enumerate("".join(env.rows)):
        if letter in "SF":
            state = State(jnp.int32(cell), jnp.int32(0))
            for _ in range(int(get_thought(env, cell, 3).split()[2])):
                action = env.expert_action(state.world)
                assert advice[state.world] == f"You should go {env.actions[action]}."
                state, timestep = step(KEY, state, action)
            assert timestep.success


def test_thoughts_are_true():
    env = envs_jax.make("frozen-lake")
    assert [get_thought(env, 0, question) for question in range(4)] == [
        "It is at row 3, column 3.",
        "No hole is near.",
        "You should go down.",
        "It is 6 steps away.",
    ]
    assert get_thought(env, 1, 1) == "A hole is near."
    assert get_thought(env, 6, 1, "guide") == "The ice is broken left and right."
    assert get_thought(env, 6, 2, "guide") == "The safe ice is down and up."
    assert get_thought(envs_jax.make("frozen-lake", map="GSHF"), 3, 2) == "The goal is cut off."


def test_a_map_ignores_case_whitespace_and_a_bom(tmp_path):
    file = tmp_path / "lake.txt"
    file.write_bytes(b"\xef\xbb\xbf\r\nsff  \r\n\r\nF H G\r\n\r\n")
    for source in (str(file), "SFF/FHG", "sff,fhg", ["SFF", "FHG"]):
        assert envs_jax.make("frozen-lake", map=source).rows == ("SFF", "FHG")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SFF\nFG", "Row 2 of the map has 2 cells, not 3"),
        ("SXG", "Row 1 of the map has 'X'"),
        ("SHG", "can't be solved"),
        ("FFG", "exactly one S"),
        ("", "exactly one S"),
        ("S" + "F" * 70 + "G", "at most 64"),
    ],
)
def test_an_invalid_map_raises_a_specific_error(tmp_path, text, message):
    (tmp_path / "lake.txt").write_text(text)
    with pytest.raises(envs_jax.EnvError, match=message):
        envs_jax.make("frozen-lake", map=str(tmp_path / "lake.txt"))
