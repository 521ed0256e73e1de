"""Statistics of runs and of their seeds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bilevel_jax.reports.curves import get_curve, interpolate_curve
from bilevel_jax.reports.records import Record

RESAMPLE_COUNT, BAND_RESAMPLE_COUNT = 10_000, 1000


def get_max_steps(methods: dict[str, list[Record]]) -> int:
    """Returns the environment steps of the longest run."""
    return max(run.summary["env_steps"] for runs in methods.values() for run in runs)


def compute_final_return(run: Record, max_steps: int) -> float:
    """Returns the mean return over the last third of training, as in the paper's Figure 3.

    A run that stopped on success counts as having lasted `max_steps`.
    """
    curve = get_curve(run, "returns")
    end = max_steps if run.stopped else curve.positions[-1]
    return float(interpolate_curve(curve, np.linspace(2 * end / 3, end, 100)).mean())


def compute_standard_error(values: Any) -> Any:
    """Returns the standard error of the mean along the first axis, or 0 for one value."""
    return np.std(values, axis=0, ddof=len(values) > 1) / np.sqrt(len(values))


def compute_interval(values: Sequence[float], statistic: Any = np.mean) -> tuple[float, float]:
    """Returns the 95% percentile bootstrap interval. Values may be infinite."""
    resamples = np.random.default_rng(0).choice(values, (RESAMPLE_COUNT, len(values)))
    ranked = np.sort(statistic(resamples, axis=1))
    return ranked[RESAMPLE_COUNT // 40], ranked[-1 - RESAMPLE_COUNT // 40]


def compute_band(values: np.ndarray) -> np.ndarray:
    """Returns `[2, P]` the 95% bootstrap interval of the mean of `values` `[seeds, P]`."""
    count = len(values)
    size = BAND_RESAMPLE_COUNT if count > 1 else 1
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), size) / count
    return np.sort(weights @ values, axis=0)[[size // 40, -1 - size // 40]]
