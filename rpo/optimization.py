"""`optimize`: Reflective Principle Optimization. Each round executes, reflects and optimises."""

import itertools
import random
from collections.abc import Mapping, Sequence
from typing import Any

from envs_jax.common.errors import RpoError
from envs_jax.common.files import PathLike
from envs_jax.common.terminal import print_message
from envs_jax.common.validation import validate_options
from rpo.agent import Agent
from rpo.benchmark import Benchmark, Episode
from rpo.errors import BudgetExceededError, ServerFault
from rpo.llm.options import LLM
from rpo.options import OptimizationOptions
from rpo.principles import Principles, diff_principles, resolve_principles, serialize_principles
from rpo.revision import Reviser
from rpo.run import Result, Run, compute_mean
from rpo.statistics import compare_episodes


def optimize(
    benchmark: Benchmark,
    llm: LLM,
    *,
    principles: Mapping[str, str] | PathLike | None = None,
    out: PathLike | None = None,
    reflector_llm: LLM | None = None,
    optimizer_llm: LLM | None = None,
    quiet: bool = False,
    **options: Any,
) -> Result:
    """Improves `principles`, by default none, and then runs the test tasks once.

    `options` are the fields of `OptimizationOptions`. The rest is as in `evaluate`.
    """
    options["reflector"] = options.get("reflector") or ("reward" if benchmark.rewarded else "self")
    settings = validate_options(OptimizationOptions, options)
    if settings.reflector == "reward" and not benchmark.rewarded:
        raise RpoError("The reward reflector needs rewards. Give answers, or use the self one.")
    if settings.reflector == "reward" and settings.reflect_on_test:
        raise RpoError("Only the self reflector may reflect on the test tasks.")
    if settings.test_initial and not benchmark.rewarded:
        raise RpoError("test_initial needs rewards, but the benchmark has none.")
    run = Run(benchmark, (llm, reflector_llm, optimizer_llm), settings, out, quiet)
    optimizer = _Optimizer(run, settings, principles)
    initial, comparison = optimizer.best, dict[str, Any]()
    with run.open_directory(initial):
        episodes: list[Episode] = []
        try:
            stopped_by = optimizer.run_rounds()
        except BudgetExceededError:
            stopped_by = "budget"
        if optimizer.faults and len(optimizer.faults) == optimizer.round_count:
            raise RpoError(f"No round produced principles. {optimizer.faults[-1]}")
        run.directory.write_file("principles.md", serialize_principles(optimizer.best))
        run.client.reserved_tokens = 0
        try:
            episodes = optimizer.run_tasks("test", optimizer.best, optimizer.test)
            if settings.test_initial:
                run.client.reserved_tokens = 0
                before = optimizer.run_tasks("initial test", initial, optimizer.test)
                comparison["initial_reward"] = compute_mean([episode.reward for episode in before])
                comparison |= compare_episodes(before, episodes)
        except BudgetExceededError:
            stopped_by = "budget"
        details = {"stopped_by": stopped_by} | optimizer.get_details() | comparison
        return run.write_summary(optimizer.best, episodes, **details)


