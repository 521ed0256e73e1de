"""Reads runs as plain values, and groups those that differ only in seed and length."""

import collections
import dataclasses
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pydantic
from flax import traverse_util

from bilevel_jax.config import EXECUTION_OPTIONS
from bilevel_jax.defaults import get_values
from bilevel_jax.errors import BilevelError
from bilevel_jax.runs.directory import (
    CONFIG_FILE,
    EVALUATIONS_DIRECTORY,
    FAILURE_FILE,
    METRICS_FILE,
    PROGRESS_FILE,
    SUMMARY_FILE,
    TABLE_FILE,
    RunDirectory,
)
from bilevel_jax.runs.progress import EVALUATION_METRICS
from envs_jax.common.files import PathLike, parse_json

# These don't split a group. The label has the thought source's name, in place of `thoughts`.
IGNORED_OPTIONS = {"seed", "iterations", "stop_at_success", "eval_interval", "eval_episodes"}
IGNORED_OPTIONS |= {"env", "thoughts", "max_input_tokens", "keep_checkpoints", *EXECUTION_OPTIONS}
# Some runs lack these, so they split a group only if two runs have different values.
OPTIONAL_OPTIONS = {"model_revision", "env_fingerprint"}
# A curve of returns shows the first that all runs of its environment have.
RETURN_METRICS = "normalized_return", "mean_return", "success_rate"


@dataclasses.dataclass(frozen=True)
class Record:
    """A run.

    Attributes:
      environment: its name and options.
      label: the method, the thought source, and the options that differ between such runs.
      summary: its `summary.json`.
      returns: pairs of environment steps and an evaluation's `return_metric`.
      entropies: pairs of environment steps and the action policy's entropy.
      stopped: whether it stopped on success.
      evaluations: the results that `bilevel eval` stored in it.
      metrics: the lines of `metrics.jsonl`, after one for iteration 0.
      return_metric: one of `RETURN_METRICS`.
      is_finished: if not, the run is still going or was killed, and ends at its last checkpoint.
    """

    environment: str
    label: str
    summary: dict[str, Any]
    returns: list[tuple[int, float]]
    entropies: list[tuple[int, float]]
    stopped: bool
    evaluations: Sequence[dict[str, Any]] = ()
    metrics: Sequence[dict[str, Any]] = ()
    return_metric: str = RETURN_METRICS[0]
    is_finished: bool = True


type Groups = dict[str, dict[str, list[Record]]]  # By environment, and then by label.


class _Run(NamedTuple):
    path: str
    seed: int
    options: dict[str, Any]
    record: Record


class _Evaluation(pydantic.BaseModel, strict=True, allow_inf_nan=False):
    env_steps: int
    success_rate: float | None = None
    mean_return: float | None = None
    normalized_return: float | None = None


class _MetricsLine(_Evaluation):
    episodes: int
    iteration_seconds: float
    action_entropy: float


class _Summary(_Evaluation):
    iterations: pydantic.NonNegativeInt
    evaluation_iteration: int
    thoughts: str
    success_rate: float
    normalized_return: float | None
    episodes_to_95: int | None
    untrained_success_rate: float
    untrained_mean_return: float | None = None
    untrained_normalized_return: float | None = None
    success_rate_with_thoughts: float | None = None
    success_rate_without_thoughts: float | None = None
    split: str | None = None
    questions: list[str]
    questions_by_situation: dict[str, list[int]] = {}


class _StoredEvaluation(pydantic.BaseModel, strict=True, allow_inf_nan=False):
    iteration: int
    env: str
    env_options: dict[str, Any]
    thoughts: str
    split: str | None = None
    greedy: bool
    seed: int
    episodes: pydantic.PositiveInt
    success_rate: float
    success_interval: tuple[float, float]
    mean_return: float


