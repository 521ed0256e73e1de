import inspect
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import envs_jax
from envs_jax import Environment, State
from envs_jax.wrappers import Sticky

KEY = jax.random.key(0)
HANOI = envs_jax.make("hanoi")
WRAPPERS = (
    lambda env: envs_jax.transform_reward(env, lambda reward: 10 * reward - 1),
    lambda env: envs_jax.mask_actions(env, HANOI.legal_moves),
    lambda env: envs_jax.sticky_actions(env, 1.0),
)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_wrappers_compose_in_any_order(order):
    env = HANOI
    for index in order:
        env = WRAPPERS[index](env)
    state, _ = env.reset(KEY)
    assert env.valid_actions(state.world).tolist() == [True, True, False, False, False, False]
    state, _ = env.step(KEY, state, env.expert_action(state.world))
    state, timestep = env.step(KEY, state, 0)  # A to C again, which is now illegal.
    assert (timestep.reward, timestep.episode_return) == (-2, -3)
    unwrapped_state = State(jnp.array([2, 0, 0]))
    assert (env.text(state), env.render(state)) == (
        HANOI.text(unwrapped_state),
        HANOI.render(unwrapped_state),
    )
    phrases, think = env.thought_sources()["expert"]
    assert (
        envs_jax.join_phrases(phrases, think(KEY, state.world, 2, 0)) == "You should move A to B."
    )


def test_a_wrapped_environment_passes_check_env():
    envs_jax.check_env(WRAPPERS[0](WRAPPERS[1](envs_jax.sticky_actions(HANOI))))


def test_actions_stick_with_the_given_probability():
    env = envs_jax.sticky_actions(envs_jax.make("frozen-lake", map="8x8"), 0.25)
    state, _ = env.step(KEY, env.reset(KEY)[0], env.actions.index("right"))
    step = jax.vmap(lambda key: env.step(key, state, env.actions.index("down"))[1].observation)
    observations, counts = np.unique(
        jax.jit(step)(jax.random.split(KEY, 4000)), axis=0, return_counts=True
    )
    assert observations.tolist() == [[0, 2], [1, 1]] and counts[0] == pytest.approx(1000, abs=90)
    with pytest.raises(envs_jax.EnvError, match="from 0 to 1"):
        envs_jax.sticky_actions(env, 25)


@pytest.mark.parametrize(
    "name", sorted(inspect.get_annotations(Environment).keys() - {"expert_action"})
)
def test_every_attribute_is_forwarded(name):
    env = envs_jax.FrozenLake()
    setattr(env, name, mock.sentinel.value)
    assert getattr(envs_jax.sticky_actions(env), name) is mock.sentinel.value


def test_every_method_is_forwarded_with_the_inner_world():
    members = {name: value for name, value in vars(Environment).items() if name[0] != "_"}
    methods = {name: value for name, value in members.items() if inspect.isfunction(value)}
    names = {name for name, method in methods.items() if not hasattr(method, "__final__")}
    assert set(methods) - names == {"reset", "step", "step_and_reset", "with_split"}
    assert set(members) - set(methods) <= set(inspect.get_annotations(Environment))

    class Boxed(envs_jax.Wrapper):
        def inner(self, world):
            return world.world

    outer = {"world": Sticky("inner", 0), "state": State(Sticky("inner", 0))}
    inner = {"world": "inner", "state": State("inner")}
    for name in names - {"thought_sources", "with_levels"}:  # test_levels.py has the second.
        env = envs_jax.FrozenLake()
        setattr(env, name, method := mock.Mock())
        parameters = list(inspect.signature(methods[name]).parameters)[1:]
        result = getattr(Boxed(env), name)(*(outer.get(key, key) for key in parameters))
        assert result is method.return_value
        expected = outer if name == "transition" else inner  # It also returns the outer world.
        method.assert_called_once_with(*(expected.get(key, key) for key in parameters))


def test_members_of_a_subclass_take_precedence():
    class Renamed(envs_jax.Wrapper):
        time_limit, phrases = 5, (("Start.", "End."),)

        def describe(self, world):
            return np.array([world])

        def draw(self, world):
            return [[envs_jax.Tile("?")]]

        def expert_action(self, world):
            return 3

    env = Renamed(envs_jax.FrozenLake("SG"))
    assert (env.time_limit, env.expert_action(0)) == (5, 3)
    assert (env.text(State(1)), env.render(State(1))) == ("End.", "?")
