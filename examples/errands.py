"""A Gymnasium text environment: `bilevel train examples/errands.py:Errands`."""

from collections.abc import Callable
from typing import Any

import gymnasium

ROOMS = "kitchen", "garden", "cellar", "attic", "garage"
ITEMS = "key", "book", "lamp", "coin"


class Errands(gymnasium.Env[str, str]):
    """Find a thing in a house, and take it."""

    time_limit = 3
    task = "Find a thing in a house, and take it."
    action_request = "Question: what should you do?"
    questions = "How is the weather?", "What is best now?"

    def __init__(self, rooms: int = 4) -> None:
        self.rooms = ROOMS[:rooms]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)  # All randomness comes from `self.np_random`.
        self.item, self.room = self.np_random.choice(ITEMS), "hall"
        self.item_room = self.np_random.choice(self.rooms)
        return self.observe()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        success = action.startswith("take")
        self.room = self.room if success else action.split()[-1]
        observation, info = self.observe()
        return observation, float(success), success, False, info

    def observe(self) -> tuple[str, dict[str, Any]]:
        actions = [f"go to the {room}" for room in self.rooms if room != self.room]
        actions += [f"take the {self.item}"] * (self.room == self.item_room)
        return f"You want the {self.item}. You are in the {self.room}.", {"valid_actions": actions}

    def expert_action(self) -> str:
        has_arrived = self.room == self.item_room
        return f"take the {self.item}" if has_arrived else f"go to the {self.item_room}"

    def thought_sources(self) -> dict[str, Callable[[str], str]]:
        return {"hints": self.get_hint}

    def get_hint(self, question: str) -> str:
        return "It is sunny." if "weather" in question else f"You should {self.expert_action()}."
