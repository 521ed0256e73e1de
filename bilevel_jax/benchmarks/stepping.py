"""Random play with auto-reset, as one compiled loop: the work that environment benchmarks time."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bilevel_jax.models.tokenizer import Tokenizer
from bilevel_jax.policies.tokens import TokenTable, join_tokens
from bilevel_jax.types import PyTree
from envs_jax import Environment
from envs_jax.sampling import sample_index


class Stepper(NamedTuple):
    """Any JAX environment, for one world.

    Attributes:
      reset: `key -> state`.
      step: `(key, state, action) -> (state, what an agent gets)`, with auto-reset.
      action_count: the number of actions.
    """

    reset: Callable[[Array], PyTree]
    step: Callable[[Array, PyTree, Array], tuple[PyTree, PyTree]]
    action_count: int


def build_stepper(env: Environment, tokenizer: Tokenizer | None = None) -> Stepper:
    """With a tokenizer, each step also builds its observation's tokens."""
    table = tokenizer and TokenTable(tokenizer, env.phrases)

    def step(key: Array, state: PyTree, action: Array) -> tuple[PyTree, PyTree]:
        state, timestep = env.step_and_reset(key, state, action)
        observation = (
            join_tokens([table.gather(timestep.observation)]) if table else timestep.observation
        )
        return state, (observation, timestep.reward, timestep.terminated, timestep.truncated)

    return Stepper(lambda key: env.reset(key)[0], step, len(env.actions))


def build_random_play(env: Stepper, count: int, steps: int) -> Callable[[], PyTree]:
    """Returns a function that takes `steps` steps in each of `count` environments."""

    def step(keys: Array, state: PyTree) -> tuple[PyTree, PyTree]:
        actions = sample_index(keys[0], env.action_count, (count,))
        return jax.vmap(env.step)(jax.random.split(keys[1], count), state, actions)

    def advance(carry: PyTree, keys: Array) -> tuple[PyTree, None]:
        state, outputs = step(keys, carry[0])
        # Every output is added up, so that the compiler can eliminate none.
        return (state, jax.tree.map(jnp.add, carry[1], outputs)), None

    @jax.jit
    def play(key: Array) -> PyTree:
        reset_key, key = jax.random.split(key)
        state = jax.vmap(env.reset)(jax.random.split(reset_key, count))
        keys = jax.random.split(key, (steps, 2))
        sums = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, keys[0], state)[1])
        return jax.lax.scan(advance, (state, sums), keys)[0]

    return functools.partial(play, jax.random.key(0))
