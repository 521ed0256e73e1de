"""A run's metric as a function of its steps, episodes or seconds."""

from typing import Literal, NamedTuple

import numpy as np

from bilevel_jax.reports.records import Record

type XAxis = Literal["steps", "episodes", "seconds"]

X_AXES = {"steps": "environment steps", "episodes": "episodes", "seconds": "seconds of training"}
METRIC_LABELS = {
    "normalized_return": "normalised return",
    "mean_return": "return",
    "entropies": "action entropy (nats)",
}
EVALUATION_CURVES = "returns", "success_rate", "mean_return", "normalized_return"


class Curve(NamedTuple):
    """`values` at `positions`, of a run that lasted until `end`.

    With `keeps_last_value`, it stopped on success, and the curve continues level.
    """

    positions: np.ndarray
    values: np.ndarray
    end: float
    keeps_last_value: bool


def get_curve(run: Record, name: str, x: XAxis = "steps") -> Curve:
    """`name` is `returns`, `entropies`, or a key of `metrics.jsonl`."""
    if name in ("returns", "entropies"):
        points = getattr(run, name)
    else:
        points = [(line["env_steps"], line[name]) for line in run.metrics if _has(line, name)]
    steps, values = np.reshape(points, (-1, 2)).T
    steps = np.append(steps, run.summary["env_steps"])
    if x != "steps":
        key = "episodes" if x == "episodes" else "iteration_seconds"
        known = [(line["env_steps"], line.get(key, 0)) for line in run.metrics]
        known_steps, totals = np.transpose(known)
        steps = np.interp(steps, known_steps, totals if x == "episodes" else totals.cumsum())
    return Curve(steps[:-1], values, steps[-1], run.stopped and name in EVALUATION_CURVES)


def interpolate_curve(curve: Curve, positions: np.ndarray) -> np.ndarray:
    """Returns the values at `positions`, or NaN past the curve's last point."""
    if not len(curve.values):
        return np.full(len(positions), np.nan)
    right = None if curve.keeps_last_value else np.nan
    return np.interp(positions, curve.positions, curve.values, right=right)


def list_metrics(run: Record) -> set[str]:
    """Returns the keys of `metrics.jsonl` that have a number in `run`."""
    return {name for line in run.metrics for name in line if _has(line, name)}


def get_metric_label(run: Record, name: str) -> str:
    name = run.return_metric if name == "returns" else name
    return METRIC_LABELS.get(name, name.replace("_", " "))


def _has(line: dict, name: str) -> bool:
    return isinstance(line.get(name), int | float)
