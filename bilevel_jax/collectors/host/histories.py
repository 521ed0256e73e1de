"""Episodes in worker processes, as a checkpoint stores them: a seed and the actions taken."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from envs_jax.host.pool import EpisodesBySlot, WorkerPool
from envs_jax.host.workers import EpisodeStart

NO_ACTION = -1


class ActionHistories(NamedTuple):
    """N episodes in progress.

    Attributes:
      seeds: `[N]` of their resets.
      action_indices: `[N, time_limit]` as in `HostEpisode`, and then `NO_ACTION`.
      prompt_return: `[N]` minus the sum of the action policy's entropies.
    """

    seeds: Any
    action_indices: Any
    prompt_return: Any


def get_action_histories(
    episodes: EpisodesBySlot, time_limit: int, prompt_return: Any
) -> ActionHistories:
    action_indices = np.full((len(episodes), time_limit), NO_ACTION, np.int32)
    for slot, episode in episodes.items():
        action_indices[slot, : len(episode.action_indices)] = episode.action_indices
    seeds = np.array([episodes[slot].start.seed for slot in range(len(episodes))], np.int32)
    return ActionHistories(seeds, action_indices, prompt_return)


def replay_episodes(
    pool: WorkerPool, starts: Sequence[EpisodeStart], action_indices: np.ndarray
) -> EpisodesBySlot:
    """Repeats the recorded actions. An episode that diverges from its record is restarted."""
    episodes, diverged = pool.reset(dict(enumerate(starts))), set[int]()
    for column in action_indices.T.tolist():
        actions = {s: a for s, a in enumerate(column) if a != NO_ACTION and s not in diverged}
        diverged |= {s for s, a in actions.items() if a >= len(episodes[s].latest.actions)}
        episodes |= pool.step(episodes, {s: a for s, a in actions.items() if s not in diverged})
        diverged |= {slot for slot in actions if episodes[slot].latest.done}
    return episodes | pool.reset({slot: starts[slot] for slot in sorted(diverged)})
