"""A world in which a small LLM's knowledge can help: it asks for the continents of cities."""

import jax
import jax.numpy as jnp
from jax import Array

import envs_jax

CITIES = {
    "Africa": ("Accra", "Dakar", "Durban", "Kampala", "Luanda", "Lusaka", "Mombasa", "Tunis"),
    "America": ("Calgary", "Cusco", "Havana", "La Paz", "Managua", "Omaha", "Quito", "Recife"),
    "Asia": ("Almaty", "Busan", "Cebu", "Dhaka", "Hanoi", "Lahore", "Muscat", "Pune"),
    "Europe": ("Bergen", "Bilbao", "Brno", "Ghent", "Graz", "Porto", "Riga", "Turku"),
}
CITY_COUNT, PARCEL_COUNT = 8, 3  # Of each continent, and of an episode.


class Parcels(envs_jax.Environment):
    """Send three parcels to their cities' continents. A wrong one loses.

    The world is the city and the number of parcels sent. There is no scripted thought source.
    """

    actions = tuple(CITIES)
    action_request = "Question: which continent should you choose?"
    questions = (
        "What is this city known for?",
        "In which country is this city?",
        "On which continent is this city?",
    )
    task = (
        "You sort parcels. Each is for a city, and you must send it to the continent of that city: "
        "Africa, America, Asia or Europe."
    )
    situations = tuple(f"The parcel is for {city}." for row in CITIES.values() for city in row)
    phrases = (situations,)
    time_limit = PARCEL_COUNT

    def __init__(self) -> None:
        self.expert_action = lambda world: world[0] // CITY_COUNT

    def start(self, key: Array) -> Array:
        return jnp.array([jax.random.randint(key, (), 0, len(self.situations)), 0])

    def transition(self, key: Array, world: Array, action: Array) -> envs_jax.Outcome:
        is_right = action == world[0] // CITY_COUNT
        success = is_right & (world[1] + 1 == PARCEL_COUNT)
        world = self.start(key).at[1].set(world[1] + 1)
        return envs_jax.Outcome(world, is_right / PARCEL_COUNT, success | ~is_right, success)

    def describe(self, world: Array) -> Array:
        return world[:1]

    def situation(self, world: Array) -> Array:
        return world[0]