def read_records(directories: Iterable[PathLike]) -> tuple[list[Record], dict[str, str]]:
    """Returns the runs in or under `directories`, and the reason for each that is excluded.

    Runs that diverged or have no result yet are excluded. So are all but the longest of those with
    the same options and seed, which are copies of one run.
    """
    found = {str(run.path): run for directory in directories for run in _find_runs(directory)}
    if not found:
        raise BilevelError("A report needs at least one run.")
    excluded = {path: reason for path, run in found.items() if (reason := _find_exclusion(run))}
    runs = [_read_run(run) for path, run in found.items() if path not in excluded]
    runs = _add_returns(_extend_labels(runs))
    originals: dict[tuple[str, str, int], str] = {}
    for path, seed, _, record in sorted(runs, key=lambda run: -run.record.summary["env_steps"]):
        if (
            original := originals.setdefault((record.environment, record.label, seed), path)
        ) != path:
            excluded[path] = f"has the same options and seed as {original}"
    return [run.record for run in runs if run.path not in excluded], excluded


def group_records(records: Iterable[Record]) -> Groups:
    groups: Groups = {}
    for record in records:
        groups.setdefault(record.environment, {}).setdefault(record.label, []).append(record)
    return groups


def format_environment(name: str, options: dict[str, Any], split: str | None) -> str:
    """Returns the label of an environment. The levels of a file count by their checksum."""
    values = {k: _compute_checksum([v]) if "\n" in str(v) else v for k, v in options.items()}
    name = name.rpartition(":")[2]  # The class of `file.py:Class`.
    label = ", ".join([name, *sorted(f"{key}={value}" for key, value in values.items())])
    return f"{label} ({split} levels)" if split else label


def _find_runs(directory: PathLike) -> Iterable[RunDirectory]:
    root = Path(directory).expanduser()
    # A model's directory has a config.json too.
    configs = (file for file in root.rglob(CONFIG_FILE) if b'"rollout_steps"' in file.read_bytes())
    paths = sorted({file.parent for file in (*root.rglob(METRICS_FILE), *configs)})
    return map(RunDirectory, paths) if paths else [RunDirectory(directory)]


def _find_exclusion(run: RunDirectory) -> str | None:
    """A summary may be that of a shorter run, which diverged after it was resumed."""
    if run.has_file(FAILURE_FILE) and (
        not run.has_file(SUMMARY_FILE)
        or run.read_summary().get("iterations") != len(run.read_lines(METRICS_FILE))
    ):
        return "diverged"
    if run.has_file(CONFIG_FILE) and not any(map(run.has_file, (PROGRESS_FILE, SUMMARY_FILE))):
        return "has no summary yet. If it is not running, `bilevel resume` finishes it"
    return None


def _add_returns(runs: list[_Run]) -> list[_Run]:
    missing = {
        (run.record.environment, name)
        for run in runs
        for name in RETURN_METRICS
        if run.record.summary.get(name) is None
    }

    def add_returns(record: Record) -> Record:
        name = next(name for name in RETURN_METRICS if (record.environment, name) not in missing)
        return dataclasses.replace(
            record, returns=_list_points(record.metrics, name), return_metric=name
        )

    return [run._replace(record=add_returns(run.record)) for run in runs]


def _list_points(lines: Sequence[dict[str, Any]], name: str) -> list[tuple[int, float]]:
    return [(x["env_steps"], round(x[name], 4)) for x in lines if x.get(name) is not None]


def _extend_labels(runs: list[_Run]) -> list[_Run]:
    """Adds the options that differ between runs of one environment, method and thought source."""
    values: dict[tuple[str, str, str], set[str]] = collections.defaultdict(set)
    for _, _, options, record in runs:
        for name, value in options.items():
            if value is not None or name not in OPTIONAL_OPTIONS:
                values[record.environment, record.label, name].add(str(value))

    def extend_label(run: _Run) -> _Run:
        key = run.record.environment, run.record.label
        varied = [f"{k}={v}" for k, v in run.options.items() if len(values[*key, k]) > 1]
        label = ", ".join([run.record.label, *varied])
        return run._replace(record=dataclasses.replace(run.record, label=label))

    return list(map(extend_label, runs))


