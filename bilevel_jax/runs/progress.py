"""What a run has counted and measured so far. It becomes the lines of metrics and the summary."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from bilevel_jax.algorithms.evaluation import Evaluation
from bilevel_jax.config import TARGET_SUCCESS_RATE
from bilevel_jax.errors import NonFiniteError

SCREENING_EPISODES, QUICK_EPISODES, CONFIRMING_FACTOR = 40, 200, 5
SCREENING_MARGIN = 0.1  # About three standard errors of the screening episodes at 95%.
EVALUATION_METRICS = "success_rate", "mean_return", "normalized_return"
# These have no value when no episode ended, or when all returns were equal.
MAY_BE_UNDEFINED = ("_return", "_explained_variance")


@dataclasses.dataclass
class TrainingProgress:
    """Plain values that each checkpoint stores. Evaluations are dicts.

    `evaluation_cost` is the work of the first evaluation, in iterations, rounded up. It comes from
    counts, not from the clock, so that a run is reproducible.
    """

    iteration: int = 0
    env_steps: int = 0
    episodes: int = 0
    wall_seconds: float = 0.0
    episodes_to_95: int | None = None
    seconds_to_95: float | None = None
    reached_stop: bool = False
    evaluation_cost: int = 1
    token_sums: dict[str, float] = dataclasses.field(default_factory=dict)
    untrained: dict[str, Any] = dataclasses.field(default_factory=dict)
    latest: dict[str, Any] = dataclasses.field(default_factory=dict)

    def add_iteration(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Adds an iteration with the trainer's `metrics`, and returns its line."""
        line = dict(metrics)
        for name, value in metrics.items():
            if not all(map(math.isfinite, value if isinstance(value, list) else [value])):
                if not name.endswith(MAY_BE_UNDEFINED):
                    raise NonFiniteError(f"{name} is not finite.")
                line[name] = None
        self.iteration += 1
        self.env_steps += line.pop("steps_taken")
        self.episodes += line.pop("episodes_started")
        for name in ("action_input_tokens", "prompt_input_tokens"):
            self.token_sums[name] = self.token_sums.get(name, 0.0) + line[name]
        counts = {name: getattr(self, name) for name in ("iteration", "env_steps", "episodes")}
        return counts | line

    def run_evaluation(
        self,
        evaluate: Callable[[int], Evaluation],
        stop_at_success: float | None,
        get_elapsed_seconds: Callable[[], float],
        screen: bool = False,
        episode_count: int = QUICK_EPISODES,
    ) -> dict[str, Any]:
        """Evaluates. A threshold counts as reached only if more, fresh episodes confirm it.

        With `screen`, a few episodes come first, and are all if they are far from a threshold.
        """
        target = TARGET_SUCCESS_RATE if self.episodes_to_95 is None else None
        threshold = min((t for t in (target, stop_at_success) if t is not None), default=math.inf)
        quick = evaluate(SCREENING_EPISODES if screen else episode_count)
        if screen and quick.success_rate >= threshold - SCREENING_MARGIN:
            quick = evaluate(episode_count)
        confirmed = (
            evaluate(CONFIRMING_FACTOR * episode_count) if quick.success_rate >= threshold else None
        )
        self.record_evaluation(confirmed or quick)
        if confirmed:
            lower = min(quick.success_rate, confirmed.success_rate)
            if self.episodes_to_95 is None and lower >= TARGET_SUCCESS_RATE:
                self.episodes_to_95, self.seconds_to_95 = self.episodes, get_elapsed_seconds()
            self.reached_stop = stop_at_success is not None and lower >= stop_at_success
        return {
            **{name: getattr(quick, name) for name in EVALUATION_METRICS},
            "evaluation_episodes": quick.episodes,
            "confirmed_success_rate": confirmed.success_rate if confirmed else None,
        }

    def record_evaluation(self, evaluation: Evaluation) -> None:
        self.latest = evaluation._asdict() | {"iteration": self.iteration}

    def summarize(self) -> dict[str, Any]:
        def get_mean(name: str) -> float | None:
            return self.token_sums[name] / self.iteration if self.iteration else None

        return {
            **{name: self.latest[name] for name in EVALUATION_METRICS},
            "evaluation_episodes": self.latest["episodes"],
            "evaluation_iteration": self.latest["iteration"],
            **{f"untrained_{name}": self.untrained[name] for name in EVALUATION_METRICS},
            "untrained_question_shares": self.untrained["question_shares"],
            "iterations": self.iteration,
            "episodes": self.episodes,
            "env_steps": self.env_steps,
            "wall_seconds": self.wall_seconds,
            "episodes_to_95": self.episodes_to_95,
            "seconds_to_95": self.seconds_to_95,
            "action_input_tokens": get_mean("action_input_tokens"),
            "prompt_input_tokens": get_mean("prompt_input_tokens"),
        }
