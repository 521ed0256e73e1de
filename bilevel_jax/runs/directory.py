"""A run's directory: `config.json`, `metrics.jsonl` and `summary.json`.

A kill at any moment leaves it consistent: files are replaced atomically, and metrics are cut back
to the checkpoint on resuming. Paths are Orbax's, so a directory may be in a bucket.
"""

import contextlib
import hashlib
import importlib.util
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath
from pydantic import TypeAdapter

from bilevel_jax.config import Config, is_table_path, parse_config
from bilevel_jax.defaults import get_values
from bilevel_jax.errors import BilevelError
from bilevel_jax.execution.processes import is_primary_process, run_on_primary_process
from bilevel_jax.runs.migrations import FORMAT_VERSION, migrate_replies, migrate_setup
from envs_jax.common import files
from envs_jax.common.errors import summarize_error
from rpo.llm.client import Client

CONFIG_FILE, SUMMARY_FILE, METRICS_FILE = "config.json", "summary.json", "metrics.jsonl"
TABLE_FILE, FAILURE_FILE, PROGRESS_FILE = "thoughts.toml", "failure.txt", "progress.json"
EVALUATIONS_DIRECTORY = "evaluations"
SETUP_KEYS = "env_version", "own_parts", "env_fingerprint", "questions"
SETUP_TYPES = TypeAdapter(tuple[int, list[str], dict[str, int], list[str]])


class RunSetup(NamedTuple):
    """The contents of `config.json`. The keys of all but `config` are in `SETUP_KEYS`.

    Attributes:
      config: the resolved options.
      env_version: the environment's version.
      own_parts: the names of the `Parts`, and `env`, if objects were passed from Python.
      env_fingerprint: checksums of the environment's behaviour, unless it is built in.
      questions: the questions, in the order that the prompt policy has learned.
    """

    config: Config
    env_version: int
    own_parts: list[str]
    env_fingerprint: dict[str, int]
    questions: list[str]