def _validate_values(model: type[pydantic.BaseModel], values: Any, file: Any) -> Any:
    """Returns the model of a dict, or of the bytes of JSON."""
    try:
        is_json = isinstance(values, bytes)
        return model.model_validate_json(values) if is_json else model.model_validate(values)
    except pydantic.ValidationError as error:
        details = error.errors()[0]
        cause = ": ".join(map(str, [*details["loc"][:1], details["msg"]]))
        raise BilevelError(f"{file} is damaged: {cause}.") from error


def _read_results(run: RunDirectory) -> tuple[dict[str, Any], list[dict[str, Any]], bool]:
    """Returns the summary, the metrics from iteration 0, and whether the run is finished."""
    try:  # A run deletes this file when it ends, after it has written its summary.
        text = (file := run.path / PROGRESS_FILE).read_bytes()
        _validate_values(_Summary, text, file)
        summary, is_finished = parse_json(text), False
    except FileNotFoundError:
        summary, is_finished = run.read_summary(), True
        _validate_values(_Summary, summary, run.path / SUMMARY_FILE)
    lines = run.read_metrics(summary["iterations"])
    for line in lines:
        _validate_values(_MetricsLine, line, run.path / METRICS_FILE)
    untrained = {name: summary.get(f"untrained_{name}") for name in EVALUATION_METRICS}
    lines.insert(0, {"env_steps": 0, "episodes": 0} | untrained)
    if lines[-1]["env_steps"] != summary["env_steps"]:
        raise BilevelError(
            f"{run.path / SUMMARY_FILE} is stale: it has other steps than {METRICS_FILE} at "
            f"iteration {summary['iterations']}. `bilevel resume` writes it again."
        )
    if summary["evaluation_iteration"] == summary["iterations"]:
        lines[-1] |= {name: summary.get(name) for name in EVALUATION_METRICS}
    is_finished &= not summary.get("stopped_by") and len(run.read_lines(METRICS_FILE)) < len(lines)
    return summary, lines, is_finished


def _read_run(run: RunDirectory) -> _Run:
    config, (summary, lines, is_finished) = (setup := run.read_setup()).config, _read_results(run)
    thoughts = "" if summary["thoughts"] == "none" else f" ({summary['thoughts']})"
    if config.acts_alone and (thoughts or config.wean):
        thoughts += ", weaned" if config.wean else ", alone"
    files = sorted((run.path / EVALUATIONS_DIRECTORY).glob("*.json"))
    stored = (_validate_values(_StoredEvaluation, file.read_bytes(), file) for file in files)
    threshold = config.stop_at_success
    record = Record(
        environment=format_environment(config.env, config.env_options, summary.get("split")),
        label=config.method + thoughts,
        summary=summary,
        returns=[],
        entropies=_list_points(lines, "action_entropy"),
        stopped=is_finished and threshold is not None and summary["success_rate"] >= threshold,
        metrics=lines,
        is_finished=is_finished,
        evaluations=[dict(evaluation) | {"run": run.path.name} for evaluation in stored],
    )
    options = traverse_util.flatten_dict(get_values(config), sep=".") | {
        "env_file": config.env.rpartition(":")[0],
        "env_version": setup.env_version,
        "env_fingerprint": _compute_checksum(sorted(setup.env_fingerprint.items())),
        "own_parts": "+".join(setup.own_parts) or None,
        "table": _compute_checksum(run.read_lines(TABLE_FILE)),  # One model's tables may differ.
    }
    options = {name: value for name, value in options.items() if name not in IGNORED_OPTIONS}
    return _Run(str(run.path), config.seed, options, record)


def _compute_checksum(items: list[Any]) -> str | None:
    return f"{zlib.crc32(repr(items).encode()):08x}" if items else None
