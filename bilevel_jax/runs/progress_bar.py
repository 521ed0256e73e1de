"""The progress of a run, on a terminal or in a log."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich import progress
from rich.console import Console

from bilevel_jax.execution.processes import is_primary_process

LINE_SECONDS = 15  # Between the lines of iterations that have no evaluation.
HEARTBEAT_SECONDS = 25  # The longest interval between two lines of a log.


class ProgressLog:
    """Prints to stderr. Where that is a file, a thread prints `status` if nothing else has."""

    def __init__(self, quiet: bool) -> None:
        self.console = Console(stderr=True, quiet=quiet or not is_primary_process())
        self.has_bar = not self.console.quiet and (
            self.console.is_terminal or self.console.is_jupyter
        )
        self.status, self._print_time = "loading", time.monotonic()
        self._start_time, self._closed = self._print_time, threading.Event()
        self._thread = threading.Thread(target=self._print_heartbeats, daemon=True)

    def __enter__(self) -> "ProgressLog":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        self._thread.join()

    def print_line(self, text: str) -> None:
        self._print_time = time.monotonic()
        self.console.out(text, highlight=False)

    def _print_heartbeats(self) -> None:
        while not (self.has_bar or self._closed.wait(self._get_seconds_until_heartbeat())):
            if self._get_seconds_until_heartbeat() <= 0:
                self.print_line(f"{time.monotonic() - self._start_time:.0f} s: {self.status}")

    def _get_seconds_until_heartbeat(self) -> float:
        return self._print_time + HEARTBEAT_SECONDS - time.monotonic()


@contextlib.contextmanager
def show_progress(
    log: ProgressLog, total: int, completed: int, step_count: int
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function that takes metrics. It moves the bar and prints up to a line a second.

    `completed` iterations have taken `step_count` steps so far.
    """
    columns = (
        progress.SpinnerColumn(),
        progress.BarColumn(bar_width=24),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeElapsedColumn(),
    )
    success, print_time, log.status = "", -math.inf, "compiling, and evaluating"

    def show_metrics(metrics: dict[str, Any]) -> None:
        nonlocal success, print_time, step_count
        if "success_rate" in metrics:
            success = f"success {metrics['success_rate']:4.0%}"
        speed = "untrained"
        if "iteration_seconds" in metrics:
            rate = (metrics["env_steps"] - step_count) / metrics["iteration_seconds"]
            speed, step_count = f"{rate:,.1f} steps/s", metrics["env_steps"]
        log.status = f"{metrics['iteration']} of {total} iterations done"
        bar.update(task, completed=metrics["iteration"], description=f"{success}  {speed}")
        if time.monotonic() - print_time >= (1 if "success_rate" in metrics else LINE_SECONDS):
            counts = f"iteration {metrics['iteration']:3}  episodes {metrics['episodes']:4}"
            result = success if "success_rate" in metrics else " " * len(success)
            log.print_line(f"{counts}  {result}  {speed}")
            print_time = time.monotonic()

    options: Any = {"console": log.console, "transient": True, "disable": not log.has_bar}
    with progress.Progress(*columns, **options) as bar:
        task = bar.add_task(log.status, total=total, completed=completed)
        if not log.has_bar:
            log.print_line("Compiling, and evaluating.")
        yield show_metrics
