"""BabyAI-Text (Carta et al., 2023) as a text environment."""

from typing import Literal

import jax.numpy as jnp
from jax import Array

from envs_jax.environment import Outcome
from envs_jax.levels import DEFAULT_LEVEL_COUNT, LevelEnvironment
from envs_jax.phrases import Answer, ThoughtSource, thoughts_by_question
from envs_jax.rendering import DARK_COLOR, WALL_COLOR, Grid, Tile
from envs_jax.tasks import grids, wording
from envs_jax.tasks.babyai import expert, generator, rules, view
from envs_jax.tasks.babyai.rules import Level, Mission, World

Task = Literal["goto", "pickup", "putnext", "open", "sequence", "mixed"]
SINGLE_MISSIONS: dict[Task, tuple[Mission, ...]] = {
    "goto": (Mission.GO_TO,) * 2,
    "pickup": (Mission.PICK_UP,) * 2,
    "putnext": (Mission.PUT_NEXT,) * 2,
    "open": (Mission.OPEN,) * 2,
    "sequence": (Mission.THEN, Mission.AFTER),
}
MISSIONS = SINGLE_MISSIONS.copy()
MISSIONS["mixed"] = sum(SINGLE_MISSIONS.values(), ())
TILE_COLORS = "#d03a3a", "#2e9158", "#2563c9", "#8a44c4", "#b8930b", "#7b8491"  # By color.
NO_PATH = "There is no way."


class BabyAI(LevelEnvironment):
    """Follow an instruction in a room of keys, balls and boxes, which is new in each episode.

    Observation: the mission, what the agent carries, and the walls and objects that it sees.
    Actions: turn left, turn right, go forward, pick up, drop, toggle.
    Reward: 1 - 0.9 steps / limit on success.
    End: on success. The limit is 64 steps for `goto` and `pickup`, and otherwise 128.
    """

    actions = rules.ACTIONS
    phrases = view.PHRASES
    action_request = "Question: what should you do?"
    questions = (
        "What do you need next?",
        "Is the way ahead free?",
        "Which action is best?",
        "How far is it?",
    )
    task = (
        "Complete the mission in a room with keys, balls and boxes. You see only what is ahead of "
        "you, and can turn left, turn right, go forward, or pick up, drop or toggle what is 1 "
        "ahead. You carry one object at most. To go to an object, stand next to it and face it. "
        "To open a door, toggle it while you carry a key of its color."
    )
    default_action_history = 2

    def __init__(
        self,
        task: Task = "goto",
        time_limit: int | None = None,
        level_count: int = DEFAULT_LEVEL_COUNT,
    ) -> None:
        super().__init__(level_count=level_count)
        self._missions, self._fixed_limit = MISSIONS[task], time_limit
        navigation_count = 1 if max(self._missions) <= Mission.PICK_UP else 2
        default_limit = navigation_count * rules.STEPS_PER_NAVIGATION
        self.time_limit = default_limit if time_limit is None else time_limit
        self.expert_action = lambda world: expert.plan_subgoal(world).action

    def generate_level(self, key: Array) -> Level:
        return generator.generate_level(key, self._missions)

    def is_valid_level(self, level: Level) -> Array:
        return level.mission != generator.INVALID

    def is_test_only(self, level: Level) -> Array:
        return generator.is_test_only(level)

    def start(self, key: Array) -> World:
        level = super().start(key)
        return World(level, level.cells, jnp.bool(False), jnp.int32(0))

    def transition(self, key: Array, world: World, action: Array) -> Outcome:
        return rules.apply_action(world, action, self._get_step_limit(world))

    def is_out_of_time(self, world: World) -> Array:
        return world.steps >= self._get_step_limit(world)

    def describe(self, world: World) -> Array:
        return view.describe_view(world)

    def thought_sources(self) -> dict[str, ThoughtSource]:
        def find_nearest(world: World) -> tuple[Array, Array]:
            """Returns the distance to the nearest visible object of the subgoal, and its side."""
            ahead, right, is_visible = view.locate_objects(world.room)
            is_match = is_visible & (world.room.kinds == expert.select_subgoal(world).kind)
            distances = (ahead + jnp.abs(right)).astype(jnp.int32)
            keys = jnp.where(is_match, 3 * distances + 1 + jnp.sign(right), 2**10)
            distance, side = jnp.divmod(keys.min(), 3)
            return jnp.where(is_match.any(), distance, -1), jnp.where(is_match.any(), side, 3)

        def is_blocked(world: World) -> Array:
            front = rules.get_front_cell(world.room)
            return jnp.asarray(rules.WALLS)[front] | jnp.any(world.room.cells == front)

        need: Answer = (
            ["You need free hands.", *(f"You need a {name}." for name in rules.NAMES)],
            lambda world: expert.select_subgoal(world).kind + 1,
        )
        way = ["The way is free.", "The way is blocked."], is_blocked
        sides = "to your left", "straight ahead", "to your right", "not in sight"
        side: Answer = [f"What you need is {s}." for s in sides], lambda w: find_nearest(w)[1]
        visible_distance = wording.build_distance_answer(
            "It is at least {} away.", lambda world: find_nearest(world)[0], "You can't see it."
        )
        advice_texts = [f"You should {action}." for action in self.actions]
        advice = wording.build_advice_answer(advice_texts, expert.plan_subgoal, NO_PATH)
        distance = wording.build_distance_answer(
            "You reach it in {}.", lambda world: expert.plan_subgoal(world).distance, NO_PATH
        )
        return {
            "expert": thoughts_by_question(need, way, advice, distance),
            "guide": thoughts_by_question(need, way, side, visible_distance),
        }

    def draw(self, world: World) -> Grid:
        room = world.room
        tiles = [Tile("#", ground=WALL_COLOR) if is_wall else Tile(".") for is_wall in rules.WALLS]
        for cell, kind in zip(room.cells.tolist(), room.kinds.tolist(), strict=True):
            type_index, color = divmod(kind, len(rules.COLORS))
            if cell >= 0:  # Grey is `e`, and a ball is `O`.
                text = "rgbpye"[color] + "KOBD"[type_index]
                tiles[cell] = Tile(text, TILE_COLORS[color], tiles[cell].ground)
        tiles[room.agent] = Tile("@" + ">v<^"[room.direction], DARK_COLOR)
        return grids.split_rows(tiles, rules.SIZE)

    def _get_step_limit(self, world: World) -> Array:
        return jnp.asarray(self._fixed_limit or rules.get_step_limit(world.room.mission))
