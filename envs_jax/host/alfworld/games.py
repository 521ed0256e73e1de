"""ALFWorld's game files, and a client that caches the simulator's and the planner's results."""

import functools
import hashlib
import importlib.metadata
import json
import random
import re
import threading
from pathlib import Path
from typing import Any, NamedTuple

from envs_jax.common import files
from envs_jax.common.errors import EnvError
from envs_jax.host.remote import RemoteObject, WorkerTimeoutError

MAX_GAME_MEGABYTES = 10
SCENE_TIMEOUT, PLAN_TIMEOUT = 60.0, 10.0  # In seconds.
METHODS = {"look": "get_scene", "plan": "find_plan"}  # By the request kind in the cache key.
DOWNLOAD_HINT = "Set data to the directory that `alfworld-download` fills, with json_2.1.1."


class Game(NamedTuple):
    """A game's `file`, a `digest` of its content, and its `goal`."""

    file: str
    digest: str
    goal: str


class Scene(NamedTuple):
    """A game's state. `state` is a hash of its facts, and `held` is what the player carries."""

    state: str
    feedback: str
    commands: list[str]
    held: str
    won: bool


def find_games(data: files.PathLike, split: str, count: int | None = None) -> list[Game]:
    """Returns up to `count` solvable games of `split`, in a fixed shuffled order."""
    root = Path(data).expanduser().resolve()
    directories = (root / prefix / split for prefix in ("json_2.1.1", "alfworld/json_2.1.1", ""))
    paths = next(filter(None, (sorted(d.glob("*/*/game.tw-pddl")) for d in directories)), [])
    random.Random(0).shuffle(paths)
    games: list[Game] = []
    for file in paths:
        # ALFWorld's own loader skips these too.
        is_skipped = len(games) == count or re.search("movable|Sliced", file.parent.parent.name)
        if not is_skipped and (game := _read_game(file, file.stat().st_mtime_ns)):
            games.append(game)
    if not games:
        raise EnvError(f"{data} has no solvable ALFWorld games in {split}. {DOWNLOAD_HINT}")
    return games


@functools.cache
def _read_game(file: Path, mtime_ns: int) -> Game | None:
    text = files.read_text(file, MAX_GAME_MEGABYTES)
    try:
        values = files.parse_json(text)
        grammar = values["grammar"]
        (goal,) = re.findall(r'Your task is to: (.*?)"', grammar)
    except (ValueError, KeyError, TypeError) as error:
        raise EnvError(f"{file} is not an ALFWorld game: {error!r}") from error
    if "move {o} to {r}" not in grammar:
        raise EnvError(
            f'{file} has the old grammar, with "put X in Y" for "move X to Y". '
            "Get the games again with `alfworld-download --force`, from alfworld 0.4.2."
        )
    digest = hashlib.sha256(text.encode()).hexdigest()
    return Game(str(file), digest, goal) if values.get("solvable") else None


def _build_simulator() -> Any:
    from envs_jax.host.alfworld.simulator import Simulator  # Only in the subprocess.

    return Simulator()


class SimulatorClient:
    """Calls the simulator on a miss in the disk cache, which all runs share. Thread-safe."""

    def __init__(self) -> None:
        try:
            self._versions = list(map(importlib.metadata.version, ("alfworld", "textworld")))
        except ModuleNotFoundError as error:
            raise EnvError("ALFWorld needs the extra `alfworld`. Install it.") from error
        self._remote = RemoteObject(_build_simulator, "ALFWorld's simulator")
        self._lock = threading.Lock()
        self._failed_plans: set[tuple[str, str]] = set()

    def get_scene(self, game: Game, moves: tuple[str, ...], previous: Scene | None) -> Scene:
        """Returns the scene after `moves`, the last of which was taken in `previous`."""
        cache_key = [previous.state, moves[-1]] if previous else []
        try:
            return Scene(**self._request(SCENE_TIMEOUT, "look", game, moves, cache_key))
        except WorkerTimeoutError:  # Retries once, in a new process.
            return Scene(**self._request(SCENE_TIMEOUT, "look", game, moves, cache_key))

    def find_plan(self, game: Game, moves: tuple[str, ...], scene: Scene) -> list[str]:
        """Returns commands that win from `scene`, or none if the planner times out or crashes."""
        if (game.digest, scene.state) not in self._failed_plans:
            try:
                return self._request(PLAN_TIMEOUT, "plan", game, moves, [scene.state])
            except WorkerTimeoutError:
                self._failed_plans.add((game.digest, scene.state))
        return []

    def _request(
        self, timeout: float, kind: str, game: Game, moves: tuple[str, ...], cache_key: list[str]
    ) -> Any:
        request = [self._versions, kind, game.digest, cache_key]
        file = files.get_cache_path(files.get_cache_directory() / "alfworld", request)
        try:
            return files.parse_json(file.read_bytes())
        except (OSError, ValueError):  # A corrupt entry is a cache miss.
            with self._lock:
                if kind == "plan":  # Loading does not count towards the planner's timeout.
                    self._remote.call(SCENE_TIMEOUT, "get_scene", game.file, moves)
                response = self._remote.call(timeout, METHODS[kind], game.file, moves)
        files.write_text_atomic(file, json.dumps(response))
        return response
