"""Small worlds that test the prompt objective and the action policy's history."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import envs_jax
from envs_jax import Outcome, ThoughtSource, thought_table, thoughts_by_question

DIRECTIONS = "left", "down", "right", "up"
ADVICE = [f"You should go {direction}." for direction in DIRECTIONS]


class MisleadingLake(envs_jax.FrozenLake):
    """Frozen Lake, where each of four advisers firmly names a move that is not on a best path."""

    questions = tuple(f"What does {name} say?" for name in ("Ada", "Ben", "Cleo", "Dev"))

    def thought_sources(self) -> dict[str, ThoughtSource]:
        is_wrong = self._distances[self._next_cells] >= self._distances[:, None]
        generator = np.random.default_rng(0)
        moves = [generator.choice(np.flatnonzero(row), len(self.questions)) for row in is_wrong]
        return {"wrong": thought_table([[ADVICE[m] for m in row] for row in moves], self.situation)}


class KeyDoorState(NamedTuple):
    cell: Array
    has_key: Array


class MisleadingKeyDoor(envs_jax.Environment):
    """Take the key in cell 0, then open the door in the last cell.

    The one right adviser words its advice unlike the request, so the untrained model follows it
    weakly. Two advisers repeat the request's words, and are always wrong.
    """

    actions = ("left", "right", "take", "open")
    action_request = "Question: what should you do?"
    questions = ("Where is the key?", "What does Ada say?", "What is best?", "What does Ben say?")
    time_limit = 20

    def __init__(self, length: int = 4) -> None:
        self.last = length - 1
        cells = [f"You are in cell {cell}." for cell in range(length)]
        self.phrases = cells, ["Your hands are empty.", "You hold the key."]
        self.expert_action = self._get_best_action

    def start(self, key: Array) -> KeyDoorState:
        return KeyDoorState(jax.random.randint(key, (), 0, self.last + 1), jnp.bool(False))

    def transition(self, key: Array, world: KeyDoorState, action: Array) -> Outcome:
        cell = jnp.clip(world.cell - (action == 0) + (action == 1), 0, self.last)
        has_key = world.has_key | ((action == 2) & (cell == 0))
        opened = has_key & (action == 3) & (cell == self.last)
        return Outcome(KeyDoorState(cell, has_key), opened, opened, opened)

    def describe(self, world: KeyDoorState) -> Array:
        return jnp.array([world.cell, world.has_key])

    def thought_sources(self) -> dict[str, ThoughtSource]:
        firm = [f"What you should do is {action}. Do {action}." for action in self.actions]
        weak = [f"You should choose {action}." for action in self.actions]
        source = thoughts_by_question(
            (["It is in cell 0.", "You have it."], lambda world: world.has_key),
            (firm, lambda world: self._get_best_action(world) ^ 1),
            (weak, self._get_best_action),
            (firm, lambda world: self._get_best_action(world) ^ 2),
        )
        return {"mixed": source}

    def _get_best_action(self, world: KeyDoorState) -> Array:
        to_key, to_door = jnp.where(world.cell == 0, 2, 0), jnp.where(world.cell == self.last, 3, 1)
        return jnp.where(world.has_key, to_door, to_key)


class Trail(envs_jax.Environment):
    """Take the right turn at eight forks, two in each of four regions. A wrong turn loses.

    Each right turn pays, and the route never changes, so it can be learned without thoughts. Each
    region has a guide. Outside it, the guide has no advice, or with the source `bluffing`, names a
    wrong turn just as firmly.
    """

    actions = DIRECTIONS
    action_request = "Question: which direction should you go?"
    regions = "forest", "desert", "swamp", "valley"
    questions = tuple(f"What does the {region} guide say?" for region in regions)
    route = np.array([2, 1, 0, 3, 1, 2, 3, 0, 0])  # The last is for the end of the trail.
    time_limit = 8

    def __init__(self) -> None:
        forks = [f"You are at fork {n + 1} in the {self.regions[n // 2]}." for n in range(8)]
        self.situations = [*forks, "You have arrived."]
        self.phrases = (self.situations,)
        self.expert_action = lambda world: jnp.asarray(self.route)[world]

    def start(self, key: Array) -> Array:
        return jnp.int32(0)

    def transition(self, key: Array, world: Array, action: Array) -> Outcome:
        is_right = action == jnp.asarray(self.route)[world]
        fork = jnp.minimum(world + is_right, 8)
        return Outcome(fork, is_right / 8, ~is_right | (fork == 8), fork == 8)

    def describe(self, world: Array) -> Array:
        return world[None]

    def situation(self, world: Array) -> Array:
        return world

    def thought_sources(self) -> dict[str, ThoughtSource]:
        def get_thought(fork: int, guide: int, bluffs: bool) -> str:
            offset = (guide - fork // 2) % 4
            advice = ADVICE[(self.route[fork] + offset) % 4]
            return advice if bluffs or not offset else "I have never been there."

        return {
            name: thought_table(
                [[get_thought(f, g, name == "bluffing") for g in range(4)] for f in range(9)],
                self.situation,
            )
            for name in ("honest", "bluffing")
        }


class CorridorState(NamedTuple):
    step: Array
    side: Array


class MemoryCorridor(envs_jax.Environment):
    """A sign shows the exit's side, and two steps later the agent must turn to it."""

    actions = ("left", "right")
    action_request = "Question: which direction should you go?"
    phrases = (
        ["A red sign hangs here.", "A blue sign hangs here.", "It is dark.", "The corridor forks."],
    )
    time_limit = 3

    def start(self, key: Array) -> CorridorState:
        return CorridorState(jnp.int32(0), jax.random.randint(key, (), 0, 2))

    def transition(self, key: Array, world: CorridorState, action: Array) -> Outcome:
        success = (world.step == 2) & (action == world.side)
        return Outcome(world._replace(step=world.step + 1), success, world.step == 2, success)

    def describe(self, world: CorridorState) -> Array:
        return jnp.where(world.step == 0, world.side, jnp.minimum(world.step + 1, 3))[None]
