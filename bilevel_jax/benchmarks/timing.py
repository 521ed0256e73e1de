"""Times a call, with its first call apart."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from bilevel_jax.execution.processes import all_reduce_max

MIN_CALLS = 3


class Timing(NamedTuple):
    """The median `seconds` of a call, and how much longer the first took: its compile time."""

    seconds: float
    compile_seconds: float


def time_once(call: Callable[[], Any]) -> float:
    """Returns the seconds until the result of `call` is ready."""
    start_time = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start_time


def time_call(call: Callable[[], Any], min_seconds: float = 1.0) -> Timing:
    """After a first call, calls for `min_seconds`, and at least `MIN_CALLS` times."""
    first, total_seconds = time_once(call), 0.0
    durations: list[float] = []
    while all_reduce_max(
        len(durations) < MIN_CALLS or total_seconds < min_seconds
    ):  # All hosts call as often.
        durations.append(time_once(call))
        total_seconds += durations[-1]
    seconds = statistics.median(durations)
    return Timing(seconds, max(first - seconds, 0.0))
