import itertools

import jax
import numpy as np
import pytest

import envs_jax

KEY = jax.random.key(0)


@pytest.mark.parametrize("disks", range(2, 9))
def test_the_expert_is_optimal(disks):
    env = envs_jax.make("hanoi", disks=disks)
    step = jax.jit(lambda state: env.step(KEY, state, env.expert_action(state.world)))
    state, timestep = step(envs_jax.State(np.zeros(disks, np.int32)))
    while not timestep.done:
        state, timestep = step(state)
    assert (timestep.success, state.steps, state.episode_return) == (True, 2**disks - 1, 1)
    assert env.time_limit == 4 * state.steps + 2


def test_transitions_and_distances_match_a_list_implementation():
    env = envs_jax.make("hanoi", disks=4)
    assert env.actions == ("A to B", "A to C", "B to A", "B to C", "C to A", "C to B")
    step, legal_moves = jax.jit(env.transition), jax.jit(env.legal_moves)
    phrases, think = env.thought_sources()["expert"]
    think, queue, distances = jax.jit(think), [(2, 2, 2, 2)], {(2, 2, 2, 2): 0}
    for rods in queue:  # Breadth first from the solved tower; every move can be undone.
        world = np.array(rods, np.int32)
        stacks = [[disk for disk in range(4) if rods[disk] == rod] for rod in range(3)]
        for action, (source, target) in enumerate(itertools.permutations(range(3), 2)):
            legal = bool(stacks[source]) and stacks[source][0] < min(stacks[target], default=9)
            next_rods = tuple(
                target if legal and d == stacks[source][0] else r for d, r in enumerate(rods)
            )
            outcome, solved = step(KEY, world, action), next_rods == (2, 2, 2, 2)
            assert (
                tuple(outcome.world.tolist()) == next_rods and legal_moves(world)[action] == legal
            )
            assert outcome.reward == pytest.approx(float(solved) if legal else -0.1)
            assert outcome.terminated == outcome.success == solved
            if next_rods not in distances:
                distances[next_rods] = distances[rods] + 1
                queue.append(next_rods)
        distance_text = envs_jax.join_phrases(phrases, think(KEY, world, 3, 0))
        assert int(distance_text.split()[2]) == distances[rods]
        assert env.situations[env.situation(world)] == env.text(envs_jax.State(world))
    assert len(queue) == 81


def test_a_random_start_is_any_position_but_the_solved_one():
    worlds = jax.vmap(envs_jax.make("hanoi", random_start=True).start)(jax.random.split(KEY, 999))
    positions = np.unique(worlds, axis=0).tolist()
    assert len(positions) == 26 and [2, 2, 2] not in positions


@pytest.mark.parametrize("disks", [1, 9, 2.5])
def test_the_number_of_disks_is_limited(disks):
    with pytest.raises(envs_jax.EnvError, match="disks must be from 2 to 8"):
        envs_jax.Hanoi(disks)


def test_the_guide_names_the_next_disk_and_its_target():
    env = envs_jax.make("hanoi")
    phrases, think = env.thought_sources()["guide"]
    think = jax.jit(think)
    thoughts = {
        rods: envs_jax.join_phrases(phrases, think(None, np.array(rods), 2, 0))
        for rods in ((0, 0, 0), (2, 0, 0), (1, 1, 0), (2, 2, 2))
    }
    assert list(thoughts.values()) == [
        "Disk 1 needs to get to C.",
        "Disk 2 needs to get to B.",
        "Disk 3 needs to get to C.",
        "The tower is done.",
    ]


@pytest.mark.parametrize("disks", [np.uint8(8), np.float32(8)])
def test_the_number_of_disks_may_be_a_numpy_number(disks):
    env = envs_jax.Hanoi(disks)
    assert (env.time_limit, len(env.situations)) == (1022, 3**8)
