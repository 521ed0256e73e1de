"""Overcooked's expert, which follows subgoals and shortest paths, and its thought sources.

The subgoal depends only on what the agent observes, so the guide may name it too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from envs_jax.phrases import Answer, ThoughtSource, thoughts_by_question
from envs_jax.tasks import grids
from envs_jax.tasks.overcooked import rules
from envs_jax.tasks.overcooked.kitchen import ACTIONS, Kitchen
from envs_jax.tasks.overcooked.rules import CHOP_COUNT, HELD, PLATED, KitchenState, get_occupancy

CHOP, FILL = "How do I chop the {}?", "How do I fill the plate?"
DELIVER, TIDY, NEXT = "How do I deliver?", "How do I tidy up?", "What comes next?"


class Subgoal(NamedTuple):
    """A `text`, its `question`, whether it `is_active` `[]`, and the `stations` `[S]` for it."""

    text: str
    question: str
    is_active: Array
    stations: Array | np.ndarray


def list_questions(kitchen: Kitchen) -> tuple[str, ...]:
    return *map(CHOP.format, kitchen.get_foods(kitchen.recipe)), FILL, DELIVER, TIDY, NEXT


def list_subgoals(kitchen: Kitchen, world: KitchenState) -> list[Subgoal]:
    """Returns the subgoals by priority. One is always active, and it never undoes another."""

    def get_stations(foods: Array) -> Array:
        return get_occupancy(kitchen, jnp.where(foods, locations, HELD))

    locations, plate = world.places[:-1], get_occupancy(kitchen, world.places[-1:])
    free = ~get_occupancy(kitchen, world.places)
    boards = free & kitchen.is_board
    held, plated, has_plate = locations == HELD, locations == PLATED, world.places[-1] == HELD
    is_holding = held.any() | has_plate
    raw = (world.chops < CHOP_COUNT) & kitchen.recipe
    ready = (world.chops == CHOP_COUNT) & kitchen.recipe & ~plated
    is_wrong, is_complete = jnp.any(plated & ~kitchen.recipe), jnp.all(plated == kitchen.recipe)

    def list_chop_steps(text: str, active: Array, stations: Array | None = None) -> list[Subgoal]:
        """Returns a subgoal for each recipe food: at `stations`, or else where the food is."""
        return [
            Subgoal(
                text.format(name),
                CHOP.format(name),
                active[food],
                get_occupancy(kitchen, locations[food, None]) if stations is None else stations,
            )
            for food, name in enumerate(kitchen.get_foods())
            if kitchen.recipe[food]
        ]

    return [
        # While holding an item.
        Subgoal("Hand the wrong dish in.", TIDY, has_plate & is_wrong, kitchen.is_delivery),
        Subgoal("Deliver the dish.", DELIVER, has_plate & is_complete, kitchen.is_delivery),
        Subgoal("Plate the chopped food.", FILL, has_plate & ready.any(), get_stations(ready)),
        Subgoal("Take it to the plate.", FILL, jnp.any(held & ready) & ~is_wrong, plate),
        *list_chop_steps("Take the {} to a board.", held & raw & boards.any(), boards),
        Subgoal("Put it on a counter.", TIDY, is_holding, free & kitchen.is_counter),
        # With empty hands.
        Subgoal("Fetch the wrong dish.", TIDY, is_wrong, plate),
        Subgoal("Fetch the dish.", DELIVER, is_complete, plate),
        *list_chop_steps("Chop the {}.", raw & rules.is_on_board(kitchen, locations)),
        Subgoal("Fetch the chopped food.", FILL, ready.any(), get_stations(ready)),
        *list_chop_steps("Fetch the {}.", raw & boards.any()),
        Subgoal("Clear a board.", TIDY, jnp.bool(True), kitchen.is_board),
    ]


class Plan(NamedTuple):
    """The index `[]` of the first active `subgoal`, and the path to its nearest station.

    The path is its first `action` `[]`, and the station's index `[]` in `grids.DIRECTIONS`.
    """

    subgoal: Array
    action: Array
    direction: Array


def make_plan(kitchen: Kitchen, world: KitchenState) -> Plan:
    subgoals = list_subgoals(kitchen, world)
    index = jnp.stack([subgoal.is_active for subgoal in subgoals]).argmax()
    stations = jnp.stack([subgoal.stations for subgoal in subgoals])[index]
    station = jnp.where(stations, jnp.asarray(kitchen.distances)[world.cook], jnp.inf).argmin()
    direction = grids.get_direction(world.cook, jnp.take(kitchen.stations, station), kitchen.width)
    return Plan(index, jnp.asarray(kitchen.first_actions)[world.cook, station], direction)


def build_thought_sources(kitchen: Kitchen) -> dict[str, ThoughtSource]:
    """Returns sources in which only the active subgoal's question has an informative answer."""
    labels: list[tuple[str, str]] = []  # They are the same in every world.
    initial_world = functools.partial(rules.get_initial_state, kitchen)
    jax.eval_shape(lambda: labels.extend(s[:2] for s in list_subgoals(kitchen, initial_world())))
    texts, subgoal_questions = zip(*labels, strict=True)

    def build_source(hints: Sequence[str], select: Callable[[Plan], Array]) -> ThoughtSource:
        def build_answer(question: str) -> Answer:
            if question == NEXT:
                return texts, lambda plan: plan.subgoal
            is_relevant = np.array(subgoal_questions) == question
            choices = ["That is not due now.", *hints]
            return choices, lambda plan: jnp.take(is_relevant, plan.subgoal) * (1 + select(plan))

        by_plan = thoughts_by_question(*map(build_answer, list_questions(kitchen)))
        return by_plan.map_world(lambda world: make_plan(kitchen, world))

    directions = [f"The place is {direction}." for direction in grids.DIRECTIONS]
    return {
        "expert": build_source(grids.format_advice(ACTIONS[:-1]), lambda plan: plan.action),
        "guide": build_source(directions, lambda plan: plan.direction),
    }
