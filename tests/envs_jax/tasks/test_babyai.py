import re

import jax
import numpy as np
import pytest
from minigrid.core import constants, world_object
from minigrid.envs.babyai.core import verifier
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel

from envs_jax import join_phrases
from envs_jax.tasks.babyai import generator, rules
from envs_jax.tasks.babyai.rules import Mission


class ReferenceLevel(RoomGridLevel):
    """One of our levels, in minigrid."""

    def __init__(self, level):
        self.level = level
        super().__init__(num_rows=1, num_cols=2 if level.mission == Mission.OPEN else 1)

    def gen_mission(self):
        level = self.level
        for cell, kind in zip(level.cells.tolist(), level.kinds.tolist(), strict=True):
            color, name = rules.NAMES[kind].split()
            options = {"is_locked": True} if name == "door" else {}
            if cell >= 0:
                item = getattr(world_object, name.title())(color, **options)
                self.put_obj(item, cell % 8, cell // 8)
        self.agent_pos, self.agent_dir = divmod(int(level.agent), 8)[::-1], int(level.direction)
        first, second = (verifier.ObjDesc(*rules.NAMES[k].split()[::-1]) for k in level.named_kinds)
        pick_up, go_to = verifier.PickupInstr, verifier.GoToInstr
        self.instrs = [
            lambda: go_to(first),
            lambda: pick_up(first),
            lambda: verifier.PutNextInstr(first, second),
            lambda: verifier.OpenInstr(first),
            lambda: verifier.BeforeInstr(pick_up(first), go_to(second)),
            lambda: verifier.AfterInstr(go_to(second), pick_up(first)),
        ][level.mission]()


def describe_observation(observation):
    """Words minigrid's own view, which has its occlusion."""

    def get_name(x, y):
        kind, color, state = observation["image"][x, y].tolist()
        name = f"{constants.IDX_TO_COLOR[color]} {constants.IDX_TO_OBJECT[kind]}"
        if name.endswith("door"):
            return f"An open {name}" if state == 0 else f"A locked {name}"
        return (
            None if name.endswith(("empty", "unseen")) else f"A {name}".replace("grey wall", "wall")
        )

    sentences = [observation["mission"].capitalize()]
    sentences += [f"You carry {name.lower()}" for name in [get_name(3, 6)] if name]
    lines = {
        "ahead": [get_name(3, y) for y in range(5, -1, -1)],
        "left": [get_name(x, 6) for x in (2, 1, 0)],
        "right": [get_name(x, 6) for x in (4, 5, 6)],
    }
    for side, names in lines.items():
        if next(filter(None, names), None) == "A wall":
            sentences.append(f"A wall {names.index('A wall') + 1} {side}")
    for ahead, x in np.ndindex(7, 7):
        if (name := get_name(x, 6 - ahead)) not in (None, "A wall") and (ahead, x) != (0, 3):
            side = f" {abs(x - 3)} {'left' if x < 3 else 'right'}" * (x != 3)
            sentences.append(f"{name}{side}{f' {ahead} ahead' * (ahead > 0)}")
    return ". ".join(sentences) + "."


def select(tree, *index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def test_steps_and_views_equal_those_of_minigrid(make_level_env, list_worlds, play_episodes):
    env, count = make_level_env("babyai-mixed"), 150
    worlds, random = select(list_worlds(env), slice(-count, None)), np.random.default_rng(0)
    uses_expert = random.random((count, 128)) < np.linspace(-0.3, 0.7, count)[:, None]
    planned = np.where(uses_expert, -1, random.integers(6, size=(count, 128)))
    actions, _, timesteps = play_episodes(env, worlds, planned)
    endings = set()
    for episode in range(count):
        (reference := ReferenceLevel(select(worlds.room, episode))).reset(seed=0)
        for step in range(128):
            observation, reward, terminated, truncated, _ = reference.step(actions[episode, step])
            timestep = select(timesteps, episode, step)
            text = join_phrases(env.phrases, timestep.observation)
            assert text == describe_observation(observation)
            assert (timestep.reward, timestep.success) == (pytest.approx(reward), terminated)
            assert (timestep.terminated, timestep.done) == (terminated, terminated or truncated)
            if timestep.done:
                endings.add((worlds.room.mission[episode], terminated))
                break
    assert len(endings) == 2 * len(Mission)


def test_the_expert_solves_every_mission(make_level_env, list_worlds, play_episodes):
    env = make_level_env("babyai-mixed")
    worlds = select(list_worlds(env), slice(-600, None))
    assert play_episodes(env, worlds, np.full((600, 50), -1))[2].success.any(axis=1).all()


def test_levels_follow_the_protocol(make_level_env, list_worlds):
    env = make_level_env("babyai-mixed")
    for split in ("train", "validation", "test"):
        rooms = list_worlds(env, split).room
        names = {rules.NAMES[kind] for kind in rooms.named_kinds.ravel()}
        assert set(rules.NAMES) - names == (
            {*generator.TEST_ONLY_NAMES} if split != "test" else set()
        )
    levels = jax.jit(jax.vmap(env.generate_level))(jax.random.split(jax.random.key(0), 8000))
    missions = np.array(levels.mission)[jax.jit(jax.vmap(env.is_valid_level))(levels)]
    shares = np.bincount(missions.clip(max=Mission.THEN)) / len(missions)
    np.testing.assert_allclose(shares, 0.2, atol=0.025)
    np.testing.assert_array_equal((rooms.cells >= 0).sum(1), 9 + (rooms.mission > Mission.PICK_UP))
    for index in range(100):
        (reference := ReferenceLevel(select(rooms, index))).reset(seed=0)
        assert reference.check_objs_reachable(raise_exc=False)


@pytest.mark.parametrize(
    ("task", "pattern", "time_limit"),
    [
        ("goto", r"Go to \w+ \w+ \w+\.", 64),
        pytest.param("pickup", r"Pick up \w+ \w+ \w+\.", 64, marks=pytest.mark.slow),
        pytest.param("putnext", r"Put .* next to ", 128, marks=pytest.mark.slow),
        pytest.param("open", r"Open the \w+ door\.", 128, marks=pytest.mark.slow),
        ("sequence", r"Pick up .*, then go|Go to .* after you", 128),
    ],
)
def test_each_task_has_its_missions(make_level_env, list_worlds, task, pattern, time_limit):
    env = make_level_env(f"babyai-{task}")
    observations = jax.jit(jax.vmap(env.describe))(list_worlds(env, "test"))
    assert all(re.match(pattern, join_phrases(env.phrases, row)) for row in np.array(observations))
    assert env.time_limit == time_limit
