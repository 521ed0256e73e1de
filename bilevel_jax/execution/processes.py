"""Several processes on one run. All compute the same numbers, and the primary one writes them."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from bilevel_jax.errors import BilevelError, OtherProcessError
from envs_jax.common.errors import summarize_error

ERROR_SENTINEL = 2**31 - 1


def connect_processes(address: str | None, process_count: int | None, index: int | None) -> None:
    """Joins the other processes. On TPU pods and under Slurm, JAX finds what is not given."""
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(address, process_count, index, _get_local_device_ids())
    except (ValueError, RuntimeError) as error:
        raise BilevelError(
            f"Can't join the other hosts: {summarize_error(error)} Outside a TPU pod or Slurm, "
            "give --coordinator, --processes and --process-id."
        ) from error


def _get_local_device_ids() -> list[int] | None:
    """Returns this Slurm task's share of the GPUs that it sees. JAX's own choice is one GPU."""
    variables = os.environ
    node_gpu_count = int(variables.get("SLURM_GPUS_ON_NODE", 0))
    visible = variables.get("CUDA_VISIBLE_DEVICES")
    count = len(visible.split(",")) if visible else node_gpu_count
    if not count or "SLURM_GTIDS" not in variables or "JAX_LOCAL_DEVICE_IDS" in variables:
        return None
    requested = variables.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # [type:]count
    if count < node_gpu_count or requested == str(count):  # Slurm has bound them to this task.
        return list(range(count))
    share = max(1, count // len(variables["SLURM_GTIDS"].split(",")))  # This node's tasks.
    return [(int(variables["SLURM_LOCALID"]) * share + index) % count for index in range(share)]


def is_primary_process() -> bool:
    return jax.process_index() == 0


def run_on_primary_process[**Arguments](
    function: Callable[Arguments, None],
) -> Callable[Arguments, None]:
    """Makes a function do nothing in the other processes."""

    @functools.wraps(function)
    def wrapper(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
        if is_primary_process():
            function(*arguments, **keywords)

    return wrapper


def all_reduce_max(number: int) -> int:
    """Returns the maximum over all processes. Each waits here for the others, or their error."""
    if (maximum := _gather_max(number)) == ERROR_SENTINEL:
        raise OtherProcessError("Another process of this run failed. Its output names the cause.")
    return maximum


@contextlib.contextmanager
def synchronize_errors() -> Iterator[None]:
    """Raises an error of this block in the other processes too, at their next `all_reduce_max`."""
    try:
        yield
    except OtherProcessError:
        raise
    except Exception:
        _gather_max(ERROR_SENTINEL)
        raise
    all_reduce_max(0)


def _gather_max(number: int) -> int:
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).max())
