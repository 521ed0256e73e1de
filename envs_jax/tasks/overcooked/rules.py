"""The rules of Overcooked, after the primitive actions of gym-macro-overcooked."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from envs_jax.environment import Outcome
from envs_jax.tasks.overcooked.kitchen import Kitchen

HELD, PLATED = -2, -3  # Locations other than stations. -1 means that an action uses no station.
CHOP_COUNT = 3
SUCCESS_REWARD, FAILURE_REWARD, CHOP_REWARD, STEP_REWARD = 1.0, -0.1, 0.2, -0.001


class KitchenState(NamedTuple):
    """The state of a kitchen with F foods.

    Attributes:
      cook: `[]` the cook's cell.
      places: `[F + 1]` each item's station, or `HELD` or `PLATED`. The plate is last.
      chops: `[F]` the number of chops of each food.
      paid: `[F]` whether chopping it has been rewarded. The agent doesn't observe this.
    """

    cook: Array
    places: Array
    chops: Array
    paid: Array


def get_initial_state(kitchen: Kitchen) -> KitchenState:
    cook, locations = jnp.int32(kitchen.start_cell), jnp.asarray(kitchen.home_stations)
    chops = jnp.zeros(len(kitchen.recipe), jnp.int32)
    return KitchenState(cook, locations, chops, paid=jnp.zeros_like(chops, bool))


def transition(kitchen: Kitchen, world: KitchenState, action: Array) -> Outcome:
    station = jnp.asarray(kitchen.target_stations)[world.cook, action]
    at_board = jnp.asarray(np.append(kitchen.is_board, False))[station]
    at_delivery = jnp.asarray(np.append(kitchen.is_delivery, False))[station]
    held, at_station = world.places == HELD, world.places == station
    raw = jnp.append(world.chops < CHOP_COUNT, False)
    chopped = jnp.append(world.chops == CHOP_COUNT, False)

    # Each event is a mask over the items.
    chop = at_station & raw & at_board & ~held.any()
    put = held & (station >= 0) & ~at_delivery & ~at_station.any()
    plate = chopped & ((held & at_station[-1]) | (at_station & held[-1]))
    # A plate that is filled on a board is picked up. On a counter, it stays.
    take = at_station & ~chop & (~held.any() | (at_board & plate.any() & ~plate))
    deliver = at_delivery & (held | ((world.places == PLATED) & held[-1]))

    locations = jnp.where(put, station, jnp.where(plate, PLATED, world.places))
    locations = jnp.where(take, HELD, locations)
    chops = world.chops + chop[:-1]
    newly_paid = (chops == CHOP_COUNT) & kitchen.recipe & ~world.paid
    success = jnp.all(deliver == np.append(kitchen.recipe, True))
    returned = deliver & ~success
    next_world = KitchenState(
        cook=jnp.asarray(kitchen.next_cells)[world.cook, action],
        places=_return_items(kitchen, jnp.where(success & held, station, locations), returned),
        chops=jnp.where(returned[:-1], 0, chops),
        paid=world.paid | newly_paid,
    )
    reward = STEP_REWARD + CHOP_REWARD * newly_paid.any() + SUCCESS_REWARD * success
    return Outcome(next_world, reward + FAILURE_REWARD * returned.any(), success, success)


def get_occupancy(kitchen: Kitchen, locations: Array) -> Array:
    """Returns the mask `[S]` of the stations that occur in `locations`."""
    return jnp.any(locations[:, None] == np.arange(len(kitchen.stations)), axis=0)


def is_on_board(kitchen: Kitchen, locations: Array) -> Array:
    """Returns whether each of `locations` is a board."""
    return jnp.any(locations[:, None] == np.flatnonzero(kitchen.is_board), axis=1)


def _return_items(kitchen: Kitchen, locations: Array, items: Array) -> Array:
    """Moves `items` to their home stations if free, and the rest to the nearest free counter."""
    goes_home = items & ~jnp.any(locations[:, None] == kitchen.home_stations, axis=0)
    locations = jnp.where(goes_home, kitchen.home_stations, locations)
    counters = np.flatnonzero(kitchen.is_counter)
    for index, distances in enumerate(kitchen.home_distances):
        # There are as many candidates as items, so one is free. The first is the item's home.
        nearest = counters[np.argsort(distances[counters], kind="stable")][: len(locations)]
        location = locations[index]
        for counter in nearest[:0:-1]:
            location = jnp.where(jnp.any(locations == counter), location, counter)
        is_moved = (np.arange(len(locations)) == index) & items & ~goes_home
        locations = jnp.where(is_moved, location, locations)
    return locations
