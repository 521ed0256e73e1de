import jax
import numpy as np
import pytest

import envs_jax

KEY = jax.random.key(0)
LAYOUT = """
#############
#.....#.....#
#.....#.....#
#...........#
#@....#.....#
#.....#.....#
##.####.....#
#.....###.###
#.....#..G..#
#.....#.....#
#...........#
#.....#.....#
#############
""".split()  # noqa: SIM905


def test_moves_follow_the_layout():
    env = envs_jax.make("four-room", start="4,1", goal=(8, 9))
    state, _ = env.reset(KEY)
    assert env.render(state).replace(" ", "").split() == LAYOUT
    assert env.text(state) == "You are at row 4, column 1. The goal is at row 8, column 9."
    step, cells = jax.jit(env.transition), "".join(LAYOUT)
    for cell in (cell for cell, letter in enumerate(cells) if letter in ".@"):
        for action, shift in enumerate((-13, 1, 13, -1)):
            world, *flags = jax.device_get(
                step(KEY, state.world._replace(cell=np.int32(cell)), action)
            )
            assert world.cell == (cell if cells[cell + shift] == "#" else cell + shift)
            assert flags == [cells[cell + shift] == "G"] * 3


@pytest.mark.parametrize(("options", "pair_count"), [({}, 12), ({"goal": "7,9"}, 4)])
def test_start_and_goal_lie_in_different_rooms(options, pair_count):
    env = envs_jax.make("four-room", **options)
    worlds = jax.jit(jax.vmap(env.start))(jax.random.split(KEY, 5000))
    assert len(np.unique(worlds.cell)) == 100
    texts = [env.situations[index] for index in np.unique(jax.jit(jax.vmap(env.situation))(worlds))]
    assert len(texts) == pair_count
    for text in texts:
        agent_area, goal_area = (part.partition(" in the ")[2] for part in text[:-1].split("."))
        assert agent_area != goal_area and agent_area.endswith("room")


@pytest.mark.parametrize(
    ("start", "thoughts"),
    [
        (
            "4,1",
            ["In the upper left room.", "The door is up and to the right.", "A door comes first."],
        ),
        (
            "3,6",
            ["In the upper door.", "The door is down and to the right.", "A door comes first."],
        ),
        ("7,9", ["In the right door.", "You need no door.", "The goal is down from you."]),
    ],
)
def test_the_guide_points_at_the_next_door_and_then_the_goal(start, thoughts):
    env = envs_jax.make("four-room", start=start, goal="8,9")
    phrases, think = env.thought_sources()["guide"]
    think = jax.jit(think)
    answers = (think(KEY, env.start(KEY), question, 0) for question in (0, 2, 3))
    assert [envs_jax.join_phrases(phrases, answer) for answer in answers] == thoughts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": "0,0"}, "in a wall"),
        ({"goal": "-1,3"}, "from 0 to 12"),
        ({"goal": "3"}, "row,column"),
        ({"start": "1,1", "goal": "1,1"}, "must differ"),
    ],
)
def test_an_invalid_position_raises_a_specific_error(options, message):
    with pytest.raises(envs_jax.EnvError, match=message):
        envs_jax.make("four-room", **options)


@pytest.mark.parametrize("goal", [np.array([8, 9]), (np.int64(8), np.float32(9))])
def test_a_position_may_be_numpy_numbers(goal):
    for env in (envs_jax.FourRoom("4,1", goal), envs_jax.make("four-room", start="4,1", goal=goal)):
        assert env.start(KEY).goal == 8 * 13 + 9
