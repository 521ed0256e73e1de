"""`sweep`: many runs, of which those that differ only in numbers share a program and a model."""

import collections
import contextlib
import itertools
import re
import time
from collections.abc import Callable, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from bilevel_jax.builder import is_built_in
from bilevel_jax.config import (
    SIZE_OPTIONS,
    Config,
    apply_defaults,
    is_table_path,
    resolve_length,
    update_config,
)
from bilevel_jax.defaults import get_values
from bilevel_jax.errors import BilevelError, NonFiniteError, RunStopped
from bilevel_jax.execution.compute import is_accelerator
from bilevel_jax.parts import NO_PARTS, Parts
from bilevel_jax.presets import SPEEDUP_OPTION
from bilevel_jax.runs.batching import BatchedTrainer, RunBatcher
from bilevel_jax.runs.directory import CONFIG_FILE, FAILURE_FILE, SUMMARY_FILE, RunDirectory
from bilevel_jax.runs.lifecycle import create_run, open_experiment, reopen_run, resolve_paths
from bilevel_jax.runs.progress_bar import ProgressLog
from bilevel_jax.runs.signals import StopCheck, catch_stop_signals
from bilevel_jax.runs.trainer import Programs, Trainer, get_structure
from bilevel_jax.selection import build_env_spec, get_env_builder, select_reasoner
from envs_jax.common.files import PathLike
from envs_jax.common.terminal import print_message

MAX_RUNS, MAX_RUNS_PER_DEVICE = 10_000, 16
RESOLVED_OPTIONS = ["thoughts", "history", "minibatch_size", *SIZE_OPTIONS]
RESOLVED_OPTIONS += ["model_revision", "env_options", "prompt.estimator"]

type PlannedRun = tuple[RunDirectory, Config]


