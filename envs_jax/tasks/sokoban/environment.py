"""Sokoban as a text environment."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from envs_jax.common.errors import EnvError
from envs_jax.environment import Outcome
from envs_jax.levels import DEFAULT_LEVEL_COUNT, LevelEnvironment
from envs_jax.phrases import BLANK, Answer, ThoughtSource, thoughts_by_question
from envs_jax.rendering import AGENT_COLOR, FLOOR_COLOR, GOAL_COLOR, WALL_COLOR, Grid, Tile
from envs_jax.tasks import grids, wording
from envs_jax.tasks.search import Plan
from envs_jax.tasks.sokoban import rules, xsb
from envs_jax.tasks.sokoban.generator import generate_room
from envs_jax.tasks.sokoban.rules import Room

MIN_SIZE = 5
# By 2 * content + target, where the content is nothing, a box or the player. The last is a wall.
CELL_WORDS = "floor", "target", "box", "done", "you", "here", "wall"
CELL_LETTERS = " .$*@+#"
BOX_COLOR, TARGET_COLOR = "#b4701f", "#cdebd8"
SUMMARY = "The box is {}.", "From it, the target is {}.", "Walls next to it: {}."
PLAYER_WALLS = "Walls next to you: {}. Map:"
NO_SOLUTION = "The box is stuck."


class Sokoban(LevelEnvironment):
    """Push each box onto a target, in a room that is new in each episode.

    Observation: the map inside the border. With `relative`, the offsets of each box and of its
    nearest target come first, and the walls next to it and to the player.
    Actions: up, down, left, right. Walking into a box pushes it, if the cell behind it is free.
    Reward: -0.1 a step, +1 for a box pushed onto a target, -1 off it, and +10 when all are on one.
    End: when all boxes are on targets.
    """

    actions = rules.ACTIONS
    action_request = grids.DIRECTION_REQUEST
    questions = (
        "Where is the box?",
        "Where must the box go?",
        "Which way is best?",
        "How far is it?",
    )
    task = (
        "Push each box onto a target. You can go up, down, left or right, and push one box ahead "
        "of you, but never pull it. The map lists the rows from the top, each from the left, and "
        "walls surround it. A box on a target is written `done`, and you on a target `here`."
    )
    reward_scale = float(rules.SUCCESS_REWARD)

    def __init__(
        self,
        size: int = 6,
        boxes: int = 1,
        observation: wording.Observation = "relative",
        time_limit: int = 10,
        levels: str | None = None,
        level_count: int = DEFAULT_LEVEL_COUNT,
    ) -> None:
        if not MIN_SIZE <= size <= xsb.MAX_SIZE:
            raise EnvError(f"size must be from {MIN_SIZE} to {xsb.MAX_SIZE}, not {size}.")
        if not 1 <= boxes <= (max_boxes := min(xsb.MAX_BOXES, (size - 2) ** 2 // 4)):
            raise EnvError(f"With size={size}, boxes must be from 1 to {max_boxes}, not {boxes}.")
        super().__init__(levels, level_count)
        box_counts = set(map(xsb.count_boxes, self.fixed_levels)) or {boxes}
        shapes = [cells.shape for cells in self.fixed_levels] or [(size, size)]
        self._height, self._width = shape = tuple(np.max(shapes, axis=0).tolist())
        self._box_count = max(box_counts)
        sizes = self._height, self._width, self._box_count
        self.fixed_levels = [xsb.build_room(cells, *sizes) for cells in self.fixed_levels]
        self.observation, self.time_limit = observation, time_limit
        self.phrases = wording.list_map_slots(CELL_WORDS, self._height - 2, self._width - 2)
        if observation == "relative":
            box_slots = [wording.list_offsets(sentence, *shape) for sentence in SUMMARY[:2]]
            box_slots.append(wording.list_subsets(SUMMARY[2], self.actions))
            player_slot = wording.list_subsets(PLAYER_WALLS, self.actions)
            self.phrases = [*box_slots * self._box_count, player_slot, *self.phrases]
        if len(box_counts) == 1 and rules.count_solver_states(*sizes) <= rules.MAX_SOLVER_STATES:
            self.expert_action = lambda room: self._solve(room).action

    def generate_level(self, key: Array) -> Room:
        return generate_room(key, self._width, self._box_count)

    def is_valid_level(self, level: Room) -> Array:
        is_on_floor = ~level.walls[jnp.append(level.targets, level.player)]
        return is_on_floor.all() & ~level.find_placed_boxes().any()

    def is_row(self, line: str) -> bool:
        return xsb.is_row(line)

    def parse_level(self, rows: list[str]) -> np.ndarray:
        return xsb.parse_cells(rows)

    def transition(self, key: Array, world: Room, action: Array) -> Outcome:
        return rules.move_player(world, action, self._width)

    def describe(self, world: Room) -> Array:
        words = self._classify_cells(world)[1:-1, 1:-1].ravel()
        if self.observation == "grid":
            return words
        # The order of the boxes must not show which of them started where.
        boxes = jnp.sort(world.boxes) if self._box_count > 1 else world.boxes
        offsets, shape = jnp.array(rules.get_offsets(self._width)), (self._height, self._width)
        box_slots = [
            wording.index_offset(world.player, boxes, *shape),
            wording.index_offset(boxes, self._find_nearest_targets(world, boxes), *shape),
            wording.index_subset(world.walls[boxes[:, None] + offsets]),
        ]
        summary = jnp.where(boxes == rules.UNUSED_CELL, BLANK, jnp.stack(box_slots)).T.ravel()
        return jnp.hstack(
            [summary, wording.index_subset(world.walls[world.player + offsets]), words]
        )

    def thought_sources(self) -> dict[str, ThoughtSource]:
        def select_task(room: Room) -> tuple[Array, Array]:
            """Returns the first box that is not on a target, and its nearest target."""
            box = jnp.where(room.find_placed_boxes(), len(room.walls), room.boxes).min()
            box = jnp.where(box < len(room.walls), box, room.boxes.max())
            return box, self._find_nearest_targets(room, box)

        def select_side(room: Room) -> Array:
            rows, columns = wording.get_offset(*select_task(room), self._width)
            return jnp.where(jnp.abs(rows) >= jnp.abs(columns), rows > 0, 2 + (columns > 0))

        box: Answer = (
            [f"It is {text}." for text in grids.DIRECTIONS],
            lambda room: grids.get_direction(room.player, select_task(room)[0], self._width),
        )
        moves = "up and left", "up", "up and right", "left", "nowhere", "right", "down and left"
        target: Answer = (
            [f"The box must go {text}." for text in (*moves, "down", "down and right")],
            lambda room: grids.get_direction(*select_task(room), self._width),
        )
        sides = [f"Push it from {side}." for side in ("below", "above", "the right", "the left")]
        pushes = wording.build_distance_answer(
            "The box is {} from a target.",
            lambda room: wording.get_distance(*select_task(room), self._width),
            NO_SOLUTION,
        )
        guide = {"guide": thoughts_by_question(box, target, (sides, select_side), pushes)}
        if not self.expert_action:
            return guide
        advice = grids.format_advice(self.actions)
        advice_answer = wording.build_advice_answer(advice, self._solve, NO_SOLUTION)
        distance = wording.build_distance_answer(
            "It takes {}.", lambda room: self._solve(room).distance, NO_SOLUTION
        )
        return {"expert": thoughts_by_question(box, target, advice_answer, distance)} | guide

    def draw(self, world: Room) -> Grid:
        colors = None, GOAL_COLOR, BOX_COLOR, BOX_COLOR, AGENT_COLOR, AGENT_COLOR, None
        grounds = [FLOOR_COLOR, TARGET_COLOR] * 3 + [WALL_COLOR]
        tiles = list(map(Tile, CELL_LETTERS, colors, grounds))
        return [[tiles[index] for index in row] for row in self._classify_cells(world).tolist()]

    def _classify_cells(self, room: Room) -> Array:
        """Returns `[height, width]` indices into `CELL_WORDS`."""
        cells = np.arange(len(room.walls))
        boxes, targets = ((cells[:, None] == x).any(axis=1) for x in (room.boxes, room.targets))
        words = 4 * (cells == room.player) + 2 * boxes + targets
        return jnp.where(room.walls, len(CELL_WORDS) - 1, words).reshape(self._height, self._width)

    def _find_nearest_targets(self, room: Room, boxes: Array) -> Array:
        distances = wording.get_distance(boxes[..., None], room.targets, self._width)
        is_unused = room.targets == rules.UNUSED_CELL
        return room.targets[jnp.argmin(distances + len(room.walls) * is_unused, axis=-1)]

    def _solve(self, room: Room) -> Plan:
        return rules.solve_room(room, self._width)
