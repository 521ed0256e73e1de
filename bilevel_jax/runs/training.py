"""`train` and `resume`: they set a run up, or continue it."""

import re
import time
from typing import Any

from bilevel_jax.config import Config, update_config
from bilevel_jax.errors import BilevelError, RunStopped
from bilevel_jax.execution.processes import synchronize_errors
from bilevel_jax.parts import NO_PARTS, Parts
from bilevel_jax.runs.directory import RunDirectory
from bilevel_jax.runs.lifecycle import (
    check_own_parts,
    create_run,
    open_experiment,
    reopen_run,
    resolve_paths,
)
from bilevel_jax.runs.loggers import Callback
from bilevel_jax.runs.loop import TrainingLoop
from bilevel_jax.runs.progress_bar import ProgressLog
from bilevel_jax.runs.signals import catch_stop_signals, restore_sigterm_handler
from bilevel_jax.runs.trainer import Trainer
from bilevel_jax.runs.trust import check_trust
from envs_jax.common.files import PathLike


@synchronize_errors()
def train(
    config: Config,
    out: PathLike | None = None,
    *,
    parts: Parts = NO_PARTS,
    callback: Callback | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Trains a new run, and returns its summary.

    Args:
      config: the options.
      out: a new or empty directory for the run; by default a new one under `runs`.
      parts: your own policies, thought source, estimator or loss.
      callback: gets each iteration's metrics.
      quiet: whether to show no progress.
    """
    start_time, config = time.perf_counter(), resolve_paths(config)
    restore_sigterm_handler()
    name = f"{re.split('[:/]', config.env_name)[-1]}-seed{config.seed}"
    directory = RunDirectory.find_unused(name) if out is None else RunDirectory(out)
    directory.check_empty()
    with (
        ProgressLog(quiet) as log,
        open_experiment(config, parts) as experiment,
        create_run(directory, Trainer(experiment), start_time) as loop,
    ):
        return _run_until_stopped(loop, callback, log)


@synchronize_errors()
def resume(
    run: PathLike,
    iterations: int | None = None,
    *,
    max_input_tokens: int | None = None,
    env: Any = None,
    parts: Parts = NO_PARTS,
    trust_code: bool = False,
    callback: Callback | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Continues from a run's newest checkpoint, and returns its summary.

    Args:
      run: the run's directory.
      iterations: its new total. For a run that has stopped on success, this also lifts that stop.
      max_input_tokens: its new limit on an input's length.
      env: the environment's instance or class, if the run was trained with one.
      parts: the parts that it was trained with.
      trust_code: allow code or a paid service that you did not give to `train` on this machine.
      callback: gets each iteration's metrics.
      quiet: whether to show no progress.
    """
    start_time, directory = time.perf_counter(), RunDirectory(run)
    restore_sigterm_handler()
    setup = directory.read_setup()
    check_own_parts(setup.own_parts, given := parts.list_names() + ["env"] * (env is not None))
    if given != setup.own_parts:
        raise BilevelError("A run must continue with the parts that it began with.")
    check_trust(directory, setup.config, trust_code, replaced=tuple(given))
    changes = {"iterations": iterations, "max_input_tokens": max_input_tokens, "env": env}
    config = update_config(setup.config, **{k: v for k, v in changes.items() if v is not None})
    with (
        ProgressLog(quiet) as log,
        directory.lock(),
        open_experiment(config, parts, setup) as experiment,
    ):
        loop = reopen_run(directory, Trainer(experiment), setup, start_time, iterations is not None)
        return _run_until_stopped(loop, callback, log)


def _run_until_stopped(
    loop: TrainingLoop, callback: Callback | None, log: ProgressLog
) -> dict[str, Any]:
    with catch_stop_signals() as get_stop_signal:
        summary = loop.run(get_stop_signal, callback, log)
    if summary["stopped_by"]:
        raise RunStopped(summary)
    return summary
