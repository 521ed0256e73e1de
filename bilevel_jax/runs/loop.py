"""The loop around the trainer, which evaluates, logs and saves."""

import copy
import functools
import math
import time
from typing import Any

import jax

from bilevel_jax.algorithms.evaluation import Evaluation, compute_success_interval
from bilevel_jax.collectors.collector import ActingMode
from bilevel_jax.errors import NonFiniteError
from bilevel_jax.execution.processes import all_reduce_max, is_primary_process
from bilevel_jax.runs.checkpoints import BEST_DIRECTORY, CheckpointStore
from bilevel_jax.runs.directory import PROGRESS_FILE, SUMMARY_FILE, RunDirectory
from bilevel_jax.runs.loggers import Callback, open_loggers
from bilevel_jax.runs.progress import (
    CONFIRMING_FACTOR,
    EVALUATION_METRICS,
    QUICK_EPISODES,
    TrainingProgress,
)
from bilevel_jax.runs.progress_bar import ProgressLog, show_progress
from bilevel_jax.runs.signals import StopCheck
from bilevel_jax.runs.trainer import Trainer
from bilevel_jax.types import TrainState
from envs_jax.environment import VALIDATION

EVALUATION_STREAM = 2**31  # Folded into the seed's key, to keep evaluation apart from training.
# With levels, training does this many times the work of an evaluation before the next one.
TRAINING_PER_EVALUATION = 8


