"""Builds a run's experiment, and creates or reopens its directory."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from bilevel_jax.builder import Experiment, build_experiment
from bilevel_jax.config import LOCAL_PREFIX, Config, parse_config, update_config
from bilevel_jax.defaults import get_values
from bilevel_jax.errors import BilevelError, OutOfMemoryError
from bilevel_jax.parts import Parts
from bilevel_jax.reasoners.table import normalize_text
from bilevel_jax.runs.checkpoints import CheckpointStore
from bilevel_jax.runs.directory import METRICS_FILE, TABLE_FILE, RunDirectory, RunSetup
from bilevel_jax.runs.fingerprints import check_environment, compute_env_fingerprint
from bilevel_jax.runs.loggers import check_loggers
from bilevel_jax.runs.loop import TrainingLoop
from bilevel_jax.runs.progress import TrainingProgress
from bilevel_jax.runs.trainer import Trainer
from bilevel_jax.runs.trust import sign_options
from bilevel_jax.types import TrainState
from envs_jax.common.errors import summarize_error


@contextlib.contextmanager
def open_experiment(
    config: Config, parts: Parts, setup: RunSetup | None = None, **options: Any
) -> Iterator[Experiment]:
    """Builds a new run's experiment, or a stored `setup`'s. Its workers end with the block."""
    source = setup or (config.init_from and RunDirectory(config.init_from).read_setup())
    questions = source.questions if source else ()
    try:
        experiment = build_experiment(
            config, parts, stored_questions=questions, is_stored=setup is not None, **options
        )
        with contextlib.closing(experiment.algorithm):
            yield experiment
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(
            f"The device is out of memory ({summarize_error(error)}). "
            "Lower num_envs, rollout_steps, lora.rank or chunk_tokens."
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    pattern = "RESOURCE_EXHAUSTED|[Oo]ut of memory"
    return isinstance(error, MemoryError | OutOfMemoryError) or bool(re.search(pattern, str(error)))


@contextlib.contextmanager
def create_run(
    directory: RunDirectory, trainer: Trainer, start_time: float
) -> Iterator[TrainingLoop]:
    """Writes a new run's directory, and holds its lock. A refusal leaves nothing behind."""
    state, setup = _build_first_state(trainer), _build_setup(trainer)
    with directory.lock():
        directory.check_empty()
        if table := trainer.experiment.reasoner.table:
            directory.write_text(TABLE_FILE, table.to_text())
        directory.write_setup(setup)
        sign_options(directory, setup.config)
        loop = TrainingLoop(directory, trainer, state, TrainingProgress(), start_time)
        try:
            yield loop
        except Exception as error:
            # Such a run can never continue, and would only block the corrected command.
            has_results = loop.progress.iteration or trainer.experiment.client  # Paid replies.
            if is_out_of_memory(error) and not has_results:
                directory.clear()
            raise


def reopen_run(
    directory: RunDirectory, trainer: Trainer, setup: RunSetup, start_time: float, lift_stop: bool
) -> TrainingLoop:
    """Restores a run in a locked directory. Nothing is written until every check has passed."""
    config, experiment = trainer.config, trainer.experiment
    check_loggers(config)
    check_environment(
        experiment, setup, f"Start a new run from it with --init-from {directory.path}."
    )
    check_questions(experiment, setup)
    if checkpoint := CheckpointStore(directory.path, experiment.model).read_latest():
        state, progress = checkpoint.restore_iteration(trainer.init_state()), checkpoint.progress
    elif directory.read_lines(METRICS_FILE):  # The first checkpoint precedes the first line.
        raise BilevelError(f"{directory.path} has lost its checkpoints, so it can't continue.")
    else:
        state, progress = _build_first_state(trainer), TrainingProgress()
    if config.total_iterations < progress.iteration:
        raise BilevelError(
            f"The run has done {progress.iteration} iterations, so its new total "
            f"can't be {config.iterations}."
        )
    if lift_stop and progress.reached_stop:
        trainer.config = config = update_config(config, stop_at_success=None)
    loop = TrainingLoop(directory, trainer, state, progress, start_time)
    fingerprint = setup.env_fingerprint or compute_env_fingerprint(experiment)
    questions = list(experiment.reasoner.questions)
    directory.write_setup(
        setup._replace(config=config, env_fingerprint=fingerprint, questions=questions)
    )
    return loop


