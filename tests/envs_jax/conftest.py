import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import envs_jax


@pytest.fixture(scope="session")
def sample_worlds():
    """Returns an environment and the distinct non-terminal worlds of rollouts with no time limit.

    The rollouts follow the expert with probabilities from 0 to 0.6, so that suboptimal actions
    occur at every stage of a task.
    """

    @functools.cache
    def sample(name, **options):
        env = envs_jax.make(name, time_limit=10**6, **options)

        def run_rollout(key, action_indices):
            def step(state, inputs):
                key, action = inputs
                action = jnp.where(action < 0, env.expert_action(state.world), action)
                return env.step_and_reset(key, state, action)[0], state.world

            inputs = jax.random.split(key, len(action_indices)), action_indices
            return jax.lax.scan(step, env.reset(key)[0], inputs)[1]

        generator, shape = np.random.default_rng(0), (64, 600)
        uses_expert = generator.random(shape) < np.linspace(0, 0.6, shape[0])[:, None]
        actions = np.where(uses_expert, -1, generator.integers(len(env.actions), size=shape))
        keys = jax.random.split(jax.random.key(0), shape[0])
        worlds = jax.device_get(jax.jit(jax.vmap(run_rollout))(keys, actions))
        worlds = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), worlds)
        _, indices = np.unique(np.column_stack(jax.tree.leaves(worlds)), axis=0, return_index=True)
        return env, jax.tree.map(lambda leaf: leaf[indices], worlds)

    return sample


@pytest.fixture(scope="session")
def make_level_env():
    """Like `make`, with few levels. Tests share each environment, and so its table."""
    return functools.cache(functools.partial(envs_jax.make, level_count=3000))


@pytest.fixture(scope="session")
def list_worlds():
    """Returns the initial world of each level of a split, as one batch of NumPy arrays."""

    def list_worlds(env, split="all"):
        start = jax.vmap(lambda index: env.with_levels(index).start(jax.random.key(0)))
        return jax.device_get(jax.jit(start)(np.array(env.get_splits()[split])))

    return list_worlds


@pytest.fixture(scope="session")
def play_episodes():
    """Plays one episode from each world. An action of -1 is the expert's.

    Returns `[episodes, steps]` the actions, and the worlds and timesteps after them.
    """

    def play(env, world, actions):
        def step(state, action):
            action = jnp.where(action < 0, env.expert_action(state.world), action)
            state, timestep = env.step(jax.random.key(0), state, action)
            return state, (action, state.world, timestep)

        return jax.lax.scan(step, envs_jax.State(world), actions)[1]

    return lambda env, *batch: jax.device_get(
        jax.jit(jax.vmap(functools.partial(play, env)))(*batch)
    )
