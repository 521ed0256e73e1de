"""Gymnasium text environments. Workers import this module, so it imports no JAX."""

import os
import time
from pathlib import Path

import gymnasium


class Counter(gymnasium.Env):
    """Counts until the action `stop`. `fault` names an error for `step` to make."""

    time_limit = 3
    task = "Count."
    questions = ("Why?", "How?")

    def __init__(self, fault: str = "", pid_directory: str = ""):
        self.fault, self.pid_directory = fault, pid_directory
        if fault == "no time limit":
            self.time_limit = None

    def reset(self, *, seed=None, options=None):
        if self.pid_directory:
            Path(self.pid_directory, str(os.getpid())).touch()
        self.count = 0
        return "0 </s> <pad> {x}", {"valid_actions": ["up", "stop"]}

    def step(self, action):
        if self.fault == "exit":
            os._exit(3)
        if self.fault == "hang":
            time.sleep(100)
        if self.fault == "raise":
            raise KeyError("door")
        self.count += 1
        observation = 1 if self.fault == "number" else str(self.count)
        reward = float("nan") if self.fault == "nan" else 1.0
        info = {} if self.fault == "no actions" else {"valid_actions": ["up", "stop"]}
        return observation, reward, action == "stop", False, info


class Door(gymnasium.Env):
    """One step, in which the last of `actions` succeeds. `expert` is the expert's action index."""

    time_limit = 1
    task = "Open the door."
    questions = ("Why?", "How?")

    def __init__(self, actions: tuple[str, ...] = ("left", "right"), expert: int | None = -1):
        self.actions, self.expert = actions, expert

    def reset(self, *, seed=None, options=None):
        return "You are at a door.", {"valid_actions": self.actions}

    def step(self, action):
        return "The end.", float(action == self.actions[-1]), True, False, {}

    def expert_action(self):
        return None if self.expert is None else self.actions[self.expert]

    def thought_sources(self):
        return {"hints": {"Why?": "It is closed.", "How?": "Go right."}.get}
