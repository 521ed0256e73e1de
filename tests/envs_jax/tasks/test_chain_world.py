import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import envs_jax
from envs_jax.tasks.chain_world import ChainState

KEY = jax.random.key(0)


def test_returns_and_expert_actions_match_value_iteration():
    env = envs_jax.make("chain-world")
    step, states = jax.jit(env.transition), list(itertools.product(range(1, 9), range(2)))
    table = {s: [jax.device_get(step(KEY, ChainState(*s), a)) for a in range(2)] for s in states}
    values = dict.fromkeys(states, 0)
    for _ in range(env.time_limit):
        q_values = {
            state: [o.reward + values.get(tuple(map(int, o.world)), 0) for o in outcomes]
            for state, outcomes in table.items()
        }
        values = {state: max(q_values[state]) for state in states}
    for cell, side in states:
        assert values[cell, side] == 101 - abs(9 * side - cell)
        assert np.argmax(q_values[cell, side]) == env.expert_action(ChainState(cell, side))
    assert tuple(table[1, 1][0][1:]) == (-5, True, False)
    assert tuple(table[1, 0][0][1:]) == (100, True, True)


def test_starts_are_uniform_over_inner_cells_and_sides():
    cell, side = jax.vmap(envs_jax.make("chain-world").start)(jax.random.split(KEY, 16_000))
    np.testing.assert_allclose(np.bincount(2 * (cell - 1) + side), [1000] * 16, atol=120)


@pytest.mark.parametrize(
    ("name", "suffix", "history"),
    [("chain-world", " The prize is at cell 9.", 0), ("chain-world-partial", "", 2)],
)
def test_partial_hides_the_prize(name, suffix, history):
    env = envs_jax.make(name)
    assert (
        env.text(envs_jax.State(ChainState(jnp.int32(4), jnp.int32(1))))
        == f"You are at cell 4.{suffix}"
    )
    assert env.history == history
