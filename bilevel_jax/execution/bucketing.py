"""Ragged batches on the host: rows of equal shape form a bucket, and each bucket compiles once.

A ragged batch is a NumPy array of objects, each the pytree of one row.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from bilevel_jax.types import MASKED_LOGIT, PyTree


def round_up_to_bucket(size: int, smallest: int, factor: int = 2) -> int:
    """Returns the first of `smallest`, `smallest * factor`, ... that is at least `size`."""
    return smallest if size <= smallest else round_up_to_bucket(size, smallest * factor, factor)


def resize_logits(logits: Any, width: int) -> np.ndarray:
    """Cuts or pads the last axis to `width` candidates. Those added are never sampled."""
    logits = np.asarray(logits)[..., :width]
    padding = np.full((*logits.shape[:-1], width - logits.shape[-1]), MASKED_LOGIT, np.float32)
    return np.concatenate([logits, padding], axis=-1)


def stack_rows(rows: Sequence[PyTree] | np.ndarray, ragged: bool = False) -> PyTree:
    """Returns a batch of `rows`: a ragged one, or else a pytree of stacked leaves."""
    if ragged:
        return np.fromiter(rows, object, len(rows))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


def group_by_shape(rows: Sequence[PyTree] | np.ndarray) -> list[list[int]]:
    """Returns the indices of each bucket's rows."""
    buckets: dict[tuple[Any, ...], list[int]] = {}
    for index, row in enumerate(rows):
        buckets.setdefault(tuple(map(np.shape, jax.tree.leaves(row))), []).append(index)
    return list(buckets.values())


def scan_on_host(step: Callable[[PyTree, Any], Any], carry: PyTree, items: Any) -> PyTree:
    """Like `jax.lax.scan`, for a `step` that cannot be traced."""
    outputs = []
    for item in np.asarray(items):
        carry, output = step(carry, item)
        outputs.append(output)
    return carry, stack_rows(outputs)