class RunDirectory:
    """Reads and writes one run's files. Of several processes, only the primary one writes."""

    def __init__(self, path: files.PathLike) -> None:
        self.is_local = "://" not in os.fspath(path)
        if not (self.is_local or os.fspath(path).startswith("gs://")):
            raise BilevelError(
                f"A run's directory must be local or begin with gs://, unlike {path}."
            )
        if not (self.is_local or importlib.util.find_spec("gcsfs")):
            raise BilevelError("A run in a bucket needs the package gcsfs. Install it.")
        self.path = epath.Path(Path(path).expanduser().resolve() if self.is_local else path)
        self._metric_lines: list[str] = []  # A bucket can't be appended to, so they are buffered.

    @classmethod
    def find_unused(cls, name: str) -> "RunDirectory":
        """Returns `runs/<name>`, with a number after it if that exists."""
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        paths = (epath.Path("runs", name + suffix) for suffix in suffixes)
        return cls(next(path for path in paths if not path.exists()))

    def has_file(self, name: str) -> bool:
        return (self.path / name).exists()

    @run_on_primary_process
    def check_empty(self) -> None:
        temporary = files.LOCK_FILE_NAME, files.PARTIAL_SUFFIX
        if self.path.exists() and not (
            self.path.is_dir() and all(f.name.endswith(temporary) for f in self.path.iterdir())
        ):
            advice = f", or continue with `bilevel resume {self.path}`" * self.has_file(CONFIG_FILE)
            raise BilevelError(
                f"{self.path} exists and is not empty. Choose another directory{advice}."
            )

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Creates the directory and keeps other runs out of it. Buckets have no lock."""
        is_lockable = self.is_local and is_primary_process()
        with files.lock_directory(self.path) if is_lockable else contextlib.nullcontext():
            yield

    @run_on_primary_process
    def clear(self) -> None:
        for entry in self.path.iterdir():
            entry.rmtree() if entry.is_dir() else entry.unlink()

    @run_on_primary_process
    def delete_file(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def write_setup(self, setup: RunSetup) -> None:
        values = dict(zip(SETUP_KEYS, setup[1:], strict=True)) | get_values(setup.config)
        values["env"] = setup.config.env_name
        if is_table_path(setup.config.thoughts):
            values["thoughts"] = TABLE_FILE
        self.write_json(CONFIG_FILE, {"format_version": FORMAT_VERSION} | values)

    def read_setup(self) -> RunSetup:
        file = self.path / CONFIG_FILE
        if not file.exists():
            raise BilevelError(f"{self.path} is not a run: it has no config.json.")
        try:
            values = dict(files.parse_json(file.read_bytes()))
            if (version := values.pop("format_version")) not in range(1, FORMAT_VERSION + 1):
                raise BilevelError(
                    f"{file} has format version {version}, but this bilevel-jax reads versions up "
                    f"to {FORMAT_VERSION}. Upgrade it."
                )
            values = migrate_setup(values, version, self.path)
            fields = SETUP_TYPES.validate_python([values.pop(key) for key in SETUP_KEYS])
        except BilevelError:
            raise
        except (ValueError, TypeError, KeyError) as error:
            cause = "it lacks " * isinstance(error, KeyError) + summarize_error(error)
            raise BilevelError(f"{file} is damaged, or is not a run's: {cause}") from error
        if is_table_path(values.get("thoughts")):
            values["thoughts"] = str(self.path / TABLE_FILE)
        return RunSetup(parse_config(values, str(file)), *fields)

    def attach_client(self, client: Client) -> None:
        """Lets `client` reuse the replies that this run has paid for. A bucket records none."""
        if self.is_local:
            client.run_directory = Path(self.path)
            migrate_replies(client.run_directory)

    def read_summary(self) -> dict[str, Any]:
        file = self.path / SUMMARY_FILE
        try:
            return dict(files.parse_json(file.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise BilevelError(
                f"Can't read {file}. `bilevel resume` finishes the run, and writes it."
            ) from error

    def read_lines(self, name: str) -> list[str]:
        """Returns a file's complete lines. What follows the last newline was cut by a kill."""
        data = (self.path / name).read_bytes() if self.has_file(name) else b""
        return [line for line in data.decode(errors="replace").split("\n")[:-1] if line.strip()]

    def read_metrics(self, iteration_count: int) -> list[dict[str, Any]]:
        """Returns the metrics of the first `iteration_count` iterations, which must all exist."""
        lines = self.read_lines(METRICS_FILE)[:iteration_count]
        try:
            metrics = list(map(files.parse_json, lines))
            if [line["iteration"] for line in metrics] != list(range(1, iteration_count + 1)):
                raise ValueError(
                    f"it has {len(lines)} lines, not iterations 1 to {iteration_count}"
                )
        except (ValueError, TypeError, KeyError) as error:
            file = self.path / METRICS_FILE
            raise BilevelError(f"{file} is damaged: {summarize_error(error)}.") from error
        return metrics

    def truncate_metrics(self, iteration_count: int) -> None:
        """Drops the metrics of later iterations, which are about to be run again."""
        lines = [json.dumps(line) + "\n" for line in self.read_metrics(iteration_count)]
        self.write_text(METRICS_FILE, "".join(lines))
        self._metric_lines = [] if self.is_local else lines

    @run_on_primary_process
    def append_metrics(self, metrics: dict[str, Any]) -> None:
        line, path = json.dumps(metrics, allow_nan=False) + "\n", self.path / METRICS_FILE
        if self.is_local:
            with files.translate_write_errors(path), path.open("a") as file:
                file.write(line)
        else:
            self._metric_lines.append(line)

    @run_on_primary_process
    def flush_metrics(self) -> None:
        """To be called before each checkpoint, so that none is ever ahead of the metrics."""
        if self.is_local:
            path = self.path / METRICS_FILE
            with files.translate_write_errors(path), path.open("a") as file:
                os.fsync(file.fileno())
        else:
            self.write_text(METRICS_FILE, "".join(self._metric_lines))

    def store_evaluation(self, settings: dict[str, Any], result: dict[str, Any]) -> str | None:
        """Replaces any result of the same `settings`. Returns the file, or None if read-only."""
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
        name = f"{EVALUATIONS_DIRECTORY}/{result['iteration']}-{digest.hexdigest()[:12]}.json"
        try:
            self.write_text(name, json.dumps(result, indent=2, default=str) + "\n")
        except (BilevelError, OSError):
            return None
        return str(self.path / name)

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        self.write_text(name, json.dumps(values, indent=2, allow_nan=False) + "\n")

    @run_on_primary_process
    def write_text(self, name: str, text: str) -> None:
        if self.is_local:
            files.write_text_atomic(self.path / name, text)
        else:
            (self.path / name).write_text(text)  # A bucket's writes are atomic.