def check_own_parts(required: list[str], given: list[str]) -> None:
    if missing := [name for name in required if name not in given]:
        arguments = " and ".join(
            sorted({"`env`" if name == "env" else "`parts`" for name in missing})
        )
        raise BilevelError(
            f"This run was trained with its own {' and '.join(missing)}. "
            f"Pass the same {arguments} from Python."
        )


def check_questions(experiment: Experiment, setup: RunSetup) -> None:
    """Refuses a run's own table if its questions are not those that the prompt policy learned."""
    current, stored = (
        {normalize_text(text): text for text in texts}
        for texts in (experiment.reasoner.questions, setup.questions)
    )
    if experiment.reasoner.table and stored and (changed := sorted(current.keys() ^ stored.keys())):
        change = "added" if changed[0] in current else "removed"
        raise BilevelError(
            f"The questions in {setup.config.thoughts} are not those that the run was trained "
            f"with: {(current | stored)[changed[0]]!r} was {change}."
        )


def resolve_paths(config: Config) -> Config:
    """Returns the config as `config.json` will hold it: valid from any working directory."""

    def to_plain_value(value: Any) -> Any:
        return value.item() if hasattr(value, "dtype") else value.__fspath__()

    def to_absolute_path(name: str, exists: Callable[[Path], bool]) -> str:
        path = Path(name).expanduser()
        return str(path.resolve()) if name and exists(path) else name

    try:
        values = get_values(config, explicit_only=True) | {"env": None}
        values = json.loads(json.dumps(values, default=to_plain_value)) | {"env": config.env}
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise BilevelError(
            f"A run stores its options as JSON, so they must be plain values: {error}"
        ) from error
    config = parse_config(values)
    changes: dict[str, Any] = {"model": to_absolute_path(config.model, Path.is_dir)}
    if isinstance(config.env, str):
        file, colon, name = config.env.rpartition(":")
        changes["env"] = to_absolute_path(file, Path.is_file) + colon + name
    if (thoughts := str(config.thoughts)).startswith(LOCAL_PREFIX):
        changes["thoughts"] = LOCAL_PREFIX + to_absolute_path(
            thoughts.removeprefix(LOCAL_PREFIX), Path.is_dir
        )
    init_from = config.init_from and str(RunDirectory(config.init_from).path)
    return update_config(config, init_from=init_from, **changes)


def _build_setup(trainer: Trainer) -> RunSetup:
    config, experiment = trainer.config, trainer.experiment
    own_parts = experiment.parts.list_names() + ["env"] * (not isinstance(config.env, str))
    fingerprint = compute_env_fingerprint(experiment)
    questions = list(experiment.reasoner.questions)
    return RunSetup(config, int(experiment.env.version), own_parts, fingerprint, questions)


def _build_first_state(trainer: Trainer) -> TrainState:
    config = trainer.config
    check_loggers(config)
    if config.warm_start and not trainer.experiment.env.expert_action:
        raise BilevelError(f"{config.env_name} has no expert to warm start from.")
    state = trainer.init_state()
    if config.init_from is None:
        return state
    source = RunDirectory(config.init_from)
    if (lora := source.read_setup().config.lora) != config.lora:
        raise BilevelError(f"{source.path} has other adapters: {lora}. Use the same lora options.")
    checkpoint = CheckpointStore(source.path, trainer.experiment.model).require_latest()
    # A policy that learned nothing there, such as a random one, is initialised as usual.
    policies = {key.split(".")[0] for key in checkpoint.arrays} & {"prompt", "action"}
    return checkpoint.restore(state, tuple(f"{policy}.params" for policy in policies))
