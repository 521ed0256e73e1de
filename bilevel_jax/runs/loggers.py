"""Logs a run's metrics for TensorBoard and for Weights & Biases. Each client is an extra."""

import contextlib
import importlib.util
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from bilevel_jax.config import Config
from bilevel_jax.defaults import get_values
from bilevel_jax.errors import BilevelError
from bilevel_jax.execution.processes import is_primary_process
from bilevel_jax.runs.directory import RunDirectory
from envs_jax.common.errors import summarize_error

type Callback = Callable[[dict[str, Any]], None]

CLIENT_MODULES = {"tensorboard": "tensorboardX", "wandb": "wandb"}
WANDB_ID_FILE, WANDB_PROJECT = "wandb_id.txt", "bilevel-jax"


def list_loggers(config: Config) -> list[str]:
    names = config.logger, "tensorboard" if config.tensorboard else None
    return [name for name in CLIENT_MODULES if name in names and is_primary_process()]


def check_loggers(config: Config) -> None:
    """Refuses a logger that could not start. It never prompts, as wandb would store the key."""
    for name in list_loggers(config):
        if not importlib.util.find_spec(CLIENT_MODULES[name]):
            raise BilevelError(f"logger={name} needs the extra `{name}`. Install it.")
    if "wandb" in list_loggers(config):
        import wandb

        with _translate_wandb_errors():
            needs_key = wandb.setup().settings.mode in ("online", "shared") and not wandb.run
            if needs_key and not wandb.login(prompt=False, verify=False):
                raise BilevelError("logger=wandb needs $WANDB_API_KEY, or WANDB_MODE=offline.")


@contextlib.contextmanager
def open_loggers(directory: RunDirectory, config: Config, iteration: int) -> Iterator[Callback]:
    """Yields a function that takes metrics, for a run that has completed `iteration`."""
    with contextlib.ExitStack() as stack:
        contexts = {
            "tensorboard": _open_tensorboard(directory, iteration),
            "wandb": _open_wandb(directory, config),
        }
        loggers = [stack.enter_context(contexts[name]) for name in list_loggers(config)]

        def log_metrics(metrics: dict[str, Any]) -> None:
            for log_scalars in loggers:
                log_scalars(flatten_metrics(metrics))

        yield log_metrics


def flatten_metrics(metrics: dict[str, Any]) -> dict[str, float]:
    """Returns the defined values. The items of a list are `name/1`, `name/2` and so on."""
    scalars: dict[str, float] = {}
    for name, value in metrics.items():
        if isinstance(value, list):
            scalars |= {f"{name}/{number}": item for number, item in enumerate(value, 1)}
        elif value is not None:
            scalars[name] = value
    return scalars


@contextlib.contextmanager
def _open_tensorboard(directory: RunDirectory, iteration: int) -> Iterator[Callback]:
    """What was logged after `iteration` is dropped."""
    import tensorboardX

    def log_scalars(scalars: dict[str, Any]) -> None:
        for name, value in scalars.items():
            writer.add_scalar(name, value, scalars["iteration"])

    with tensorboardX.SummaryWriter(
        str(directory.path / "tensorboard"), purge_step=iteration + 1 if iteration else None
    ) as writer:
        yield log_scalars


@contextlib.contextmanager
def _open_wandb(directory: RunDirectory, config: Config) -> Iterator[Callback]:
    """A resumed run continues under its stored id. The threads of a sweep each get a run."""
    import wandb

    if not directory.read_lines(WANDB_ID_FILE):
        directory.write_text(WANDB_ID_FILE, f"{uuid.uuid4().hex}\n")
    settings = wandb.setup().settings
    with _translate_wandb_errors():
        run = wandb.init(
            project=settings.project or WANDB_PROJECT,
            name=directory.path.name,
            id=directory.read_lines(WANDB_ID_FILE)[0],
            resume=None if settings.mode == "offline" else "allow",
            reinit="create_new",
            dir=str(directory.path) if directory.is_local else None,
            config=get_values(config) | {"env": config.env_name},
        )
    with run:
        run.define_metric("*", step_metric="iteration")  # A kill repeats some iterations.
        yield run.log


@contextlib.contextmanager
def _translate_wandb_errors() -> Iterator[None]:
    import wandb

    try:
        yield
    except wandb.Error as error:
        raise BilevelError(f"Can't log to Weights & Biases: {summarize_error(error)}") from error
