"""The warm start: before PPO, the action policy is fine-tuned on an expert's episodes."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from bilevel_jax.collectors.collector import Collector, Demonstrations
from bilevel_jax.errors import BilevelError
from bilevel_jax.execution.deduplication import take_rows
from bilevel_jax.types import MASKED_LOGIT, Params, Prediction, Samples, TrainState

WARM_START_STREAM = 2**31  # Beyond any split of the state's key.


def generate_warm_start_batches(
    collector: Collector,
    base_params: Params,
    state: TrainState,
    episode_count: int,
    batch_count: int,
    batch_size: int,
) -> Iterator[tuple[Array, Samples]]:
    """Yields the keys and samples for `Algorithm.fit_action_policy`."""
    root_key = jax.random.fold_in(jax.random.wrap_key_data(state.key), WARM_START_STREAM)
    play_key, *keys = jax.random.split(root_key, 1 + batch_count)
    demonstrations = collector.collect_demonstrations(play_key, base_params, state, episode_count)
    if not len(demonstrations.action_indices):
        raise BilevelError(
            f"warm_start={episode_count} needs demonstrations, but expert_action returned none."
        )
    for key in keys:
        yield key, sample_demonstrations(demonstrations, key, batch_size)


def sample_demonstrations(demonstrations: Demonstrations, key: Array, size: int) -> Samples:
    """Returns a batch whose loss is minus the log-likelihood of the expert's actions."""
    count = len(demonstrations.action_indices)
    rows = np.asarray(jax.random.permutation(key, max(size, count)))[:size] % count
    actions = demonstrations.action_indices[rows, None].astype(np.int32)
    is_expert = actions == np.arange(demonstrations.candidate_count)
    logits: Any = np.where(is_expert, 0, MASKED_LOGIT).astype(np.float32)
    zeros: Any = np.zeros(size, np.float32)
    fields = Prediction(logits, zeros), actions, zeros[:, None], zeros, zeros == 0
    return Samples(take_rows(demonstrations.inputs, rows), *fields)  # type: ignore[arg-type]
