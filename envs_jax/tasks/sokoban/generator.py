"""Generates solvable rooms: it carves a floor, and pulls the boxes away from their targets.

The functions take uniform random integers, not keys: each use of a key adds to the compile time.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from envs_jax.sampling import sample_index
from envs_jax.tasks.sokoban.rules import Room, get_offsets
from envs_jax.tasks.wording import get_distance

CARVING_STEPS_PER_SIZE, TURN_PERCENT = 3.4, 35
SHAPES = np.array(  # The offsets, as rows and columns, of the cells that one step clears.
    [
        [(0, 0), (0, -1), (0, 1), (0, 0)],
        [(0, 0), (-1, 0), (1, 0), (0, 0)],
        [(0, 0), (0, -1), (1, 0), (0, 0)],
        [(0, 0), (0, -1), (1, -1), (1, 0)],
        [(0, 0), (0, 1), (1, 0), (0, 0)],
    ]
)
# Of the backward search. Less of it finds nearer boxes, and so makes the levels easier.
PULL_WALKS, PULL_STEPS_PER_SIZE, PULL_PERCENT = 6, 16, 95
WALK_PERCENT, EASY_WALK_PERCENT, MAX_WALK_STEPS = 50, 80, 3


def generate_room(key: Array, size: int, box_count: int) -> Room:
    """The room is invalid if a box is still on a target."""
    counts = [3 * int(CARVING_STEPS_PER_SIZE * size) + 2, size * size, 5 * MAX_WALK_STEPS]
    pull_shape = PULL_WALKS, PULL_STEPS_PER_SIZE * size * box_count
    draws = sample_index(key, 2**30, (sum(counts) + pull_shape[0] * pull_shape[1],))
    floor_draws, priorities, walk_draws, pull_draws = jnp.split(draws, np.cumsum(counts))
    walls = ~_carve_floor(floor_draws, size)
    cells = jax.lax.top_k(jnp.where(walls, -1, priorities), box_count + 1)[1]
    solved = Room(walls, cells[1:], cells[1:], cells[0])
    pull = jax.vmap(_pull_boxes, (0, None, None))
    boxes, players, distances = pull(pull_draws.reshape(pull_shape), solved, size)
    best = distances.argmax()
    room = Room(walls, jnp.sort(solved.targets), jnp.sort(boxes[best]), players[best])
    walk_percent = jnp.where(distances[best] == 1, EASY_WALK_PERCENT, WALK_PERCENT)
    return _walk_player(walk_draws.reshape(-1, 5), room, walk_percent, size)


def _carve_floor(draws: Array, size: int) -> Array:
    """Returns the mask `[cells]` that a random walk clears."""
    start, (turns, directions, shapes) = 1 + draws[:2] % (size - 1), draws[2:].reshape(3, -1)
    turn_counts = jnp.cumsum(turns % 100 < TURN_PERCENT) - (turns[0] % 100 < TURN_PERCENT)
    moves = jnp.array([(1, 0), (0, 1), (-1, 0), (0, -1)])[directions[turn_counts] % 4]

    def step(position: Array, move: Array) -> tuple[Array, Array]:
        position = jnp.clip(position + move, 1, size - 2)
        return position, position[0] * size + position[1]

    centers = jax.lax.scan(step, start, moves)[1]
    cells = centers[:, None] + jnp.asarray(SHAPES @ (size, 1))[shapes % len(SHAPES)]
    is_inside = np.pad(np.ones((size - 2, size - 2), bool), 1).ravel()
    return jnp.zeros(size * size, bool).at[cells].set(True) & is_inside


def _pull_boxes(draws: Array, solved: Room, size: int) -> tuple[Array, Array, Array]:
    """Plays backwards at random. Returns the boxes, the player and the distance of the farthest."""
    distances = get_distance(solved.targets[:, None], jnp.arange(size * size), size)

    def step(carry: tuple, draw: Array) -> tuple[tuple, None]:
        boxes, player, best = carry
        offsets = jnp.array(get_offsets(size))
        is_free = solved._replace(boxes=boxes).is_free(player + offsets)
        rank = jax.lax.rem(draw >> 8, jnp.maximum(is_free.sum(), 1))
        offset = jnp.sum(offsets * (is_free & (jnp.tri(4, k=-1, dtype=int) @ is_free == rank)))
        is_pulled = (draw & 255 < 256 * PULL_PERCENT // 100) & (boxes == player - offset)
        boxes, player = boxes + offset * is_pulled, player + offset
        covers_target = jnp.any(jnp.append(boxes, player)[:, None] == solved.targets)
        distance = distances[jnp.arange(len(boxes)), boxes].sum() * ~covers_target
        is_best = distance > best[-1]
        best = jax.tree.map(lambda *x: jnp.where(is_best, *x), (boxes, player, distance), best)
        return (boxes, player, best), None

    start = solved.boxes, solved.player
    return jax.lax.scan(step, (*start, (*start, jnp.int32(0))), draws)[0][-1]


def _walk_player(draws: Array, room: Room, first_percent: Array, size: int) -> Room:
    """Moves the player away from the box that it pulled last, never stepping back."""

    def step(carry: tuple, draws: Array) -> tuple[tuple, None]:
        player, previous, percent = carry
        cells = player + jnp.array(get_offsets(size))
        is_allowed = room.is_free(cells) & (cells != previous)
        is_walking = (draws[4] % 100 < percent) & is_allowed.any()
        cell = cells[jnp.argmax(jnp.where(is_allowed, draws[:4], -1))]
        return (jnp.where(is_walking, cell, player), player, WALK_PERCENT * is_walking), None

    carry = room.player, room.player, jnp.int32(first_percent)
    return room._replace(player=jax.lax.scan(step, carry, draws)[0][0])
