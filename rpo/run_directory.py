"""A run's directory. A killed run restarts in it, and replays its replies from the cache."""

import contextlib
import itertools
import json
import math
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from envs_jax.common import files
from envs_jax.common.errors import RpoError
from rpo.llm.cache import adopt_unscoped_replies

VERSION_KEY, FORMAT_VERSION = "rpo_format_version", 2
OUTPUT_FILE_NAMES = "summary.json", "principles.md", "rounds.jsonl", "episodes.jsonl"
LIMIT_OPTIONS = "budget", "rounds", "patience"
MUTABLE_OPTIONS = *LIMIT_OPTIONS, "concurrency", "cache", VERSION_KEY
ADDED_OPTIONS = {"native_tools": False, "test_initial": False}  # As runs that lack them had them.

Config = dict[str, Any]


class RunDirectory:
    """Writes one run's files to `path`, or else to `{prefix}-N`, or else nowhere."""

    def __init__(self, path: files.PathLike | None, prefix: str | None = None) -> None:
        self.path = None if path is None else Path(path).expanduser()
        self._prefix, self._lock = prefix, threading.Lock()

    @contextlib.contextmanager
    def open_run(self, config: Config) -> Iterator[None]:
        """Locks the directory, which must be empty, or hold an unfinished run or this run."""
        config = json.loads(json.dumps({VERSION_KEY: FORMAT_VERSION} | config, default=str))
        if self._prefix and not self.path:
            self.path = _select_directory(self._prefix, config)
        if not (path := self.path):
            yield
            return
        stored_config = _read_config(path)
        if stored_config and _is_finished(path) and (name := _find_change(stored_config, config)):
            raise RpoError(f"{path} holds a run with other {name}. Choose another directory.")
        with files.lock_directory(path):
            if stored_config.get(VERSION_KEY) == 1:
                adopt_unscoped_replies(path)
            if stored_config:
                _archive_previous_outputs(path)
            self.write_file("config.json", config)
            yield

    def write_file(self, name: str, content: str | dict[str, Any]) -> None:
        if self.path:
            text = content if isinstance(content, str) else json.dumps(content, indent=2) + "\n"
            files.write_text_atomic(self.path / name, text)

    def append_record(self, name: str, record: dict[str, Any]) -> None:
        if self.path:
            path = self.path / name
            with self._lock, files.translate_write_errors(path), path.open("a") as file:
                file.write(json.dumps(record) + "\n")


def _select_directory(prefix: str, config: Config) -> Path:
    """Returns the directory of a run that `config` resumes or extends, or else an unused one."""
    number = 1
    while (path := Path(f"{prefix}-{number}")).exists():
        with contextlib.suppress(RpoError, TypeError):  # It is locked, or holds something else.
            stored = _read_config(path)
            limits = ([c.get(name) or math.inf for c in (stored, config)] for name in LIMIT_OPTIONS)
            has_work = not _is_finished(path) or any(old < new for old, new in limits)
            if has_work and not _find_change(stored, config):
                with files.lock_directory(path):
                    return path
        number += 1
    return path


def _read_config(path: Path) -> Config:
    """Returns the config of the run in `path`, or {} if `path` is empty or missing."""
    if not (file := path / "config.json").exists():
        if path.is_file() or any(path.glob("[!.]*")):
            raise RpoError(f"{path} exists and is not empty. Choose another directory.")
        return {}
    try:
        config = dict(files.parse_json(files.read_text(file, max_megabytes=10)))
        if config.get(VERSION_KEY) not in (1, FORMAT_VERSION):
            raise ValueError(f"{VERSION_KEY} is {config.get(VERSION_KEY)}")
        for settings in config["models"].values():  # Version 1 has either name of the token cap.
            settings.setdefault("max_tokens", settings.pop("max_completion_tokens", None))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise RpoError(f"{file} is corrupt, or is not a run's config: {error}") from error
    return config


def _is_finished(path: Path) -> bool:
    return (path / "summary.json").exists()


def _find_change(stored_config: Config, config: Config) -> str | None:
    """Returns the name of an option that makes `config` a different run."""
    changed = (
        name for name in config if stored_config.get(name, ADDED_OPTIONS.get(name)) != config[name]
    )
    return next((name for name in changed if name not in MUTABLE_OPTIONS), None)


def _archive_previous_outputs(path: Path) -> None:
    """Moves the previous outputs, which users may have edited, to `earlier-N`."""
    candidates = (path / f"earlier-{number}" for number in itertools.count(1))
    archive = next(candidate for candidate in candidates if not candidate.exists())
    with files.translate_write_errors(archive):
        archive.mkdir()
        shutil.copy(path / "config.json", archive)  # After a kill, `path` is still a run.
        for file in filter(Path.exists, (path / name for name in OUTPUT_FILE_NAMES)):
            file.replace(archive / file.name)
