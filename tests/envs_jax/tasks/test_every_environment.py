import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import envs_jax
from envs_jax import State, TimeStep
from envs_jax.wrappers import Sticky

KEY = jax.random.key(0)
LEVEL_NAMES = [name for name in envs_jax.names() if hasattr(envs_jax.make(name), "level_count")]
FIXED_NAMES = [name for name in envs_jax.names() if name not in LEVEL_NAMES]
for_each_name = pytest.mark.parametrize("name", FIXED_NAMES)
# One board, a counter in the floor's middle, no walls, and no spare counter.
DENSE_KITCHEN = {"layout": "TL.B/.@../.O.D/..P.", "recipe": "lettuce,onion"}


def count_unique_rows(rows):
    return len(np.unique(np.column_stack(rows), axis=0))


@for_each_name
def test_passes_check_env(name):
    env = envs_jax.make(name)
    envs_jax.check_env(env)
    assert env.task and 4 <= len(env.questions) <= 8
    assert list(env.thought_sources()) == ["expert", "guide"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in FIXED_NAMES if not name.endswith(("slippery", "tomato", "salad"))),
        ("hanoi", {"disks": 8, "random_start": True}),
        ("overcooked-tomato", DENSE_KITCHEN),
        ("overcooked-tomato", {"layout": "large"}),
    ],
)
def test_the_expert_succeeds_from_sampled_states(sample_worlds, name, options):
    env, worlds = sample_worlds(name, **options)

    def run_expert(world):
        def step(carry):
            state, timestep = env.step(KEY, carry[0], env.expert_action(carry[0].world))
            return state, timestep.done, timestep.success

        def is_running(carry):
            return ~carry[1] & (carry[0].steps < 300)

        return jax.lax.while_loop(is_running, step, (State(world), False, False))[2]

    assert jax.jit(jax.vmap(run_expert))(worlds).all()


@for_each_name
def test_only_expert_thoughts_reveal_unobserved_state(sample_worlds, name):
    env, worlds = sample_worlds(name)
    sources = env.thought_sources()

    def observe(key, world):
        thoughts = {
            name: jax.vmap(source.think, (None, None, 0, None))(
                key, world, jnp.arange(len(env.questions)), 0.5
            )[:, 0]
            for name, source in sources.items()
        }
        encodings = env.describe(world), env.symbolic(world), env.situation(world)
        return thoughts, env.expert_action(world), encodings

    keys = jax.random.split(KEY, len(jax.tree.leaves(worlds)[0]))
    thoughts, expert_actions, (observations, symbolic, situation) = jax.jit(jax.vmap(observe))(
        keys, worlds
    )
    # Worlds with equal observations have the same guide thoughts, vector and situation.
    assert count_unique_rows(
        [observations, thoughts["guide"], symbolic, situation]
    ) == count_unique_rows([observations])
    assert count_unique_rows([symbolic]) == count_unique_rows([observations])
    if name == "chain-world-partial":
        assert count_unique_rows([observations, thoughts["expert"]]) == 2 * count_unique_rows(
            [observations]
        )
    assert not any("should" in text for text in sources["guide"].phrases[0])
    assert len(set(env.situations)) == len(env.situations)
    for row, action in zip(thoughts["expert"].tolist(), expert_actions.tolist(), strict=True):
        (advice,) = (text for i in row if "should" in (text := sources["expert"].phrases[0][i]))
        assert advice.endswith(f" {env.actions[action]}.")


@for_each_name
def test_step_and_reset_is_traced_once_and_the_state_renders(name):
    env, keys = envs_jax.make(name, time_limit=2), jax.random.split(KEY, 3)
    chex.clear_trace_counter()
    step = jax.jit(jax.vmap(chex.assert_max_traces(env.step_and_reset, n=1)))
    state, _ = jax.jit(jax.vmap(env.reset))(keys)
    for _ in range(4):
        state, timestep = step(keys, state, jnp.zeros(3, jnp.int32))
        np.testing.assert_array_equal(state.steps == 0, timestep.done)
    initial = jax.tree.map(lambda leaf: leaf[0], jax.device_get(state))
    image = env.image(initial)
    assert image.dtype == np.uint8 and image.shape[2] == 3 and image.std() > 10
    assert ("=1=" if name == "hanoi" else "@") in env.render(initial)


def test_auto_reset_reports_the_last_observation_and_the_episode_totals():
    env = envs_jax.make("hanoi", time_limit=2)
    state, initial = jax.jit(env.reset)(KEY)
    step = jax.jit(env.step_and_reset)
    state, timestep = step(KEY, state, env.actions.index("B to A"))
    assert not timestep.done and state.steps == 1
    state, timestep = step(KEY, state, env.actions.index("A to B"))
    assert timestep.truncated and timestep.episode_length == 2
    assert timestep.episode_return == pytest.approx(-0.1)
    last_text = envs_jax.join_phrases(env.phrases, timestep.last_observation)
    assert last_text == "Rod A has 3 2. Rod B has 1. Rod C has nothing."
    np.testing.assert_array_equal(timestep.observation, initial.observation)
    assert (state.steps, state.episode_return, state.world.tolist()) == (0, 0, [0, 0, 0])


def test_the_field_names_that_are_checkpoint_keys_are_stable():
    worlds = {name: jax.eval_shape(envs_jax.make(name).start, KEY) for name in FIXED_NAMES}
    fields = {
        (name.split("-")[0], getattr(world, "_fields", None)) for name, world in worlds.items()
    }
    assert fields == {
        ("chain", ("cell", "side")),
        ("four", ("cell", "goal")),
        ("frozen", None),
        ("hanoi", None),
        ("overcooked", ("cook", "places", "chops", "paid")),
    }
    assert State._fields == ("world", "steps", "episode_return")
    assert Sticky._fields == ("world", "action")
    assert " ".join(TimeStep._fields) == (
        "observation reward terminated truncated success last_observation episode_length "
        "episode_return"
    )
