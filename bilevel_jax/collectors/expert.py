"""Episodes of a jitted environment's expert: reference returns, and demonstrations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bilevel_jax.collectors.collector import Agent, Demonstrations, RolloutConfig
from bilevel_jax.policies.policy import View
from bilevel_jax.types import PyTree
from envs_jax import BLANK, Environment
from envs_jax.environment import ALL

REFERENCE_EPISODES, LEVEL_REFERENCE_EPISODES = 10_000, 1000  # An expert of levels searches.


def compute_reference_returns(env: Environment) -> tuple[float, float]:
    """Returns the mean returns of random actions and of the expert; zeros if there is no expert."""
    if (expert := env.expert_action) is None:
        return 0.0, 0.0
    count = LEVEL_REFERENCE_EPISODES if env.get_splits() else REFERENCE_EPISODES
    env = env.with_split(ALL) if env.get_splits() else env

    def sample_action(key: Array, world: PyTree) -> Array:
        return jax.random.categorical(key, jnp.log(env.valid_actions(world)))

    def compute_return(use_expert: Array, key: Array) -> Any:
        def step(carry: PyTree) -> PyTree:
            key, state, _ = carry
            key, action_key, step_key = jax.random.split(key, 3)
            branches = lambda _, world: jnp.int32(expert(world)), sample_action
            action = jax.lax.cond(use_expert, *branches, action_key, state.world)
            state, timestep = env.step(step_key, state, action)
            return key, state, timestep.done

        reset_key, key = jax.random.split(key)
        carry = key, env.reset(reset_key)[0], jnp.bool(False)
        return jax.lax.while_loop(lambda carry: ~carry[2], step, carry)[1].episode_return

    @jax.jit
    def compute_mean_return(use_expert: bool) -> Array:
        keys = jax.random.split(jax.random.key(0), count)
        return jax.vmap(compute_return, (None, 0))(jnp.asarray(use_expert), keys).mean()

    return float(compute_mean_return(False)), float(compute_mean_return(True))


def collect_demonstrations(
    env: Environment, agent: Agent, config: RolloutConfig, read: Callable, key: Array, count: int
) -> Demonstrations:
    """Plays `count` episodes of the expert. `read` is the action policy's."""
    expert: Any = env.expert_action
    think, question_count = agent.reasoner.source.think, len(agent.reasoner.questions) or 1

    def step(carry: PyTree, key: Array) -> tuple[PyTree, PyTree]:
        state, observations, actions, active = carry
        thought_key, step_key = jax.random.split(key)
        observations = jnp.vstack([observations[1:], env.describe(state.world)])
        action = expert(state.world)

        def build_sample(choice: Array) -> PyTree:
            question = jnp.minimum(choice, question_count - 1)
            thought = think(thought_key, state.world, question, jnp.float32(0))
            thought = jnp.where(choice == question, thought, BLANK)
            return read(View(state, observations, thought, (), actions)), action, active

        next_state, timestep = env.step(step_key, state, action)
        samples = jax.vmap(build_sample)(jnp.arange(agent.choice_count))
        actions = jnp.append(actions, jnp.int32(action))[1:]
        return (next_state, observations, actions, active & ~timestep.done), samples

    def play(key: Array) -> PyTree:
        keys = jax.random.split(key, env.time_limit + 1)
        observations = jnp.full((config.history + 1, len(env.phrases)), BLANK, jnp.int32)
        actions = jnp.full(config.history * config.records_actions, BLANK, jnp.int32)
        return jax.lax.scan(step, (env.reset(keys[0])[0], observations, actions, True), keys[1:])[1]

    inputs, actions, mask = jax.device_get(jax.jit(jax.vmap(play))(jax.random.split(key, count)))
    return Demonstrations(jax.tree.map(lambda x: x[mask], inputs), actions[mask], len(env.actions))
