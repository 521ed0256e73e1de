"""What a summary says of its episodes besides their mean."""

import collections
import random
import statistics
from collections.abc import Sequence
from typing import Any

from envs_jax.common.errors import RpoError
from rpo.benchmark import Episode

RESAMPLE_COUNT = 2000


def compare_episodes(before: Sequence[Episode], after: Sequence[Episode]) -> dict[str, Any]:
    """Returns the mean `reward_gain`, and its 95% paired bootstrap `gain_interval`.

    Both must be episodes of the same tasks, in one order. A pair with a lost episode is left out.
    """
    if [episode.goal for episode in before] != [episode.goal for episode in after]:
        raise RpoError("before and after must be episodes of the same tasks, in the same order.")
    rewards = ((old.reward, new.reward) for old, new in zip(before, after, strict=True))
    gains = [new - old for old, new in rewards if old is not None and new is not None]
    interval, generator = None, random.Random(0)
    if len(gains) > 1:
        samples = (generator.choices(gains, k=len(gains)) for _ in range(RESAMPLE_COUNT))
        quantiles = statistics.quantiles(map(statistics.fmean, samples), n=40)
        interval = [quantiles[0], quantiles[-1]]
    mean = statistics.fmean(gains) if gains else None
    return {"reward_gain": mean, "gain_interval": interval, "paired_episodes": len(gains)}


def summarize_invalid_actions(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Counts the actions, and the invalid ones, and finds the commonest of those."""
    counts = collections.Counter(pair for episode in episodes for pair in episode.invalid_actions)
    commonest = [
        {"action": action, "cause": cause, "count": count}
        for (action, cause), count in counts.most_common(1)
    ]
    return {
        "actions": sum(bool(step.action) for episode in episodes for step in episode.steps),
        "invalid_actions": counts.total(),
        "commonest_invalid_action": next(iter(commonest), None),
    }
