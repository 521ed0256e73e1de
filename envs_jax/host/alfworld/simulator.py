"""ALFWorld's simulator and planner. They run in a subprocess, behind `RemoteObject`.

They are not thread-safe, overwrite `sys.argv`, and can't be interrupted.
"""

import copy
import dataclasses
import functools
import hashlib
from typing import Any

import fast_downward
import textworld
from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
from textworld.envs import PddlEnv
from textworld.envs.pddl import logic, textgen

from envs_jax.common.errors import EnvError

MAX_INSTANCES = 16  # Loaded games. Each has its own copy of the planner.
MAX_CACHED_GAMES = 128  # Games whose translation is cached.

type Moves = tuple[str, ...]


@dataclasses.dataclass
class _GameInstance:
    env: Any
    file: str = ""
    moves: Moves = ()


class _CachedGrammar:
    """One game's grammar. It caches the text of commands, which is constant, unlike feedback."""

    def __init__(self, file: str, grammar: Any) -> None:
        self._grammar, self._commands = grammar, dict[Any, str]()

    def derive(self, template: str, context: dict[str, Any]) -> str:
        if "#" in template:
            return self._grammar.derive(template, context)
        key = template, *(entity.id for entity in context["variables"].values())
        if key not in self._commands:
            self._commands[key] = self._grammar.derive(template, context)
        return self._commands[key]


class Simulator:
    """Computes a game's state after a sequence of moves."""

    def __init__(self) -> None:
        # TextWorld translates a game again at each reset, and parses its templates at each step.
        fast_downward.pddl2sas = functools.lru_cache(2 * MAX_CACHED_GAMES)(fast_downward.pddl2sas)
        logic.GameLogic = functools.lru_cache(MAX_CACHED_GAMES)(logic.GameLogic)
        textgen._parse_and_convert = functools.cache(textgen._parse_and_convert)
        rule = textworld.logic.Rule
        rule.parse_conjunctive_query = functools.cache(rule.parse_conjunctive_query)
        self._grammar = functools.lru_cache(MAX_CACHED_GAMES)(_CachedGrammar)
        self._instances: list[_GameInstance] = []  # The most recently used is last.

    def get_scene(self, file: str, moves: Moves) -> dict[str, Any]:
        """Returns the fields of a `Scene`."""
        state = self._replay_moves(file, moves).state
        facts = sorted(str(fact) for fact in state["_facts"] if not fact.is_negation)
        held = (fact.arguments[1].name for fact in state["_facts"] if fact.name == "holds")
        return {
            "state": hashlib.sha256("\n".join(facts).encode()).hexdigest(),
            "feedback": state.feedback,
            "commands": [command for command in state.admissible_commands if command != "help"],
            "held": " and ".join(sorted(state["_entity_infos"][name].name for name in held)),
            "won": bool(state.won),
        }

    def find_plan(self, file: str, moves: Moves) -> list[str]:
        """Returns commands that win the game after `moves`."""
        env = self._replay_moves(file, moves)
        return env._pddl_state.replan(env._entity_infos)

    def _replay_moves(self, file: str, moves: Moves) -> Any:
        loaded = (instance for instance in self._instances if instance.file == file)
        reusable = (game for game in loaded if game.moves == moves[: len(game.moves)])
        instance = max(reusable, key=lambda instance: len(instance.moves), default=None)
        if instance:
            self._instances.remove(instance)
        else:
            is_full = len(self._instances) == MAX_INSTANCES
            instance = self._instances.pop(0) if is_full else _GameInstance(PddlEnv())
            instance.file, instance.moves = file, ()
            try:
                AlfredDemangler(instance.env).load(file)
                game_logic = instance.env._logic = copy.copy(instance.env._logic)
                game_logic.grammar = self._grammar(file, game_logic.grammar)
                instance.env.reset()
            except (Exception, SystemExit) as error:  # Its parsers' errors have no common base.
                raise EnvError(f"ALFWorld can't load {file}: {error!r:.300}") from error
        for move in moves[len(instance.moves) :]:
            instance.env.step(move)
        instance.moves = moves
        self._instances.append(instance)
        return instance.env