def sweep(
    config: Config,
    out: PathLike,
    *,
    seeds: Sequence[int] = (),
    grid: Mapping[str, Sequence[Any]] | None = None,
    parts: Parts = NO_PARTS,
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """Trains a run for each seed and each point of a grid. The same call continues a killed sweep.

    Args:
      config: the options that the runs share.
      out: the directory for the runs' directories.
      seeds: by default only that of `config`.
      grid: the values of each option, by its dotted name, such as `action.learning_rate`.
      parts: your own policies, thought source, estimator or loss.
      quiet: whether to print no line for each run.

    Returns:
      Each run's summary. That of a run that diverged has only `folder` and `error`.
    """
    if jax.process_count() > 1:
        raise BilevelError("A sweep runs on one host. Give each host some of the seeds.")
    runs, summaries = _plan_runs(config, out, list(seeds) or [config.seed], dict(grid or {})), {}
    groups: dict[str, list[PlannedRun]] = collections.defaultdict(list)
    for run in runs:
        groups[get_structure(run[1])].append(run)
    for (_, first), *_ in list(groups.values())[1:]:  # Errors must precede the first group's runs.
        build_env = get_env_builder(first.env, first.env_name, first.env_options)
        env = build_env_spec(build_env, first.env_name, is_built_in(first))
        select_reasoner(env, first.env_name, first.method, first.thoughts, parts.thoughts)

    def record_summary(summary: dict[str, Any]) -> None:
        summaries[summary["folder"]] = summary
        log.status = f"{len(summaries)} of {len(runs)} runs done"
        if not quiet:
            result = summary.get("error") or f"success {summary['success_rate']:.1%}"
            print_message(
                f"{len(summaries)}/{len(runs)} {summary['folder']}: {result}", stderr=True
            )

    with ProgressLog(quiet) as log, catch_stop_signals() as get_stop_signal:
        log.status = f"0 of {len(runs)} runs done"
        for group in groups.values():
            if not get_stop_signal():
                _train_group(group, parts, get_stop_signal, record_summary)
        if stop_signal := get_stop_signal():
            raise RunStopped({"folder": str(out), "stopped_by": stop_signal.name})
    return [summaries[str(directory.path)] for directory, _ in runs]


def _plan_runs(
    config: Config, out: PathLike, seeds: Sequence[int], grid: dict[str, Sequence[Any]]
) -> list[PlannedRun]:
    if "seed" in grid:
        raise BilevelError("Give the seeds as seeds, not in grid.")
    run_count = 1
    for name, values in (grid := grid | {"seed": seeds}).items():
        if isinstance(values, str) or not (isinstance(values, Sized) and len(values)):
            raise BilevelError(f"The grid needs a list of values for {name}, not {values!r}.")
        if (run_count := run_count * len(values)) > MAX_RUNS:
            raise BilevelError(f"A sweep can have at most {MAX_RUNS:,} runs.")
    runs: dict[str, PlannedRun] = {}
    for point in itertools.product(*grid.values()):
        run_config = resolve_paths(update_config(config, **dict(zip(grid, point, strict=True))))
        options = {name: _get_option(run_config, name) for name in grid}
        name = re.sub(r"[^\w.,=+-]", "_", ",".join(f"{k}={v}" for k, v in options.items()))
        if name in runs:
            raise BilevelError(f"The sweep has the run {name} twice. Remove the repeated value.")
        runs[name] = RunDirectory(f"{out}/{name}"), run_config
    return list(runs.values())


def _get_option(config: Config, name: str) -> Any:
    section, _, field = name.partition(".")
    value = get_values(config)[section]
    return value[field] if field else value


def _train_group(
    runs: list[PlannedRun],
    parts: Parts,
    get_stop_signal: StopCheck,
    record_summary: Callable[[dict[str, Any]], None],
) -> None:
    """Trains runs of one structure: in turn on one CPU, and otherwise in batches under `vmap`."""
    start_time, device_count = time.perf_counter(), jax.local_device_count()
    limit = MAX_RUNS_PER_DEVICE if is_accelerator() else 1
    runs_per_device = min(-(-len(runs) // device_count), limit)
    is_batched = len(runs) > 1 and runs_per_device * device_count > 1
    is_batched &= not runs[0][1].shard_model
    options: Any = {"axis_name": None, "chunk_divisor": runs_per_device} if is_batched else {}
    with open_experiment(runs[0][1], parts, **options) as experiment:
        # The programs that are cached for `train` need its device axis.
        shared = Trainer(experiment, Programs(experiment.algorithm) if is_batched else None)
        resolved = {name: _get_option(shared.config, name) for name in RESOLVED_OPTIONS}
        speedup = {SPEEDUP_OPTION: _get_option(shared.config, SPEEDUP_OPTION)}
        is_batched &= shared.collector.jittable
        batcher = RunBatcher(shared, runs_per_device) if is_batched else None

        def train_run(run: PlannedRun) -> None:
            with batcher.register_run() if batcher else contextlib.nullcontext():
                directory, config = run
                config = update_config(resolve_length(config), **resolved)
                config = apply_defaults(config, speedup)
                arguments = shared.experiment._replace(config=config), shared.programs
                trainer = BatchedTrainer(*arguments, batcher) if batcher else Trainer(*arguments)
                record_summary(_train_run(directory, trainer, start_time, get_stop_signal))

        for batch in itertools.batched(runs, runs_per_device * device_count if batcher else 1):
            if get_stop_signal():
                return
            if batcher:
                batcher.set_run_count(len(batch))
                with ThreadPoolExecutor(len(batch)) as pool:
                    list(pool.map(train_run, batch))
            else:
                train_run(*batch)
            start_time = time.perf_counter()


def _train_run(
    directory: RunDirectory, trainer: Trainer, start_time: float, get_stop_signal: StopCheck
) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        if directory.has_file(CONFIG_FILE):
            stack.enter_context(directory.lock())
            _check_same_options(directory, (setup := directory.read_setup()).config, trainer.config)
            summary = directory.read_summary() if directory.has_file(SUMMARY_FILE) else {}
            if summary.get("iterations") == trainer.config.iterations and not summary["stopped_by"]:
                return summary | {"folder": str(directory.path)}
            loop = reopen_run(directory, trainer, setup, start_time, lift_stop=False)
        else:
            loop = stack.enter_context(create_run(directory, trainer, start_time))
        try:
            return loop.run(get_stop_signal, None, ProgressLog(quiet=True))
        except NonFiniteError as error:
            directory.write_text(FAILURE_FILE, f"{error}\n")
            return {"folder": str(directory.path), "error": str(error)}


def _check_same_options(directory: RunDirectory, stored: Config, planned: Config) -> None:
    """A sweep may be given more iterations, but no other change."""
    same = {"iterations": stored.iterations, "env": planned.env_name}
    same |= {"thoughts": stored.thoughts} if is_table_path(planned.thoughts) else {}
    old, new = get_values(stored), get_values(planned) | same
    if changed := [name for name in old if old[name] != new[name]]:
        raise BilevelError(
            f"{directory.path} holds a run with other {', '.join(changed)}. "
            "Choose another directory."
        )
