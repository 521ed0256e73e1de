import collections
import sys
import types

import jax
import numpy as np
import pytest

import envs_jax
from envs_jax import EnvError, State

KEY = jax.random.key(0)
# Of 1,000 levels by RAGEN's generator: the counts of shortest solutions of 1 to 9 steps, and more.
REFERENCE_COUNTS = np.array([82, 256, 123, 147, 160, 111, 49, 43, 19, 10])
TWO_BOXES = "#####\n#@* #\n# $.#\n#   #\n#####"
SMALL = "#####\n#@$.#\n#####"
LARGE = "  ####\n###  #\n#+$* #\n#    #\n######"


@pytest.fixture
def reference_class(monkeypatch):
    """gym-sokoban imports pkg_resources, which setuptools no longer has, only to find its files."""
    stub = types.SimpleNamespace(
        resource_filename=lambda name, path: f"{sys.modules[name].__path__[0]}/{path}"
    )
    monkeypatch.setitem(sys.modules, "pkg_resources", stub)
    from gym_sokoban.envs.sokoban_env import SokobanEnv

    return SokobanEnv


def encode_room(room, size):
    """Returns gym-sokoban's `room_fixed` and `room_state`."""
    fixed = np.where(room.walls, 0, 1)
    fixed[room.targets] = 2
    state = fixed.copy()
    state[room.boxes], state[room.player] = 4, 5
    return fixed.reshape(size, size), state.reshape(size, size)


def select(tree, *index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def count_steps(env, room):
    """A plain breadth-first search, as the reference for the solver."""
    width, start = env._width, (int(room.player), frozenset(room.boxes.tolist()))
    queue, distances = collections.deque([start]), {start: 0}
    while queue:
        player, boxes = state = queue.popleft()
        if boxes == set(room.targets.tolist()):
            return distances[state]
        for offset in (-width, width, -1, 1):
            cell, behind = player + offset, player + 2 * offset
            if room.walls[cell] or (cell in boxes and (room.walls[behind] or behind in boxes)):
                continue
            successor = cell, (boxes - {cell} | {behind} if cell in boxes else boxes)
            if successor not in distances:
                distances[successor] = distances[state] + 1
                queue.append(successor)
    return -1


@pytest.mark.parametrize(
    ("size", "boxes", "levels"), [(6, 1, None), (5, 2, TWO_BOXES)], ids=["one", "two"]
)
def test_steps_equal_those_of_gym_sokoban(
    reference_class, make_level_env, list_worlds, play_episodes, size, boxes, levels
):
    env = make_level_env("sokoban", levels=levels, time_limit=25)
    rooms, generator = (
        select(list_worlds(env), np.arange(60) * (levels is None)),
        np.random.default_rng(0),
    )
    planned = np.where(generator.random((60, 25)) < 0.5, -1, generator.integers(4, size=(60, 25)))
    actions, worlds, timesteps = play_episodes(env, rooms, planned)
    rewards = set()
    for episode in range(60):
        reference = reference_class((size, size), 25, boxes, reset=False)
        reference.room_fixed, reference.room_state = encode_room(select(rooms, episode), size)
        reference.player_position = np.argwhere(reference.room_state == 5)[0]
        reference.num_env_steps, reference.boxes_on_target = 0, str(levels).count("*")
        for step in range(25):
            _, reward, done, info = reference.step(actions[episode, step] + 1, "tiny_rgb_array")
            expected = np.where(reference.room_state == 3, 4, reference.room_state)
            state = encode_room(select(worlds, episode, step), size)[1]
            np.testing.assert_array_equal(state, expected)
            timestep = select(timesteps, episode, step)
            assert (timestep.reward, timestep.done) == (pytest.approx(reward), done)
            assert timestep.success == info.get("all_boxes_on_target", False)
            rewards.add(round(reward, 1))
            if done:
                break
    assert rewards == ({-0.1, 10.9} if boxes == 1 else {-1.1, -0.1, 0.9, 10.9})


@pytest.mark.parametrize("options", [{}, {"size": 5, "boxes": 2, "time_limit": 25}])
def test_the_solver_finds_shortest_solutions_and_deadlocks(
    make_level_env, list_worlds, play_episodes, options
):
    env = make_level_env("sokoban", level_count=40, **options)
    rooms = select(list_worlds(env), slice(40))
    actions = np.random.default_rng(0).integers(4, size=(40, 12))
    moved = select(play_episodes(env, rooms, actions)[1], slice(None), -1)
    for batch, has_deadlocks in ((rooms, False), (moved, True)):
        expected = [count_steps(env, select(batch, index)) for index in range(40)]
        assert jax.jit(jax.vmap(env._solve))(batch).distance.tolist() == expected
        assert (-1 in expected) == has_deadlocks
    successes = play_episodes(env, rooms, np.full((40, 25), -1))[2].success
    expected = [count_steps(env, select(rooms, index)) for index in range(40)]
    assert (successes.argmax(axis=1) + 1).tolist() == expected


def test_solution_lengths_are_distributed_as_the_references(make_level_env, list_worlds):
    env = make_level_env("sokoban")
    rooms = list_worlds(env)
    lengths = np.asarray(jax.jit(jax.vmap(env._solve))(rooms).distance)
    assert lengths.min() == 1
    shares = np.cumsum(np.bincount(lengths.clip(max=10))[1:]) / len(lengths)
    # Kolmogorov-Smirnov at the 5% level. A shallower backward search fails it.
    limit = 1.36 * np.sqrt(1 / 1000 + 1 / len(lengths))
    assert np.abs(shares - np.cumsum(REFERENCE_COUNTS) / 1000).max() < limit
    assert lengths.mean() == pytest.approx(4.0, abs=0.2)
    assert rooms.walls.sum(axis=1).mean() - 20 == pytest.approx(5.5, abs=0.3)


def test_both_observations_by_hand():
    level = "######\n#  #.#\n#@$  #\n######\n"
    grid = "floor floor wall target. you box floor floor."
    summary = (
        "The box is 1 right. From it, the target is 1 up and 2 right. Walls next to it: down. "
        "Walls next to you: down left. Map: "
    )
    for observation, expected in (("grid", grid), ("relative", summary + grid)):
        env = envs_jax.make("sokoban", levels=level, observation=observation)
        assert env.text(State(jax.jit(env.start)(KEY))) == expected


@pytest.mark.parametrize(
    "convert",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(" ", "-").replace("@", "p").replace("$", "b"),
        lambda text: "My levels\n\n\n" + text.replace("\n\n", "\nTitle: A #1\nAuthor: B\n"),
        lambda text: "# A comment\n" + text.replace("\n\n", "\n; 2\n") + "\n'The end'\n\n",
        lambda text: "".join(f"  {line} \t\n" for line in text.splitlines()),
    ],
)
def test_xsb_files_as_people_save_them(tmp_path, list_worlds, convert):
    (file := tmp_path / "levels.xsb").write_bytes(convert(f"{SMALL}\n\n{LARGE}").encode())
    env = envs_jax.make("sokoban", levels=str(file))
    rooms = list_worlds(env)
    drawings = {
        "\n".join("".join(t.text for t in row) for row in env.draw(select(rooms, index)))
        for index in range(2)
    }
    assert drawings == {
        "######\n#@$.##\n######\n######\n######",
        "######\n###  #\n#+$* #\n#    #\n######",
    }
    assert env.expert_action is None and list(env.thought_sources()) == ["guide"]


