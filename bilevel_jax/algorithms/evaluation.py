"""The result of complete episodes, apart from training, from either collector."""

import math
from typing import NamedTuple

import jax
import numpy as np

from bilevel_jax.collectors.collector import Collector, EpisodeTotals
from bilevel_jax.errors import NonFiniteError

NORMAL_QUANTILE = 1.96  # Of a two-sided 95% interval.


class Evaluation(NamedTuple):
    """The result of some episodes.

    Attributes:
      episodes: how many were played.
      success_rate: the fraction in which the task was solved.
      mean_return: the mean undiscounted return.
      normalized_return: that, on a scale from 0 for uniformly random actions to 1 for the
        expert's. None if there is no expert, or it does no better.
      mean_length: the mean number of steps.
      question_shares: how often each question was asked, as a fraction of all steps. The other
        steps chose no thought.
      scored_inputs: how many inputs the policies had to compute.
      questions_by_situation: how often each question was asked in each situation that occurred,
        followed by how often no thought was chosen, if that is a choice.
    """

    episodes: int
    success_rate: float
    mean_return: float
    normalized_return: float | None
    mean_length: float
    question_shares: list[float]
    scored_inputs: int
    questions_by_situation: dict[str, list[int]]


def compute_success_interval(success_rate: float, episode_count: int) -> tuple[float, float]:
    """Returns Wilson's 95% score interval, which stays within 0 and 1."""
    share = NORMAL_QUANTILE**2 / episode_count
    center = success_rate + share / 2
    radius = math.sqrt(share * success_rate * (1 - success_rate) + (share / 2) ** 2)
    lower, upper = ((center + sign * radius) / (1 + share) for sign in (-1, 1))
    return (lower if success_rate > 0 else 0.0), (upper if success_rate < 1 else 1.0)


def summarize_episodes(
    collector: Collector,
    totals: EpisodeTotals,
    episode_count: int,
    thoughts_disabled: bool,
    reference_returns: tuple[float, float],
) -> Evaluation:
    """Converts what `collector.run_episodes` returned to plain values."""
    totals = jax.device_get(totals)
    if totals.has_nan:
        raise NonFiniteError("A policy's scores or a reward are not finite.")
    counts, (low, high) = totals.question_counts, reference_returns
    mean_return, step_count = float(totals.reward_sum) / episode_count, int(counts.sum())
    question_count = 0 if thoughts_disabled else len(collector.agent.reasoner.questions)
    rows = zip(collector.situations if question_count else (), counts.tolist(), strict=False)
    return Evaluation(
        episodes=episode_count,
        success_rate=int(totals.success_count) / episode_count,
        mean_return=mean_return,
        normalized_return=(mean_return - low) / (high - low) if high > low else None,
        mean_length=step_count / episode_count,
        question_shares=(np.sum(counts, axis=0) / step_count).tolist()[:question_count],
        scored_inputs=int(totals.scored_count),
        questions_by_situation={situation: row for situation, row in rows if any(row)},
    )
