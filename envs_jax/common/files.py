"""Reading users' files, atomic writes, directory locks and the cache's paths."""

import contextlib
import gzip
import hashlib
import itertools
import json
import os
import tomllib
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from envs_jax.common.errors import BilevelError

type PathLike = str | os.PathLike[str]

LOCK_FILE_NAME, PARTIAL_SUFFIX = ".lock", ".partial"
MAX_NESTING_DEPTH = 100


def read_text(path: PathLike, max_megabytes: int) -> str:
    """Reads a UTF-8 file or its .gz, with or without a BOM, with any line endings."""
    file, max_size = Path(path).expanduser(), max_megabytes * 10**6
    open_file = gzip.open if file.suffix == ".gz" else open
    try:
        if file.stat().st_size <= max_size:
            with open_file(file, "rt", encoding="utf-8-sig") as stream:
                if len(text := stream.read(max_size + 1)) <= max_size:
                    return text
    except (OSError, UnicodeError, EOFError, zlib.error) as error:
        raise BilevelError(f"Can't read {path} as UTF-8 text: {error}") from error
    raise BilevelError(f"{path} is over the limit of {max_megabytes} MB.")


def parse_json(text: str | bytes) -> Any:
    """Like `json.loads`, but nesting deeper than `MAX_NESTING_DEPTH` is a `ValueError`."""
    return _parse_with_depth_limit(json.loads, text)


def parse_toml(text: str) -> dict[str, Any]:
    """Like `tomllib.loads`, but nesting deeper than `MAX_NESTING_DEPTH` is a `ValueError`."""
    return _parse_with_depth_limit(tomllib.loads, text)


def _parse_with_depth_limit(parse: Callable[[Any], Any], text: str | bytes) -> Any:
    # The depth is checked after parsing too: copying or printing the value also recurses.
    with contextlib.suppress(RecursionError):
        level = [value := parse(text)]
        for _ in range(MAX_NESTING_DEPTH):
            if not (containers := [node for node in level if isinstance(node, dict | list)]):
                return value
            children = (node.values() if isinstance(node, dict) else node for node in containers)
            level = list(itertools.chain.from_iterable(children))
    raise ValueError(f"it is nested more than {MAX_NESTING_DEPTH} levels deep")


@contextlib.contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    """Names `path` in an `OSError` of the block. A full disk, for one, names no file."""
    try:
        yield
    except OSError as error:
        raise BilevelError(f"Can't write {path}: {error.strerror or error}") from error


def write_text_atomic(path: PathLike, text: str) -> None:
    """Replaces a file in one step, so that neither a reader nor a kill finds a part of it."""
    partial_file = Path(path).with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    with translate_write_errors(path):
        partial_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial_file.write_text(text, encoding="utf-8", errors="replace", newline="\n")
            partial_file.replace(path)
        finally:
            partial_file.unlink(missing_ok=True)


@contextlib.contextmanager
def lock_directory(directory: PathLike) -> Iterator[None]:
    """Creates `directory`, and refuses it to other processes until the block ends."""
    lock = filelock.FileLock(Path(directory, LOCK_FILE_NAME), blocking=False)
    with translate_write_errors(directory):
        Path(directory).mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise BilevelError(f"Another process is running in {directory}.") from error
    try:
        yield
    finally:
        lock.release()


def get_cache_directory() -> Path:
    """Returns the project's directory under `$XDG_CACHE_HOME`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bilevel-jax"


def get_cache_path(directory: Path, key: Any) -> Path:
    """Returns the file in `directory` for a JSON-serialisable `key`."""
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    return directory / digest[:2] / f"{digest[2:]}.json"
