"""ALFWorld (Shridhar et al., 2021) as a text environment, with five kinds of feedback."""

import random
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from envs_jax.common.errors import EnvError
from envs_jax.host.alfworld.games import Game, Scene, SimulatorClient, find_games

REWARD, PREVIOUS_BEST, PREVIOUS_MISTAKE, NEXT_BEST, NEXT_MISTAKE = QUESTIONS = (
    "What did I earn?",
    "What was best before?",
    "Did I avoid a mistake?",
    "What is best now?",
    "What is a mistake now?",
)
UNKNOWN_THOUGHT = "Nobody knows."

# The environments of a process share one simulator, which ends with the last of them.
_CLIENTS: weakref.WeakValueDictionary[None, SimulatorClient] = weakref.WeakValueDictionary()


class _HistoryEntry(NamedTuple):
    """A scene, and the moves that led to it."""

    moves: tuple[str, ...]
    scene: Scene


class AlfworldEnv(gymnasium.Env[str, str]):
    """Do a chore in a room, such as putting a pencil on a shelf.

    Observation: the goal, what the last command did, and what the player carries.
    Actions: the game's admissible commands, except `help`.
    Reward: 1 when the chore is done.
    End: then (success).

    Args:
      data: the directory that `alfworld-download` fills.
      games: the number of training games. Evaluation plays all the unseen ones.
      answer: whether the feedback that names the expert's next action is available.
      time_limit: the maximum number of steps in an episode.
    """

    task = "Do a chore in a household: find things, open what is closed, and use or move them."
    action_request = "Question: what should you do?"

    def __init__(
        self, data: Path, games: int = 50, answer: bool = True, time_limit: int = 30
    ) -> None:
        if games < 1:
            raise EnvError(f"games must be at least 1, not {games}.")
        self._client = _CLIENTS.setdefault(None, SimulatorClient())
        self.data, self.time_limit = Path(data).expanduser().resolve(), time_limit
        self.games = find_games(data, "train", games)
        self.unseen_games = find_games(data, "valid_unseen")
        self.questions = tuple(
            question for question in QUESTIONS if answer or question != NEXT_BEST
        )

    def pinned_options(self) -> dict[str, Any]:
        return {"data": str(self.data)}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Consecutive seeds cycle through the games: the unseen ones with `evaluation`."""
        super().reset(seed=None if seed is None else int(seed))
        games = self.unseen_games if (options or {}).get("evaluation") else self.games
        index = self.np_random.integers(len(games)) if seed is None else int(seed) % len(games)
        self.game: Game = games[index]
        self._history = [_HistoryEntry((), self._client.get_scene(self.game, (), None))]
        self._plans: dict[tuple[str, ...], list[str]] = {}
        # The game's first text is omitted: it lists the furniture, as the commands do.
        return self._observe("You are in the middle of a room.")

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        moves, previous = self._history[-1]
        if action not in previous.commands:
            raise EnvError(f"{action!r} is not a valid command here.")
        scene = self._client.get_scene(self.game, (*moves, action), previous)
        self._history.append(_HistoryEntry((*moves, action), scene))
        observation, info = self._observe(scene.feedback)
        truncated = len(moves) + 1 >= self.time_limit and not scene.won
        return observation, float(scene.won), scene.won, truncated, info

    def expert_action(self) -> str | None:
        """Returns the planner's next command, or None if it finds no plan."""
        return self._get_best_command(self._history[-1])

    def thought_sources(self) -> dict[str, Callable[[str], str]]:
        return {"feedback": self._get_feedback}

    def _get_feedback(self, question: str) -> str:
        """Returns one of the kinds of feedback of LLF-Bench (Cheng et al., 2023)."""
        current = self._history[-1]
        is_best = question in (NEXT_BEST, PREVIOUS_BEST)
        get_command = self._get_best_command if is_best else self._get_bad_command
        if question in (NEXT_BEST, NEXT_MISTAKE):
            command = get_command(current)
            return f"You should {'not ' * (not is_best)}{command}." if command else UNKNOWN_THOUGHT
        if not current.moves:
            return "You have not acted yet."
        if question == REWARD:
            return f"Your last step earned {int(current.scene.won)}."
        if not (command := get_command(self._history[-2])):
            return UNKNOWN_THOUGHT
        if is_best:
            return f"One step ago, it was best to {command}."
        taken = command == current.moves[-1]
        return f"It was {'a mistake to' if taken else 'right not to'} {command}."

    def _get_best_command(self, entry: _HistoryEntry) -> str | None:
        moves, scene = entry
        if moves not in self._plans:
            # A plan is reused while it is followed: replanning could make the player oscillate.
            previous_plan = self._plans.get(moves[:-1], [])
            remaining = previous_plan[1:] if tuple(previous_plan[:1]) == moves[-1:] else []
            self._plans[moves] = remaining or self._client.find_plan(self.game, moves, scene)
        return next((move for move in self._plans[moves][:1] if move in scene.commands), None)

    def _get_bad_command(self, entry: _HistoryEntry) -> str | None:
        """Returns a command other than the expert's, as a deterministic function of the state."""
        best = self._get_best_command(entry)
        others = [command for command in entry.scene.commands if command != best]
        return random.Random(entry.scene.state).choice(others) if best and others else None

    def _observe(self, feedback: str) -> tuple[str, dict[str, Any]]:
        scene = self._history[-1].scene
        held = f" You carry the {scene.held}." if scene.held else ""
        info = {"valid_actions": scene.commands, "success": scene.won}
        return f"Your task is to: {self.game.goal} {feedback}{held}", info
