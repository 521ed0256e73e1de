"""The figures of a report. Each has a panel for each environment."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bilevel_jax.reports.curves import (
    X_AXES,
    XAxis,
    get_curve,
    get_metric_label,
    interpolate_curve,
)
from bilevel_jax.reports.records import Groups, Record
from bilevel_jax.reports.statistics import compute_band, compute_final_return, get_max_steps

MAX_COLUMNS, POINT_COUNT = 3, 400
TICKS: Any = {"nbins": 6, "steps": [1, 2, 5, 10]}
PANEL_WIDTH, PANEL_HEIGHT, LINE_HEIGHT = 5.6, 3.4, 0.155  # Inches.
TITLE_WIDTH, LEGEND_WIDTH, BAR_LABEL_WIDTH = 52, 80, 46  # Characters.
STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
STYLE |= {"axes.titlesize": 11, "legend.fontsize": 7.5, "pdf.fonttype": 42}


@matplotlib.rc_context(STYLE)
def plot_curves(groups: Groups, name: str, file: Path, x: XAxis = "steps") -> None:
    """Plots a metric's mean over seeds, with its 95% bootstrap band.

    Args:
      groups: the runs, from `group_records`.
      name: `returns`, `entropies`, or a key of `metrics.jsonl`.
      file: a PNG, PDF or SVG file.
      x: `steps`, `episodes` or `seconds`.
    """
    heights = [_measure_labels(methods, LEGEND_WIDTH - 6) for methods in groups.values()]
    (figure, panels), styles = _create_figure(groups, heights), _assign_styles(groups)
    for axes, methods in zip(panels, groups.values(), strict=True):
        curves = {k: [get_curve(run, name, x) for run in runs] for k, runs in methods.items()}
        end = max(curve.end for seeds in curves.values() for curve in seeds)
        for label, seeds in curves.items():
            limit = min(end if curve.keeps_last_value else curve.end for curve in seeds)
            positions = np.linspace(0, limit, POINT_COUNT if limit else 1)
            values = np.array([interpolate_curve(curve, positions) for curve in seeds])
            if np.isfinite(mean := values.mean(axis=0)).any():
                text = textwrap.fill(f"{label}, n={len(seeds)}", LEGEND_WIDTH)
                marker = "o" if np.isfinite(mean).sum() == 1 else ""
                axes.plot(positions, mean, label=text, marker=marker, **styles[label])
                color = styles[label]["color"]
                axes.fill_between(positions, *compute_band(values), color=color, alpha=0.2, lw=0)
        axes.set(xlabel=X_AXES[x], ylabel=get_metric_label(_get_first_run(methods), name))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(**TICKS, integer=x != "seconds"))
        axes.xaxis.set_major_formatter(ticker.FuncFormatter(_format_tick))
        if axes.lines:
            axes.figure.legend(loc="outside lower left", frameon=False, labelspacing=0.3)
    figure.savefig(file)


@matplotlib.rc_context(STYLE)
def plot_bars(groups: Groups, file: Path) -> None:
    """Plots the paper's Figure 3: the return over the last third, with its 95% interval."""
    bar_count, styles = max(map(len, groups.values())), _assign_styles(groups)
    bar_height = 0.08 + max(_measure_labels([label], BAR_LABEL_WIDTH) for label in styles)
    figure, panels = _create_figure(groups, [bar_count * bar_height] * len(groups), 1.2)
    for axes, methods in zip(panels, groups.values(), strict=True):
        max_steps = get_max_steps(methods)
        for index, (label, runs) in enumerate(methods.items()):
            values = np.array([[compute_final_return(run, max_steps)] for run in runs])
            axes.barh(index, values.mean(), color=styles[label]["color"])
            axes.hlines(index, *compute_band(values), color="black")
        axes.set_yticks(range(len(methods)), [textwrap.fill(k, BAR_LABEL_WIDTH) for k in methods])
        axes.set_xlabel(
            f"{get_metric_label(run := _get_first_run(methods), 'returns')}, last third"
        )
        if run.return_metric != "mean_return":
            axes.set_xlim(right=max(1.05, axes.get_xlim()[1]))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(**TICKS))
        axes.tick_params(axis="y", labelsize=STYLE["legend.fontsize"])
        axes.set_ylim(bar_count - 0.4, -0.6)  # Bars are equally thick.
    figure.savefig(file)


def _create_figure(
    groups: Groups, label_heights: Sequence[float], base_height: float = PANEL_HEIGHT
) -> tuple[Figure, list[Axes]]:
    """Each row of panels grows by the largest of its `label_heights`, so that no text overlaps."""
    column_count = min(len(groups), MAX_COLUMNS)
    heights = [base_height + max(row) for row in itertools.batched(label_heights, column_count)]
    figure = Figure((PANEL_WIDTH * column_count, sum(heights)), dpi=90, layout="constrained")
    grid = figure.subfigures(len(heights), column_count, squeeze=False, height_ratios=heights)
    panels = []
    for subfigure, environment in zip(grid.flat, groups, strict=False):
        subfigure.suptitle(textwrap.fill(environment, TITLE_WIDTH), size=STYLE["axes.titlesize"])
        panels.append(subfigure.add_subplot())
    return figure, panels


def _measure_labels(labels: Iterable[str], width: int) -> float:
    """Returns the height in inches of `labels` that are wrapped at `width`."""
    return LINE_HEIGHT * sum(len(textwrap.wrap(label, width)) for label in labels)


def _format_tick(value: float, position: int | None) -> str:
    exponent = min(int(math.log10(value)) // 3, 3) if value >= 1000 else 0
    return f"{value / 1000**exponent:g}{('', 'k', 'M', 'B')[exponent]}"


def _get_first_run(methods: dict[str, list[Record]]) -> Record:
    return next(iter(methods.values()))[0]


def _assign_styles(groups: Groups) -> dict[str, dict[str, Any]]:
    """A label has one style in all panels. The styles repeat after 80 labels."""
    labels = dict.fromkeys(label for methods in groups.values() for label in methods)
    palette = [matplotlib.colormaps["tab20"](i) for i in (*range(0, 20, 2), *range(1, 20, 2))]
    styles = ({"color": c, "linestyle": s} for s in ("-", "--", ":", "-.") for c in palette)
    return dict(zip(labels, itertools.cycle(styles)))
