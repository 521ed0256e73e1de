"""Displays the progress and the token usage of a run's model calls."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from rich import progress
from rich.console import Console

from envs_jax.common.terminal import print_message
from rpo.llm.client import Client

LOG_INTERVAL_SECONDS = 15  # Without a terminal, log lines replace the progress bar.


def track_progress[Item, Result](
    client: Client,
    label: str,
    function: Callable[[Item], Result],
    items: Sequence[Item],
    quiet: bool,
) -> list[Result]:
    """Returns `client.map(function, items)`, and displays a progress bar with the token count."""
    console, lock, printed_at = Console(stderr=True), threading.Lock(), time.monotonic()
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[tokens]:,} tokens"),
        progress.TimeElapsedColumn(),
    )
    hidden = quiet or not (console.is_terminal or console.is_jupyter)

    def process_item(item: Item) -> Result:
        nonlocal printed_at
        result = function(item)
        with lock:
            bar.update(task, advance=1, tokens=client.total_tokens)
            if hidden and not quiet and time.monotonic() - printed_at >= LOG_INTERVAL_SECONDS:
                count, printed_at = f"{bar.tasks[0].completed:.0f}/{len(items)}", time.monotonic()
                print_message(f"{label}: {count}, {client.total_tokens:,} tokens", stderr=True)
        return result

    with progress.Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task(label, total=len(items), tokens=client.total_tokens)
        return client.map(process_item, items)


def format_token_rows(usage: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns the result of `Client.get_usage` as rows for `format_rows`."""
    total = "{total_tokens:,}, of which cached {cached_tokens:,}".format_map(usage)
    line = "{}: {calls:,} calls, {prompt_tokens:,} read, {completion_tokens:,} written"
    role_rows = [("", line.format(role, **counts)) for role, counts in usage["tokens"].items()]
    rows = [("Tokens", total), *role_rows]
    if count := sum(counts.get("truncated_calls", 0) for counts in usage["tokens"].values()):
        rows.append(("Truncated", f"{count:,} replies, most likely by max_tokens"))
    return rows
