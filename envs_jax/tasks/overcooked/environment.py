"""Overcooked as an environment: its options, its texts and its rendering."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from envs_jax.environment import Environment, Outcome
from envs_jax.phrases import ThoughtSource
from envs_jax.rendering import AGENT_COLOR, GOAL_COLOR, WALL_COLOR, Grid, Tile
from envs_jax.tasks import grids
from envs_jax.tasks.overcooked import expert, rules
from envs_jax.tasks.overcooked.kitchen import ACTIONS, Kitchen
from envs_jax.tasks.overcooked.rules import CHOP_COUNT, HELD, PLATED, KitchenState

CHOP_STAGES = ("raw", "cut once", "cut twice", "chopped")
STAGES = ("raw", "raw, in your hands", "on a board", "chopped", "chopped, in your hands", "plated")
COLORS = {"T": "#c8453b", "L": "#4c9a2a", "O": "#b9821a", "P": "#8a94a3"}
STATIONS = {"B": Tile("B", "#7a5630", "#c9a36b"), "D": Tile("D", "#1f6b40", GOAL_COLOR)}


class Overcooked(Environment):
    """Chop the recipe's foods, put them on the plate, and deliver it.

    Observation: where the cook and each item are, and how far each food is chopped.
    Actions: right, down, left, up, stay. Walking into a counter uses it.
    Reward: 1 for the right dish; -0.1 for any other delivery; 0.2, once an episode, for chopping
      each food of the recipe; and -0.001 for every step.
    End: when the right dish is delivered (success).

    Args:
      layout: `tomato`, `salad`, `large`, rows (a list, or separated by `/`), or a file.
      recipe: the foods of the dish, such as `tomato,onion`.
      time_limit: the maximum number of steps in an episode.
    """

    actions = ACTIONS
    version, compatible_versions = 2, (1,)
    action_request = grids.DIRECTION_REQUEST

    def __init__(
        self,
        layout: str | list[str] = "tomato",
        recipe: str | list[str] = "tomato",
        time_limit: int = 100,
    ) -> None:
        self.kitchen = kitchen = Kitchen(layout, recipe)
        self.time_limit = time_limit
        self.questions = expert.list_questions(kitchen)
        self.expert_action = lambda world: expert.make_plan(kitchen, world).action

        def format_cell(cell: int) -> str:
            return "at row {}, column {}".format(*divmod(cell, kitchen.width))

        locations = [*(f"{format_cell(cell)}." for cell in kitchen.stations), "in your hands."]
        slots = [[f"You are {format_cell(cell)}." for cell in kitchen.floor]]
        for name in kitchen.get_foods():
            stages = [f"The {name} is {stage}" for stage in CHOP_STAGES]
            slots += [stages, [*locations, "on the plate."]]
        self.phrases = *slots, [f"The plate is {location}" for location in locations]
        self._floor_indices = kitchen.floor.searchsorted(np.arange(len(kitchen.next_cells)))
        self.situations, self._situation_indices = _list_situations(kitchen.get_foods())

        boards = " and ".join(map(format_cell, kitchen.stations[kitchen.is_board]))
        deliveries = " and ".join(map(format_cell, kitchen.stations[kitchen.is_delivery]))
        self.task = (
            f"Deliver a plate with chopped {' and '.join(kitchen.get_foods(kitchen.recipe))} and "
            "nothing else. You can go right, down, left or up, or stay. Walking into a counter "
            "uses it: you pick up what lies there, or put down what you hold. Put raw food on a "
            f"board, and walk into it {CHOP_COUNT} times with empty hands to chop it. Bring chopped"
            " food and the plate together, and carry the plate to the delivery counter. A wrong "
            f"delivery sends its items back. Boards: {boards}. Delivery: {deliveries}. From row 0 "
            f"at the top and column 0 on the left, the kitchen starts as {' '.join(kitchen.rows)}, "
            "where . is floor, @ is you, and all else is a counter."
        )

    def start(self, key: Array) -> KitchenState:
        return rules.get_initial_state(self.kitchen)

    def transition(self, key: Array, world: KitchenState, action: Array) -> Outcome:
        return rules.transition(self.kitchen, world, action)

    def describe(self, world: KitchenState) -> Array:
        count = len(self.kitchen.stations)
        locations = jnp.where(world.places >= 0, world.places, count + HELD - world.places)
        foods = jnp.stack([world.chops, locations[:-1]], axis=1).ravel()
        return jnp.hstack([jnp.asarray(self._floor_indices)[world.cook], foods, locations[-1]])

    def situation(self, world: KitchenState) -> Array:
        locations = world.places[:-1]
        held, on_board = locations == HELD, rules.is_on_board(self.kitchen, locations)
        stages = jnp.where(world.chops < CHOP_COUNT, held + 2 * on_board, 3 + held)
        stages = jnp.where(locations == PLATED, 5, stages)
        has_plate = (world.places[-1] == HELD).astype(jnp.int32)
        return jnp.asarray(self._situation_indices)[*stages, has_plate]

    def thought_sources(self) -> dict[str, ThoughtSource]:
        return expert.build_thought_sources(self.kitchen)

    def draw(self, world: KitchenState) -> Grid:
        """Shows chopped food in lower case, after the plate or the cook that holds it."""
        kitchen = self.kitchen
        tiles = [
            Tile(".") if letter in ".@" else STATIONS.get(letter, Tile("#", ground=WALL_COLOR))
            for letter in "".join(kitchen.rows)
        ]
        foods = zip(kitchen.items[:-1], world.chops, strict=True)
        texts = [letter.lower() if chops == CHOP_COUNT else letter for letter, chops in foods]
        texts.append("P" + "".join(itertools.compress(texts, world.places[:-1] == PLATED)))
        held_text = "".join(itertools.compress(texts, world.places == HELD))
        tiles[world.cook] = Tile(f"@{held_text}", AGENT_COLOR)
        for letter, text, location in zip(kitchen.items, texts, world.places, strict=True):
            if location >= 0:
                cell = kitchen.stations[location]
                tiles[cell] = Tile(text, COLORS[letter], tiles[cell].ground)
        return grids.split_rows(tiles, kitchen.width)

    def pinned_options(self) -> dict[str, Any]:
        return {"layout": "/".join(self.kitchen.rows)}

    def variation(self, generator: np.random.Generator) -> dict[str, Any]:
        letters = np.array(list("".join(self.kitchen.rows)))
        for cells in (self.kitchen.stations, self.kitchen.floor):
            letters[cells] = generator.permutation(letters[cells])
        return {"layout": "/".join(map("".join, letters.reshape(-1, self.kitchen.width)))}


def _list_situations(foods: list[str]) -> tuple[list[str], np.ndarray]:
    """Returns the texts, and their indices by each food's stage and whether the plate is held."""
    texts: list[str] = []
    indices = np.full((*[len(STAGES)] * len(foods), 2), -1)
    for *stages, has_plate in np.ndindex(indices.shape):
        parts = [f"The {food} is {STAGES[s]}." for food, s in zip(foods, stages, strict=True)]
        parts.append(f"The plate is {'in your hands' if has_plate else 'on a counter'}.")
        if sum("hands" in part for part in parts) <= 1:
            indices[*stages, has_plate] = len(texts)
            texts.append(" ".join(parts))
    return texts, indices
