"""`report`: a page of tables and figures that compares runs."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from bilevel_jax.errors import BilevelError
from bilevel_jax.reports.curves import X_AXES, XAxis, list_metrics
from bilevel_jax.reports.figures import plot_bars, plot_curves
from bilevel_jax.reports.records import group_records, read_records
from bilevel_jax.reports.tables import (
    escape_markdown,
    format_evaluations_table,
    format_questions_table,
    format_results_table,
)
from envs_jax.common.errors import suggest_closest
from envs_jax.common.files import PathLike, translate_write_errors, write_text_atomic

TITLE = "# Report of bilevel-jax"
CAPTION = (
    "Brackets, bands and bars show 95% bootstrap intervals over seeds; with few seeds they are too "
    "narrow. Those of a single evaluation are Wilson's. Returns and episodes are with thoughts, "
    "unless the label says alone or weaned. A run that stopped on success keeps its last return "
    "to the end of the longest run. Returns are normalised from random play (0) to the expert (1), "
    "or raw where there is no expert."
)
FIGURES = {"Curves": "curves", "The last third": "bars", "Action entropy": "entropy"}
FORMATS = "png", "pdf", "svg"


def report(
    runs: PathLike | Iterable[PathLike],
    out: PathLike = "report",
    *,
    metric: str | None = None,
    x: XAxis = "steps",
    format: Literal["png", "pdf", "svg"] = "png",
) -> str:
    """Writes `report.md` and its figures. Returns the main table and the excluded runs.

    Args:
      runs: runs' directories, or directories with runs in them. Runs that differ only in seed and
        length count as seeds of one method. An unfinished one counts up to its last checkpoint.
      out: the directory for the report.
      metric: the key of `metrics.jsonl` that the curves show; by default the return.
      x: what the curves are plotted against.
      format: of the figures' files.
    """
    for name, value, choices in (("x", x, X_AXES), ("format", format, FORMATS)):
        if value not in choices:
            raise BilevelError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    records, excluded = read_records([runs] if isinstance(runs, str | os.PathLike) else runs)
    if metric and metric not in (names := sorted(set[str]().union(*map(list_metrics, records)))):
        raise BilevelError(f"No run has the metric {metric!r}.{suggest_closest(metric, names)}")
    groups, directory = group_records(records), Path(out).expanduser()
    page = directory / "report.md"
    files = [directory / f"{name}.{format}" for name in FIGURES.values()]
    has_outputs = any(file.exists() for file in (page, *files))
    if has_outputs and not (page.exists() and page.read_bytes().startswith(TITLE.encode())):
        raise BilevelError(
            f"{directory} has files that a report would replace. Choose another directory."
        )
    notes = (escape_markdown(f"Not counted: {path} {reason}.") for path, reason in excluded.items())
    tables = filter(None, [format_results_table(groups), format_evaluations_table(groups)])
    results = "\n\n".join([*tables, *notes])
    sections, marker = [TITLE, results, CAPTION], "" if format == "pdf" else "!"
    for title, file in zip(FIGURES, files, strict=True) if groups else ():
        sections.append(f"## {title}\n\n{marker}[{title}]({file.name})")
    for environment, methods in groups.items():
        for label, seeds in methods.items():
            if table := format_questions_table(seeds):
                title = escape_markdown(f"Questions of {label} in {environment}")
                sections.append(f"## {title}\n\n{table}")
    write_text_atomic(page, "\n\n".join(sections) + "\n")
    if groups:
        with translate_write_errors(directory):
            plot_curves(groups, metric or "returns", files[0], x)
            plot_bars(groups, files[1])
            plot_curves(groups, "entropies", files[2], x)
    return results
