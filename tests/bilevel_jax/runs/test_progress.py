import math

import pytest

from bilevel_jax.algorithms.evaluation import Evaluation
from bilevel_jax.errors import NonFiniteError
from bilevel_jax.runs.progress import TrainingProgress


@pytest.mark.parametrize(
    ("quick_rate", "confirmed_rate", "expected"),
    [(0.96, 0.95, 40), (0.96, 0.949, None), (0.945, 1.0, None)],
)
def test_95_percent_counts_only_when_new_episodes_confirm_it(quick_rate, confirmed_rate, expected):
    def evaluate(count):
        return Evaluation(count, {200: quick_rate, 1000: confirmed_rate}[count], 0, 0, 0, [], 0, {})

    progress = TrainingProgress(episodes=40)
    progress.run_evaluation(evaluate, 0.95, lambda: 1.0)
    assert (progress.episodes_to_95, progress.reached_stop) == (expected, bool(expected))
    progress.episodes = 50
    progress.run_evaluation(evaluate, 0.95, lambda: 2.0)
    assert progress.episodes_to_95 == expected


def test_an_undefined_return_is_null_but_an_undefined_loss_is_an_error():
    progress = TrainingProgress()
    metrics = {"episodes_started": 3, "steps_taken": 8}
    metrics |= {"action_input_tokens": 5, "prompt_input_tokens": 7}
    assert progress.add_iteration(metrics | {"action_return": math.nan})["action_return"] is None
    with pytest.raises(NonFiniteError, match="action_loss"):
        progress.add_iteration(metrics | {"action_loss": math.nan})
    assert (progress.iteration, progress.env_steps, progress.episodes) == (1, 8, 3)


@pytest.mark.parametrize(
    ("rate", "expected"), [(0.8, [40]), (0.9, [40, 200]), (0.95, [40, 200, 1000])]
)
def test_screening_plays_more_episodes_only_near_the_threshold(rate, expected):
    counts, progress = [], TrainingProgress()

    def evaluate(count):
        counts.append(count)
        return Evaluation(count, rate, 0, 0, 0, [], 0, {})

    progress.run_evaluation(evaluate, 0.95, lambda: 1.0, screen=True)
    assert counts == expected and progress.reached_stop == (1000 in expected)
