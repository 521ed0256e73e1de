import gymnasium
import jax
import numpy as np
import pytest

import envs_jax
from envs_jax import EnvError, State


def to_rows(lakes, index):
    cells = np.where(lakes.holes[index], "H", "F")
    cells[lakes.goal[index]], cells[lakes.agent[index]] = "G", "S"
    return ["".join(row) for row in cells.reshape(4, 4)]


def test_steps_equal_those_of_gymnasium(make_level_env, list_worlds, play_episodes):
    env = make_level_env("frozen-lake-random")
    lakes = jax.tree.map(lambda leaf: leaf[:200], list_worlds(env))
    planned = np.random.default_rng(0).integers(4, size=(200, 10))
    actions, worlds, timesteps = play_episodes(env, lakes, planned)
    endings = set()
    for episode in range(200):
        options = {"desc": to_rows(lakes, episode), "is_slippery": False, "max_episode_steps": 10}
        (reference := gymnasium.make("FrozenLake-v1", **options)).reset()
        for step in range(10):
            cell, reward, terminated, truncated, _ = reference.step(int(actions[episode, step]))
            timestep = jax.tree.map(lambda leaf, index=(episode, step): leaf[index], timesteps)
            assert (worlds.agent[episode, step], timestep.reward) == (cell, reward)
            assert (timestep.terminated, timestep.done) == (terminated, terminated or truncated)
            if timestep.done:
                endings.add((reward, terminated))
                break
    assert endings == {(0, False), (0, True), (1, True)}


def test_the_expert_wins_and_random_actions_win_a_quarter(
    make_level_env, list_worlds, play_episodes
):
    env = make_level_env("frozen-lake-random")
    lakes = list_worlds(env)
    assert lakes.holes.mean() == pytest.approx(0.1 * 14 / 16, abs=0.005)

    def get_success_rate(actions):
        timesteps = play_episodes(env, lakes, actions)[2]
        return timesteps.success[np.arange(3000), timesteps.done.argmax(axis=1)].mean()

    assert get_success_rate(np.full((3000, 10), -1)) > 0.998  # A detour can exceed the limit.
    actions = np.random.default_rng(0).integers(4, size=(3000, 10))
    assert get_success_rate(actions) == pytest.approx(0.25, abs=0.03)


def test_on_slippery_ice_the_expert_takes_the_safe_action():
    env = envs_jax.make("frozen-lake-random", levels="GSF\nFHF\n", slippery=True)
    action = jax.jit(lambda key: env.expert_action(env.start(key)))(jax.random.key(0))
    assert env.actions[action] == "up"  # Left may slip down, into the hole.


@pytest.mark.parametrize("text", ["FSH\nGFF\n", "\ufeffMy lakes\r\n\r\nf;s;h\r\ng;f;f\r\n;;\r\n"])
def test_the_observation_of_a_file_by_hand(tmp_path, text):
    (file := tmp_path / "lakes.txt").write_bytes(text.encode())
    env = envs_jax.make("frozen-lake-random", levels=str(file))
    assert env.text(State(jax.jit(env.start)(jax.random.key(0)))) == (
        "The goal is 1 down and 1 left. Holes next to you: right. "
        "Map: snow you hole. goal snow snow."
    )


@pytest.mark.parametrize(
    ("level", "message"),
    [
        ("SFF\nFXG", "line 5: 'X' is not one of"),
        ("SFF\nFG", "line 5: The row has 2 cells"),
        ("SFF\nFFF", "line 4: A map needs exactly one G"),
        ("SHF\nHFG", "line 4: The map can't be solved"),
        ("SG\nFF", r"line 4: The map has the shape \(2, 2\)"),
    ],
)
def test_a_bad_level_is_named_by_its_line(level, message):
    with pytest.raises(EnvError, match=message):
        envs_jax.make("frozen-lake-random", levels=f"SFF\nFFG\n\n{level}")