class _Optimizer:
    """The state of the search. `best` remains valid if the budget ends a round."""

    def __init__(
        self, run: Run, settings: OptimizationOptions, initial: Mapping[str, str] | PathLike | None
    ):
        benchmark, rewards = run.benchmark, settings.reflector == "reward"
        actions = Agent(settings.style).get_actions(benchmark)
        self.run, self.settings = run, settings
        self.reviser = Reviser(
            run.client, benchmark.instructions, actions, settings.method, rewards, settings.plain
        )
        self.test = benchmark.split("test") if benchmark.rewarded else []
        held_out = benchmark.rewarded and not settings.reflect_on_test
        self.train = benchmark.split("train") if held_out else self.test or benchmark.split("all")
        self.validation = benchmark.split("validation") if rewards else []
        self.best = resolve_principles(initial, [action.name for action in actions])
        self.best_round, self.round_count = 0, 0
        self.scores: list[float | None] = []
        self.faults: list[ServerFault] = []

    def run_rounds(self) -> str:
        """Runs the rounds, and returns why they ended."""
        settings, current, stale_count = self.settings, self.best, 0
        best_episodes = self.run_tasks("validation 0", current, self.validation)
        self._report_round(0, "start", current, current, best_episodes)
        order = random.Random(settings.seed).sample(self.train, len(self.train))
        tasks, size = itertools.cycle(order), min(settings.batch_size, len(order))
        for number in range(1, settings.rounds + 1):
            batch, stage = list(itertools.islice(tasks, size)), f"round {number}"
            episodes = self.run_tasks(stage, current, batch, stage)
            episodes = [episode for episode in episodes if not episode.fault]
            try:
                proposal = self.reviser.revise(current, episodes, stage)
            except ServerFault as fault:
                self.round_count, self.faults = number, [*self.faults, fault]
                self._report_round(number, f"failed. {fault}", current, current, [])
                continue
            # With the self reflector there are no validation tasks, so every edit is kept.
            changed = proposal != current
            episodes = self.run_tasks(f"validation {number}", proposal, self.validation * changed)
            improvement = _compute_improvement(best_episodes, episodes)
            accepted = improvement >= 0 or settings.plain
            verdict = ("kept" if accepted else "undone") if changed else "unchanged"
            if changed and improvement >= 0:
                self.best, self.best_round, best_episodes = proposal, number, episodes
            self.round_count, stale_count = number, 0 if improvement > 0 else stale_count + 1
            self._report_round(number, verdict, current, proposal, episodes)
            current = proposal if accepted else current
            if self.validation and stale_count >= settings.patience:
                return "patience"
        return "rounds"

    def run_tasks(
        self, stage: str, principles: Principles, indices: list[int], sample: str = ""
    ) -> list[Episode]:
        """Runs the tasks `indices`, and then reserves the estimated tokens of the test stage."""
        if not indices:
            return []
        agent = Agent(self.settings.style, principles, native_tools=self.settings.native_tools)
        results = self.run.run_stage(stage, self.run.build_runner(agent), indices, sample)
        self.run.client.reserved_tokens = self.run.estimate_tokens(
            len(self.test) * (1 + self.settings.test_initial)
        )
        return [episode for (episode,) in results]

    def get_details(self) -> dict[str, Any]:
        return {
            "method": self.settings.method,
            "reflector": self.settings.reflector,
            "split": "test",
            "reflected_on_test": self.settings.reflect_on_test,
            "rounds": self.round_count,
            "failed_rounds": len(self.faults),
            "best_round": self.best_round,
            "validation_rewards": self.scores,
        }

    def _report_round(
        self, number: int, verdict: str, old: Principles, new: Principles, episodes: list[Episode]
    ) -> None:
        score = compute_mean([episode.reward for episode in episodes])
        tokens = self.run.client.total_tokens
        self.scores.append(score)
        line = {"round": number, "verdict": verdict, "validation_reward": score}
        line |= {"total_tokens": tokens, "principles": new, "diff": diff_principles(old, new)}
        self.run.directory.append_record("rounds.jsonl", line)
        self.run.directory.write_file("principles.md", serialize_principles(self.best))
        if not self.run.quiet:
            score_text = "" if score is None else f"validation {score:.3f}, "
            header = f"Round {number}: {score_text}{tokens:,} tokens, {verdict}"
            print_message(f"{header}\n{line['diff']}".strip(), stderr=True)


def _compute_improvement(old: Sequence[Episode], new: Sequence[Episode]) -> float:
    """Sums the reward differences over the tasks that both candidates have a score for."""
    pairs = [(before.reward, after.reward) for before, after in zip(old, new, strict=False)]
    changes = [b - a for a, b in pairs if a is not None and b is not None]
    return round(sum(changes), 9) if changes or not pairs else -1.0
