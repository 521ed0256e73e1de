"""The tables of a report, in Markdown."""

import collections
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from bilevel_jax.reports.records import Groups, Record, format_environment
from bilevel_jax.reports.statistics import compute_final_return, compute_interval, get_max_steps

MAX_SITUATIONS = 30
RETURN_SUFFIXES = {"mean_return": " raw", "success_rate": " success"}


def format_results_table(groups: Groups) -> str:
    """Returns a row for each environment and label, with intervals over seeds."""
    header = ["Environment", "Method", "Seeds", "With thoughts", "With no thoughts"]
    rows = [
        [*header, "Return, last third", "Reached 95%", "Episodes to 95%, median", "Action entropy"]
    ]
    for environment, methods in groups.items():
        max_steps = get_max_steps(methods)
        for label, runs in methods.items():
            summaries = [run.summary for run in runs]
            episodes = [s["episodes_to_95"] for s in summaries]
            cells = [
                format_estimate(list(map(_get_rate_with_thoughts, runs)), ".1%"),
                format_estimate([s.get("success_rate_without_thoughts") for s in summaries], ".1%"),
                format_estimate([compute_final_return(run, max_steps) for run in runs], ".2f")
                + RETURN_SUFFIXES.get(runs[0].return_metric, ""),
                f"{sum(count is not None for count in episodes)} of {len(runs)}",
                format_estimate([np.inf if n is None else n for n in episodes], "g", np.median),
                format_estimate([run.entropies[-1][1] for run in runs if run.entropies], ".2f"),
            ]
            unfinished_count = sum(not run.is_finished for run in runs)
            count = f"{len(runs)}" + f", {unfinished_count} unfinished" * bool(unfinished_count)
            rows.append([environment, label, count, *cells])
    return format_markdown_table(rows)


def format_evaluations_table(groups: Groups) -> str:
    """Returns a row for each result that `bilevel eval` stored, or nothing if there is none."""
    rows = [
        [
            result["run"],
            str(result["iteration"]),
            format_environment(result["env"], result["env_options"], result["split"]),
            result["thoughts"],
            f"{'greedy' if result['greedy'] else 'sampled'}, seed {result['seed']}",
            f"{result['episodes']:,}",
            "{:.1%} [{:.1%}, {:.1%}]".format(result["success_rate"], *result["success_interval"]),
            f"{result['mean_return']:.3f}",
        ]
        for methods in groups.values()
        for runs in methods.values()
        for run in runs
        for result in sorted(run.evaluations, key=lambda result: result["iteration"])
    ]
    header = ["Run", "Iteration", "Evaluated on", "Thoughts", "Actions", "Episodes", "Success"]
    return format_markdown_table([[*header, "Return"], *rows]) if rows else ""


def _get_rate_with_thoughts(run: Record) -> float | None:
    """A summary of format version 1 has one rate, which had thoughts unless the run was weaned."""
    had_thoughts = run.summary.get("thoughts", "none") != "none" and ", weaned" not in run.label
    default = run.summary["success_rate"] if had_thoughts else None
    return run.summary.get("success_rate_with_thoughts", default)


def format_questions_table(runs: Sequence[Record]) -> str:
    """Returns each question's share in the most frequent situations of the last evaluations."""
    counts: dict[str, Any] = collections.defaultdict(int)
    for run in runs:
        for situation, question_counts in run.summary.get("questions_by_situation", {}).items():
            counts[situation] += np.array(question_counts)
    rows = [
        [text, f"{counts[text].sum():,}", *(f"{n / counts[text].sum():.0%}" for n in counts[text])]
        for text in sorted(sorted(counts, key=lambda text: -counts[text].sum())[:MAX_SITUATIONS])
    ]
    header = ["Situation", "Steps", *runs[0].summary["questions"], "No thought"]
    return format_markdown_table([header[: len(rows[0])], *rows]) if rows else ""


def format_estimate(values: Sequence[float | None], form: str, statistic: Any = np.mean) -> str:
    """Formats a statistic of the values that are not None, and of several, its interval."""
    if not (known := [value for value in values if value is not None]):
        return ""
    bounds = " [{:{form}}, {:{form}}]".format(*compute_interval(known, statistic), form=form)
    return (format(statistic(known), form) + bounds * (len(known) > 1)).replace("inf", "never")


def format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """Returns a table that is aligned, to be read in a terminal too. `rows[0]` is the header."""
    cells = [[escape_markdown(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def escape_markdown(text: str) -> str:
    """Returns one line in which Markdown finds no markup, link or image."""
    line = "".join(c if c.isprintable() else " " for c in text)
    return re.sub(r"[\\`*<>|&~$#!]|(?<=\])[(\[:]|(?<!\w)_|_(?!\w)|(?<=\w):(?=//)", r"\\\g<0>", line)
