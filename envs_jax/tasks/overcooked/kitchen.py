"""The constants of an episode: the layout, the recipe, and the paths between stations."""

import re
from collections.abc import Sequence

import numpy as np

from envs_jax.common.errors import EnvError
from envs_jax.tasks import grids

LAYOUTS = {
    "tomato": "##T##/B...#/D.@.P/#####",
    "salad": "#T#L#/B...#/D.@.P/#B###",
    "large": "#####T#/B...@.L/B.....O/D.....#/#.....#/#.....#/#####P#",
}
FOODS = {"T": "tomato", "L": "lettuce", "O": "onion"}
NAMES = FOODS | {"P": "plate", "B": "board", "D": "delivery counter"}
ACTIONS = ("right", "down", "left", "up", "stay")
MAX_SIDE = 16


class Kitchen:
    """A validated layout with F foods. Its S stations are the counters that the cook can reach.

    The items are the foods, in the order of `FOODS`, and then the plate.

    Attributes:
      rows: the layout.
      items: each item's letter.
      recipe: `[F]` whether each food belongs in the dish.
      start_cell: the cook's initial cell.
      floor: the cells that the cook can stand on.
      next_cells: `[cells, actions]` the cook's cell after each action.
      target_stations: `[cells, actions]` the station that each action uses, or -1.
      stations: `[S]` each station's cell.
      is_board, is_delivery, is_counter: `[S]` each station's type.
      home_stations: `[F + 1]` the station where each item starts.
      home_distances: `[F + 1, S]` the Manhattan distance from each item's home to each station.
      distances: `[cells, S]` the number of actions needed to use each station.
      first_actions: `[cells, S]` the first of them.
    """

    def __init__(self, layout: str | Sequence[str], recipe: str | Sequence[str]) -> None:
        self.rows = grids.read_rows("layout", layout, "#.@TLOBPD", LAYOUTS, MAX_SIDE)
        letters = np.array(list("".join(self.rows)))
        recipe_letters = _parse_recipe(recipe)
        self.items = [*(letter for letter in FOODS if letter in letters), "P"]
        self.recipe = np.isin(self.items[:-1], recipe_letters)
        grids.check_single_occurrence("layout", self.rows, "".join(["@", *self.items]))
        self.start_cell, self.width = int(np.argmax(letters == "@")), len(self.rows[0])

        cells = np.arange(len(letters))
        targets = grids.compute_neighbors(len(self.rows), self.width, ACTIONS)
        is_floor = np.isin(letters, [".", "@"])
        self.next_cells = np.where(is_floor[targets], targets, cells[:, None])
        transitions = np.where(is_floor[:, None], targets, cells[:, None])
        distances, actions = grids.compute_shortest_paths(transitions, cells)
        reachable = np.isfinite(distances[self.start_cell])
        for letter in dict.fromkeys([*recipe_letters, *self.items, "B", "D"]):
            if letter not in letters[reachable]:
                cause = "the cook can't reach" if letter in letters else "it lacks"
                raise EnvError(f"The layout can't be used: {cause} the {NAMES[letter]} ({letter}).")

        self.floor = cells[reachable & is_floor]
        self.stations = cells[reachable & ~is_floor]
        station_indices = self.stations.searchsorted(targets)
        self.target_stations = np.where(np.isin(targets, self.stations), station_indices, -1)
        kinds = letters[self.stations]
        self.is_board, self.is_delivery = kinds == "B", kinds == "D"
        self.is_counter = ~(self.is_board | self.is_delivery)
        self.home_stations = np.array([np.argmax(kinds == letter) for letter in self.items])
        coordinates = np.stack(np.divmod(self.stations, self.width), axis=1)
        self.home_distances = np.abs(coordinates[self.home_stations, None] - coordinates).sum(
            axis=2
        )
        self.distances, self.first_actions = distances[:, self.stations], actions[:, self.stations]

    def get_foods(self, mask: np.ndarray | bool = True) -> list[str]:
        """Returns the names of the foods in `mask` `[F]`."""
        letters = np.array(self.items[:-1])[np.ones_like(self.recipe) & mask]
        return [FOODS[letter] for letter in letters]


def _parse_recipe(recipe: str | Sequence[str]) -> list[str]:
    text = recipe if isinstance(recipe, str) else ",".join(recipe)
    names = re.findall(r"[^\s,+]+", text.lower())
    if not names or not set(names) <= set(FOODS.values()):
        raise EnvError(
            f"recipe must be one or more of {', '.join(FOODS.values())}, not {recipe!r}."
        )
    return [letter for letter, name in FOODS.items() if name in names]