class TrainingLoop:
    """Continues a run in a locked directory. `start_time` is when loading began."""

    def __init__(
        self,
        directory: RunDirectory,
        trainer: Trainer,
        state: TrainState,
        progress: TrainingProgress,
        start_time: float,
    ) -> None:
        self.directory, self.trainer = directory, trainer
        self.state, self.progress = state, progress
        self._config, self._reasoner = trainer.config, trainer.experiment.reasoner
        self._episode_count = self._config.eval_episodes or QUICK_EPISODES
        self._is_alone = self._config.acts_alone or not self._reasoner.uses_thoughts
        self._has_levels = bool(trainer.experiment.env.get_splits())
        self._checkpoints = CheckpointStore(directory.path, model := trainer.experiment.model)
        self._best_checkpoints = CheckpointStore(directory.path, model, BEST_DIRECTORY)
        best = self._best_checkpoints.read_latest()
        self._best_evaluation = best.progress.latest if best else {}
        self._unsaved_best: tuple[TrainState, TrainingProgress] | None = None
        self._time_origin = start_time - progress.wall_seconds
        self._saved_iteration = progress.iteration if progress.untrained else None
        self._save_time = self._get_elapsed_seconds()
        directory.truncate_metrics(progress.iteration)
        if client := trainer.experiment.client:
            directory.attach_client(client)

    def run(
        self, get_stop_signal: StopCheck, callback: Callback | None, log: ProgressLog
    ) -> dict[str, Any]:
        """Trains until the run is finished or a signal stops it, and returns its summary."""
        all_reduce_max(0)  # Computing together must wait until no process has refused the run.
        callback = callback if is_primary_process() else None
        config, iteration, step_count = (
            self._config,
            self.progress.iteration,
            self.progress.env_steps,
        )
        try:
            with (
                show_progress(log, config.total_iterations, iteration, step_count) as show_metrics,
                open_loggers(self.directory, config, iteration) as log_metrics,
            ):
                self._train(get_stop_signal, [show_metrics, log_metrics, *filter(None, [callback])])
                with_thoughts, without_thoughts = self._evaluate_both_inputs()
        except NonFiniteError as error:
            kept = f" The checkpoint of iteration {self._saved_iteration} is kept."
            raise NonFiniteError(
                f"The run in {self.directory.path} stopped: {error}"
                f"{'' if self._saved_iteration is None else kept} "
                "Check the rewards, or lower the learning rate."
            ) from error
        self.progress.wall_seconds, stop_signal = self._get_elapsed_seconds(), get_stop_signal()
        summary = self._summarize(with_thoughts, without_thoughts)
        summary["stopped_by"] = stop_signal.name if stop_signal else None
        self.directory.write_json(SUMMARY_FILE, summary)
        self.directory.delete_file(PROGRESS_FILE)
        self.trainer.wait_for_compilation()
        return summary | {"folder": str(self.directory.path)}

    def _summarize(
        self, with_thoughts: dict[str, Any], without_thoughts: dict[str, Any]
    ) -> dict[str, Any]:
        return {
            "method": self._config.method,
            "split": VALIDATION if self._has_levels else None,
            "evaluation_thoughts": "none" if self._is_alone else self._reasoner.name,
            "success_rate_with_thoughts": with_thoughts.get("success_rate"),
            "success_rate_without_thoughts": without_thoughts.get("success_rate"),
            "question_shares": with_thoughts.get("question_shares", []),
            "questions_by_situation": with_thoughts.get("questions_by_situation", {}),
            "best_iteration": self._best_evaluation.get("iteration"),
            "best_success_rate": self._best_evaluation.get("success_rate"),
            "precision": self.trainer.experiment.model.backbone.compute.precision,
            "thoughts": self._reasoner.name,
            "questions": list(self._reasoner.questions),
        } | self.progress.summarize()

    def _train(self, get_stop_signal: StopCheck, callbacks: list[Callback]) -> None:
        progress = self.progress
        self.trainer.precompile(self.state, training=not self._is_finished())
        if not progress.untrained:
            if self._config.warm_start:
                self.state = self.trainer.run_warm_start(self.state)
            line = self._run_first_evaluation()
            progress.untrained = progress.latest
            self._track_best()
            self._save()
            line |= {name: progress.latest[name] for name in EVALUATION_METRICS}
            line["evaluation_episodes"] = progress.latest["episodes"]
            for callback in callbacks:
                callback({"iteration": 0, "env_steps": 0, "episodes": 0} | line)
        while not (get_stop_signal() or self._is_finished()):
            metrics = self._run_iteration()
            self.directory.append_metrics(metrics)
            if self._get_elapsed_seconds() - self._save_time >= self._config.checkpoint_seconds:
                self._save()
            for callback in callbacks:
                callback(metrics)
        if self._is_finished():
            was_evaluated = progress.latest["iteration"] == progress.iteration
            self._run_full_evaluation()
            if not was_evaluated:
                self._track_best()
        self._save()

    def _is_finished(self) -> bool:
        succeeded = self.progress.reached_stop and self._config.stop_at_success is not None
        return succeeded or self.progress.iteration >= self._config.total_iterations

    def _run_iteration(self) -> dict[str, Any]:
        progress, start_time = self.progress, time.perf_counter()
        self.state, arrays = jax.block_until_ready(self.trainer.run_iteration(self.state))
        metrics = {"iteration_seconds": time.perf_counter() - start_time}
        metrics |= {name: value.tolist() for name, value in jax.device_get(arrays).items()}
        line = progress.add_iteration(metrics)
        if self._is_evaluation_due(line):
            line |= self._run_evaluation()
            self._track_best()
        return line

    def _is_evaluation_due(self, line: dict[str, Any]) -> bool:
        """Work is counted in inputs, and not timed, so that a run is reproducible."""
        config, progress = self._config, self.progress
        if config.eval_interval or not self._has_levels:
            return progress.iteration % (config.eval_interval or progress.evaluation_cost) == 0
        step_count = config.num_envs * config.rollout_steps
        work = line["action_scored_inputs"] + line["prompt_scored_inputs"]
        work += 2 * config.epochs * step_count  # A gradient counts as two passes.
        work *= progress.iteration - progress.latest["iteration"]
        return work >= TRAINING_PER_EVALUATION * progress.latest["scored_inputs"]

    def _run_first_evaluation(self) -> dict[str, Any]:
        """Also decides whether evaluations are costly. With levels, they always are."""
        config, progress = self._config, self.progress
        progress.evaluation_cost = 1 + self._has_levels
        line = self._run_evaluation()
        if not self._has_levels:
            # An iteration computes about so many inputs if none repeats, a gradient counting two.
            cost = 1 + len(self._reasoner.questions) + 4 * config.epochs
            cost *= config.num_envs * config.rollout_steps
            progress.evaluation_cost = max(1, math.ceil(progress.latest["scored_inputs"] / cost))
            self._run_full_evaluation()
        return line

    def _evaluate(self, episode_count: int, swaps_input: bool = False) -> Evaluation:
        path = EVALUATION_STREAM, self.progress.iteration, episode_count
        key = functools.reduce(jax.random.fold_in, path, jax.random.key(self._config.seed))
        mode = ActingMode(thoughts_disabled=self._config.acts_alone != swaps_input)
        return self.trainer.evaluate(key, self.state, episode_count, mode)

    def _run_evaluation(self) -> dict[str, Any]:
        config, progress = self._config, self.progress
        screen = progress.evaluation_cost > 1 and not (config.eval_interval or config.eval_episodes)
        return progress.run_evaluation(
            self._evaluate,
            config.stop_at_success,
            self._get_elapsed_seconds,
            screen,
            self._episode_count,
        )

    def _run_full_evaluation(self) -> None:
        progress = self.progress
        count = self._episode_count * (CONFIRMING_FACTOR if progress.evaluation_cost == 1 else 1)
        if (
            progress.latest["iteration"] != progress.iteration
            or progress.latest["episodes"] < count
        ):
            progress.record_evaluation(self._evaluate(count))

    def _evaluate_both_inputs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the evaluations with and without thoughts. A stopped run has only its own."""
        latest, other = self.progress.latest, {}
        if not self._reasoner.uses_thoughts:
            return {}, latest
        if self._is_finished():
            is_cheap = self.progress.evaluation_cost == 1
            count = latest["episodes"] if is_cheap else self._episode_count
            other = self._evaluate(count, swaps_input=True)._asdict()
        return (other, latest) if self._is_alone else (latest, other)

    def _track_best(self) -> None:
        """Ranks by the success rate's lower bound, as evaluations differ in size, then return."""

        def get_rank(evaluation: dict[str, Any]) -> tuple[float, float]:
            interval = compute_success_interval(evaluation["success_rate"], evaluation["episodes"])
            return interval[0], evaluation["mean_return"]

        latest, best = self.progress.latest, self._best_evaluation
        if not best or (
            latest["iteration"] != best["iteration"] and get_rank(latest) > get_rank(best)
        ):
            self._best_evaluation = latest
            self._unsaved_best = copy.deepcopy((jax.device_get(self.state), self.progress))

    def _save(self) -> None:
        if self._unsaved_best:  # It goes first: a resumed run never repeats an earlier iteration.
            self._best_checkpoints.save(*self._unsaved_best, max_count=1)
            self._unsaved_best = None
        if self._saved_iteration != self.progress.iteration:
            self.progress.wall_seconds = self._get_elapsed_seconds()
            self.directory.flush_metrics()
            self._checkpoints.save(self.state, self.progress, self._config.keep_checkpoints)
            evaluations = self.progress.latest, dict[str, Any]()
            summary = self._summarize(*evaluations[:: -1 if self._is_alone else 1])
            self.directory.write_json(PROGRESS_FILE, summary)
            self._saved_iteration = self.progress.iteration
            self._save_time = self._get_elapsed_seconds()

    def _get_elapsed_seconds(self) -> float:
        return time.perf_counter() - self._time_origin
