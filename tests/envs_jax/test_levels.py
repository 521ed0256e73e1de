import jax
import jax.numpy as jnp
import numpy as np
import pytest

import envs_jax
from envs_jax import EnvError, State
from envs_jax.gymnasium_env import GymnasiumEnv
from envs_jax.levels import assign_splits, to_byte_rows

KEY = jax.random.key(0)
SPLITS = "train", "validation", "test"
for_each_task = pytest.mark.parametrize("name", ["frozen-lake-random", "sokoban", "babyai-mixed"])


class Number(envs_jax.LevelEnvironment):
    actions, time_limit = ("wait",), 3
    phrases = ([str(number) for number in range(100)],)

    def generate_level(self, key):
        return jax.random.randint(key, (), 0, 100)

    def parse_level(self, rows):
        return np.int32(*rows)

    def transition(self, key, world, action):
        return envs_jax.Outcome(world, 0.0, False, False)

    def describe(self, world):
        return world[None]


def sample_numbers(env):
    observations = jax.jit(jax.vmap(env.reset))(jax.random.split(KEY, 2000))[1].observation
    return set(observations.ravel().tolist())


@pytest.mark.parametrize("wrap", [lambda env: env, envs_jax.sticky_actions, envs_jax.Wrapper])
def test_the_splits_partition_the_levels_also_under_wrappers(wrap):
    env = wrap(Number())
    train, validation, test = (sample_numbers(env.with_split(split)) for split in SPLITS)
    assert sorted([*train, *validation, *test]) == list(range(100))
    assert sample_numbers(env) == train and min(len(validation), len(test)) >= 5
    envs_jax.check_env(env, episodes=2, steps=2)


def test_a_level_keeps_its_split_in_a_file_and_in_any_dtype():
    generated, fixed = Number(), Number("\n\n".join(map(str, range(100))))
    for split in SPLITS:
        assert sample_numbers(fixed.with_split(split)) == sample_numbers(
            generated.with_split(split)
        )
    for dtype in (np.int8, np.float32):  # Stored runs rely on these values.
        assert assign_splits(np.arange(12, dtype=dtype)).tolist() == [
            0,
            2,
            0,
            2,
            0,
            0,
            0,
            0,
            0,
            2,
            0,
            0,
        ]


def test_check_env_finds_levels_that_leak():
    base = Number()

    class ClosureWrapper(envs_jax.Wrapper):
        def start(self, key):
            return base.start(key)

    class CoarseStart(Number):
        def start(self, key):
            return super().start(key) // 10

    for env in (ClosureWrapper(base), CoarseStart()):
        with pytest.raises(EnvError, match="The splits train and validation share"):
            envs_jax.check_env(env, episodes=2, steps=2)


def test_the_gymnasium_adapter_plays_a_split_in_turn():
    env = Number("\n\n".join(map(str, range(100))))
    adapter, test = GymnasiumEnv(env), sample_numbers(env.with_split("test"))

    def list_starts(adapter, count, **options):
        return [int(adapter.reset(seed=seed, options=options)[0]) for seed in range(count)]

    assert sorted(list_starts(adapter, len(test), split="test")) == sorted(test)
    assert {*list_starts(adapter, 30, evaluation=True)} == sample_numbers(
        env.with_split("validation")
    )
    assert {*list_starts(adapter, 30)} <= sample_numbers(env)
    assert {*list_starts(GymnasiumEnv(env.with_split("test")), 30)} <= test


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Number().with_split("valid"), "Did you mean 'validation'"),
        (lambda: Number("0\n").with_split("test"), "None of the 1 levels is in the split 'test'"),
        (lambda: Number("1\n\nx\n"), "levels, line 3: invalid literal"),
        (lambda: Number("; Nothing\n"), "levels has no level"),
        (lambda: Number(level_count=0), "level_count must be from 1"),
        (lambda: envs_jax.make("hanoi").with_split("test"), "has no levels"),
        (lambda: envs_jax.make("sokoban", boxes=5), "boxes must be from 1 to 4"),
        (lambda: envs_jax.make("sokoban", observation="map"), "'relative' or 'grid'"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(EnvError, match=message):
        call()


def test_a_generator_without_valid_levels_is_refused():
    class Invalid(Number):
        def is_valid_level(self, level):
            return level < 0

    with pytest.raises(EnvError, match="Only 0 of 4096 levels"):
        Invalid().get_splits()


@for_each_task
def test_each_task_passes_check_env_and_renders(make_level_env, list_worlds, name):
    env = make_level_env(name)
    envs_jax.check_env(env, episodes=16, steps=40)
    assert env.task and list(env.thought_sources()) == ["expert", "guide"]
    state = State(jax.tree.map(lambda leaf: leaf[0], list_worlds(env)))
    assert env.image(state).std() > 10 and "@" in env.render(state)


@for_each_task
def test_only_expert_thoughts_come_from_a_solver(make_level_env, list_worlds, name):
    env = make_level_env(name)
    sources, worlds = env.thought_sources(), list_worlds(env)

    def observe(world):
        think = (jax.vmap(source.think, (None, None, 0, None)) for source in sources.values())
        thoughts = [function(KEY, world, jnp.arange(4), 0.0)[:, 0] for function in think]
        return env.describe(world), env.symbolic(world), env.expert_action(world), *thoughts

    observations, symbolic, actions, expert, guide = jax.device_get(
        jax.jit(jax.vmap(observe))(worlds)
    )
    observation_count = len(set(to_byte_rows(observations)))
    assert len(set(to_byte_rows((observations, symbolic, guide)))) == observation_count
    if name != "babyai-mixed":  # The observation describes the whole level.
        assert observation_count == len(set(to_byte_rows(worlds)))
    assert not any("should" in text for text in sources["guide"].phrases[0])
    for index, action in zip(expert[:, 2], actions, strict=True):
        assert sources["expert"].phrases[0][index].endswith(f" {env.actions[action]}.")


def test_the_field_names_that_are_checkpoint_keys_are_stable(make_level_env):
    def list_keys(name):
        leaves = jax.tree.leaves_with_path(jax.eval_shape(make_level_env(name).start, KEY))
        return "".join(jax.tree_util.keystr(path) for path, _ in leaves)

    assert list_keys("frozen-lake-random") == ".holes.goal.agent"
    assert list_keys("sokoban") == ".walls.targets.boxes.player"
    assert list_keys("babyai-mixed") == (
        ".room.cells.room.kinds.room.agent.room.direction.room.mission.room.named_kinds"
        ".room.are_unique.tracked_cells.first_part_done.steps"
    )
