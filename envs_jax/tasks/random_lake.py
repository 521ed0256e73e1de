"""Frozen Lake with a new map in each episode."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from envs_jax.common.errors import EnvError
from envs_jax.environment import Outcome
from envs_jax.levels import DEFAULT_LEVEL_COUNT, LevelEnvironment, LevelError
from envs_jax.phrases import Answer, ThoughtSource, thoughts_by_question
from envs_jax.rendering import AGENT_COLOR, Grid, Tile
from envs_jax.sampling import sample_index
from envs_jax.tasks import grids, wording
from envs_jax.tasks.frozen_lake import EXPERT_DISCOUNT, ICE_COLOR, TILES, FrozenLake
from envs_jax.tasks.search import Plan, search_backwards

MAX_SIZE = 16
CELL_WORDS = "snow", "hole", "goal", "you"  # Each is one token of T5, unlike "ice".
ROW_SEPARATORS = r'[\s,;"]'
NO_PATH = "The goal is cut off."


class LakeWorld(NamedTuple):
    """The mask `holes` `[cells]`, and the cells `[]` of the `goal` and the `agent`."""

    holes: Array
    goal: Array
    agent: Array


class RandomLake(LevelEnvironment):
    """Cross a lake whose holes, start and goal are new in each episode.

    Observation: the whole map. With `relative`, the goal's offset and adjacent holes come first.
    Actions: left, down, right, up. With `slippery`, two moves in three go sideways.
    Reward: 1 at the goal.
    End: at the goal or in a hole.
    """

    actions = FrozenLake.actions
    action_request = grids.DIRECTION_REQUEST
    questions = FrozenLake.questions

    def __init__(
        self,
        size: int = 4,
        hole_probability: float = 0.1,
        slippery: bool = False,
        observation: wording.Observation = "relative",
        time_limit: int = 10,
        levels: str | None = None,
        level_count: int = DEFAULT_LEVEL_COUNT,
    ) -> None:
        if not 2 <= size <= MAX_SIZE:
            raise EnvError(f"size must be from 2 to {MAX_SIZE}, not {size}.")
        if not 0 <= hole_probability < 1:
            raise EnvError(f"hole_probability must be from 0 to below 1, not {hole_probability}.")
        self._shape = None if levels is not None else (size, size)
        super().__init__(levels, level_count)
        self._height, self._width = self._shape or (size, size)
        self.hole_probability, self.slippery = hole_probability, slippery
        self.observation, self.time_limit = observation, time_limit
        self._neighbors = grids.compute_neighbors(self._height, self._width, self.actions)
        self.phrases = wording.list_map_slots(CELL_WORDS, self._height, self._width)
        if observation == "relative":
            self.phrases = [
                wording.list_offsets("The goal is {}.", self._height, self._width),
                wording.list_subsets("Holes next to you: {}. Map:", self.actions),
                *self.phrases,
            ]
        self.task = (
            "Cross a frozen lake to the goal. Snow is safe, and stepping into a hole loses. The "
            "map lists the rows from the top, each from the left. Go left, down, right or up."
        ) + slippery * " The lake is slippery: two moves in three go sideways, to either side."
        self.expert_action = self._plan_slippery_action if slippery else self._plan_action

    def generate_level(self, key: Array) -> LakeWorld:
        hole_key, goal_key, agent_key = jax.random.split(key, 3)
        count = len(self._neighbors)
        goal = sample_index(goal_key, count)
        agent = (goal + 1 + sample_index(agent_key, count - 1)) % count
        holes = jax.random.bernoulli(hole_key, self.hole_probability, (count,))
        return LakeWorld(holes.at[goal].set(False).at[agent].set(False), goal, agent)

    def is_valid_level(self, level: LakeWorld) -> Array:
        return self._solve(level).distance > 0

    def is_row(self, line: str) -> bool:
        """A row has only cells, but for one mistyped letter. Other lines are titles or comments."""
        letters = re.sub(ROW_SEPARATORS, "", line.upper())
        other_count = len(re.sub("[SFHG]", "", letters))
        return line.strip()[:1] not in ";#" and other_count <= min(1, len(letters) - 2)

    def parse_level(self, rows: list[str]) -> LakeWorld:
        rows = [re.sub(ROW_SEPARATORS, "", row.upper()) for row in rows]
        for index, row in enumerate(rows):
            if invalid := re.search("[^SFHG]", row):
                raise LevelError(f"{invalid[0]!r} is not one of the cells S, F, H, G.", index)
            if len(row) != len(rows[0]):
                raise LevelError(f"The row has {len(row)} cells, not {len(rows[0])}.", index)
        shape = len(rows), len(rows[0])
        if max(shape) > MAX_SIZE:
            raise LevelError(f"A map may have at most {MAX_SIZE} rows and {MAX_SIZE} columns.")
        self._shape = self._shape or shape
        if shape != self._shape:
            raise LevelError(f"The map has the shape {shape}, but the first has {self._shape}.")
        grids.check_single_occurrence("map", rows, "SG")
        cells = np.array(list("".join(rows)))
        goal, agent = (np.int32(np.argmax(cells == letter)) for letter in "GS")
        if not grids.find_reachable((cells != "H").reshape(shape), int(agent)).flat[goal]:
            raise LevelError("The map can't be solved: there is no path from S to G.")
        return LakeWorld(cells == "H", goal, agent)  # type: ignore[arg-type]

    def transition(self, key: Array, world: LakeWorld, action: Array) -> Outcome:
        if self.slippery:
            action = (action + sample_index(key, 3) - 1) % 4
        agent = jnp.asarray(self._neighbors)[world.agent, action]
        success = agent == world.goal
        return Outcome(world._replace(agent=agent), success, success | world.holes[agent], success)

    def describe(self, world: LakeWorld) -> Array:
        cells = jnp.arange(len(self._neighbors))
        words = jnp.select([cells == world.agent, cells == world.goal], [3, 2], 1 * world.holes)
        if self.observation == "grid":
            return words
        offset = wording.index_offset(world.agent, world.goal, self._height, self._width)
        return jnp.hstack([offset, wording.index_subset(self._find_adjacent_holes(world)), words])

    def thought_sources(self) -> dict[str, ThoughtSource]:
        def find_safe_moves(world: LakeWorld) -> Array:
            moves = jnp.asarray(self._neighbors)[world.agent] != world.agent
            return wording.index_subset(moves & ~self._find_adjacent_holes(world))

        direction: Answer = (
            [f"It is {text}." for text in grids.DIRECTIONS],
            lambda world: grids.get_direction(world.agent, world.goal, self._width),
        )
        holes: Answer = (
            ["No hole is near.", "A hole is near."],
            lambda world: self._find_adjacent_holes(world).any(),
        )
        safe_moves = wording.list_subsets("The safe ways: {}.", self.actions), find_safe_moves
        distance = wording.build_distance_answer(
            "It is {} away.", lambda world: self._solve(world).distance, NO_PATH
        )
        lower_bound = wording.build_distance_answer(
            "It is at least {} away.",
            lambda world: wording.get_distance(world.agent, world.goal, self._width),
            NO_PATH,
        )
        plan = self._plan_slippery_action if self.slippery else self._plan_action
        advice = grids.format_advice(self.actions), plan
        return {
            "expert": thoughts_by_question(direction, holes, advice, distance),
            "guide": thoughts_by_question(direction, holes, safe_moves, lower_bound),
        }

    def draw(self, world: LakeWorld) -> Grid:
        tiles = [TILES["H"] if is_hole else Tile(".", ground=ICE_COLOR) for is_hole in world.holes]
        tiles[world.goal] = TILES["G"]
        tiles[world.agent] = Tile("@", AGENT_COLOR, tiles[world.agent].color or ICE_COLOR)
        return grids.split_rows(tiles, self._width)

    def _find_adjacent_holes(self, world: LakeWorld) -> Array:
        neighbors = jnp.asarray(self._neighbors)[world.agent]
        return world.holes[neighbors] & (neighbors != world.agent)

    def _solve(self, world: LakeWorld) -> Plan:
        def find_predecessors(reached: Array) -> list[Array]:
            return [reached[targets] & ~world.holes for targets in self._neighbors.T]

        goals = jnp.arange(len(self._neighbors)) == world.goal
        return search_backwards(goals, find_predecessors, world.agent)

    def _plan_action(self, world: LakeWorld) -> Array:
        return self._solve(world).action

    def _plan_slippery_action(self, world: LakeWorld) -> Array:
        """Runs value iteration, over a horizon that lets any path reach the goal."""
        is_goal = jnp.arange(len(self._neighbors)) == world.goal

        def update(_: Array, q_values: Array) -> Array:
            values = jnp.where(world.holes | is_goal, is_goal, EXPERT_DISCOUNT * q_values.max(1))
            moves = values[self._neighbors]
            return (jnp.roll(moves, 1, 1) + moves + jnp.roll(moves, -1, 1)) / 3

        q_values = jax.lax.fori_loop(0, len(is_goal), update, jnp.zeros(self._neighbors.shape))
        return q_values[world.agent].argmax()
