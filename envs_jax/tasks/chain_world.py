"""ChainWorld: a corridor with a prize at one end and a trap at the other."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from envs_jax.environment import Environment, Outcome
from envs_jax.phrases import ThoughtSource, thought_table
from envs_jax.rendering import AGENT_COLOR, DARK_COLOR, FLOOR_COLOR, GOAL_COLOR, Grid, Tile
from envs_jax.sampling import sample_index
from envs_jax.tasks import grids

LAST_CELL = 9
PRIZE_REWARD, TRAP_REWARD, STEP_REWARD = 100.0, -5.0, -1.0


class ChainState(NamedTuple):
    """The agent's `cell` `[]`, and the `side` `[]` of the prize: 0 for left and 1 for right."""

    cell: Array
    side: Array


class ChainWorld(Environment):
    """Walk to the end of the chain that holds the prize.

    Observation: the agent's cell and, unless `partial`, the prize's end.
    Actions: left, right.
    Reward: 100 at the prize, -5 at the other end, -1 for any other move.
    End: at the prize (success) or the other end.

    Args:
      partial: whether to hide which end has the prize.
      time_limit: the maximum number of steps in an episode.
    """

    actions = ("left", "right")
    action_request = grids.DIRECTION_REQUEST
    reward_scale = PRIZE_REWARD
    questions = (
        "Where is the prize?",
        "Which end is nearer?",
        "Which way is best?",
        "How far is it?",
    )

    def __init__(self, partial: bool = False, time_limit: int = 30) -> None:
        self.partial, self.time_limit, self.history = partial, time_limit, 2 if partial else 0
        cells = [f"You are at cell {cell}." for cell in range(LAST_CELL + 1)]
        sides = [f"The prize is at cell {end}." for end in (0, LAST_CELL)]
        self.phrases = (cells,) if partial else (cells, sides)
        self.situations = cells if partial else [f"{c} {side}" for c in cells for side in sides]
        self.expert_action = lambda world: world.side
        self.task = (
            f"Walk along a chain of cells, from 0 on the left to {LAST_CELL} on the right, by "
            f"going left or right. One end holds a prize of {PRIZE_REWARD:g}, and the other costs "
            f"{-TRAP_REWARD:g}. Either ends the walk. Any other move costs {-STEP_REWARD:g}."
        ) + partial * " You can't see which end holds the prize."

    def start(self, key: Array) -> ChainState:
        inner_cell, side = jnp.divmod(sample_index(key, 2 * (LAST_CELL - 1)), 2)
        return ChainState(inner_cell + 1, side)

    def transition(self, key: Array, world: ChainState, action: Array) -> Outcome:
        cell = jnp.clip(world.cell + jnp.where(action == 0, -1, 1), 0, LAST_CELL)
        terminated, success = (cell == 0) | (cell == LAST_CELL), cell == LAST_CELL * world.side
        reward = jnp.where(success, PRIZE_REWARD, jnp.where(terminated, TRAP_REWARD, STEP_REWARD))
        return Outcome(ChainState(cell, world.side), reward, terminated, success)

    def describe(self, world: ChainState) -> Array:
        return jnp.stack(world[: len(self.phrases)])

    def situation(self, world: ChainState) -> Array:
        return world.cell if self.partial else _get_state_index(world)

    def thought_sources(self) -> dict[str, ThoughtSource]:
        thoughts = [
            self._get_thoughts(cell, side) for cell in range(LAST_CELL + 1) for side in (0, 1)
        ]
        tables = zip(("expert", "guide"), zip(*thoughts, strict=True), strict=True)
        return {name: thought_table(table, _get_state_index) for name, table in tables}

    def draw(self, world: ChainState) -> Grid:
        tiles = [Tile("x", DARK_COLOR), *[Tile(".")] * (LAST_CELL - 1), Tile("x", DARK_COLOR)]
        tiles[LAST_CELL * world.side] = Tile("G", GOAL_COLOR)
        tiles[world.cell] = Tile("@", AGENT_COLOR, tiles[world.cell].color or FLOOR_COLOR)
        return [tiles]

    def _get_thoughts(self, cell: int, side: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Returns the expert's and the guide's answer to each question."""
        location = f"It is at cell {LAST_CELL * side}."
        nearer = f"Cell {0 if cell < LAST_CELL / 2 else LAST_CELL} is nearer."
        distance = f"It is {grids.format_count(abs(LAST_CELL * side - cell), 'step')} away."
        advice = grids.format_advice(self.actions)[side]
        fact = f"The prize is at the {self.actions[side]} end."
        if cell in (0, LAST_CELL):
            advice = fact = "The walk is over."
        expert = location, nearer, advice, distance
        if not self.partial:
            return expert, (location, nearer, fact, distance)
        minimum = grids.format_count(min(cell, LAST_CELL - cell), "step")
        guide = "It may be at either end.", nearer, "Each move has a cost.", f"At least {minimum}."
        return expert, guide


def _get_state_index(world: ChainState) -> Array:
    return 2 * world.cell + world.side