def test_a_padded_level_is_solved_by_its_own_boxes(list_worlds):
    env = envs_jax.make("sokoban", levels=f"{SMALL}\n\n{LARGE}")
    rooms = list_worlds(env)
    state = State(select(rooms, int(rooms.player.argmin())))
    assert env.text(state).count("The box") == 1
    timestep = jax.jit(env.step)(KEY, state, env.actions.index("right"))[1]
    assert timestep.success and timestep.reward == pytest.approx(10.9)


@pytest.mark.parametrize(
    ("level", "message"),
    [
        ("#####\n#@x.#\n#####", "line 7: 'x' is not one of"),
        ("#####\n# $.#\n#####", "line 6: .* one player; this one has 0"),
        ("######\n#@$$.#\n######", "line 6: .* has 2 and 1"),
        ("#####\n#@$.#\n## ##", "line 8: The walls don't enclose"),
        ("#####\n#@$.\n#####", "line 7: The walls don't enclose"),
        ("########\n#@$.#$.#\n########", "line 7: The walls separate"),
        ("####\n#@*#\n####", "line 6: The level is solved"),
        ("#" * 21, "line 6: .* at most 20"),
    ],
)
def test_a_bad_level_is_named_by_its_line(tmp_path, level, message):
    (file := tmp_path / "bad.xsb").write_text(f"; 1\n{SMALL}\n\n{level}\n")
    with pytest.raises(EnvError, match=f"bad.xsb, {message}"):
        envs_jax.make("sokoban", levels=str(file))
