"""What an evaluation and an optimisation share: running episodes, and summarising them."""

import contextlib
import dataclasses
import hashlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from envs_jax.common.errors import RpoError
from envs_jax.common.files import PathLike
from rpo.agent import Agent
from rpo.benchmark import Benchmark, Episode
from rpo.llm.client import Client
from rpo.llm.options import LLM, CallOptions
from rpo.llm.progress import track_progress
from rpo.options import AgentOptions
from rpo.principles import Principles
from rpo.run_directory import RunDirectory
from rpo.statistics import summarize_invalid_actions

RESERVE_FACTOR = 1.5  # The safety margin on the tokens that are reserved for the test stage.

TaskRunner = Callable[[int, str], list[Episode]]  # (task index, sample) -> attempts.


class Result(NamedTuple):
    """A run's `summary`, its `principles` by action, and the `episodes` that were scored."""

    summary: dict[str, Any]
    principles: Principles
    episodes: list[Episode]


class Run:
    """A benchmark, a client and a directory. Each role's model defaults to the executor."""

    def __init__(
        self,
        benchmark: Benchmark,
        models: Sequence[LLM | None],
        options: CallOptions,
        out: PathLike | RunDirectory | None,
        quiet: bool,
    ) -> None:
        executor, reflector, optimizer = models
        if not isinstance(executor, LLM):
            raise RpoError(f"The model must be an rpo.LLM(name, base_url), not a {type(executor)}.")
        missing = [
            action.name for action in benchmark.actions if action.name not in benchmark.schemas
        ]
        if missing and isinstance(options, AgentOptions) and options.native_tools:
            raise RpoError(
                f"native_tools needs a schema for {missing[0]!r}, as `with_tools` gives."
            )
        roles = {"executor": executor, "reflector": reflector, "optimizer": optimizer}
        self.client = Client({role: llm or executor for role, llm in roles.items()}, options)
        self.directory = out if isinstance(out, RunDirectory) else RunDirectory(out)
        self.benchmark, self.quiet = benchmark, quiet
        self._episode_count, self._start_time = 0, time.perf_counter()
        self._tokens_before_test: int | None = None

    @contextlib.contextmanager
    def open_directory(self, principles: Principles) -> Iterator[None]:
        benchmark, servers = self.benchmark, self.client.servers
        texts = [task.goal for task in benchmark.tasks], benchmark.actions, benchmark.instructions
        models = {role: {"url": s.address} | s.settings for role, s in servers.items()}
        config = dataclasses.asdict(self.client.options) | {
            "benchmark": benchmark.name,
            "tasks": hashlib.sha256(ascii(texts).encode()).hexdigest()[:16],
            "models": models,
            "principles": principles,
        }
        with self.directory.open_run(config):
            self.client.run_directory = self.directory.path
            yield

    def build_runner(self, agent: Agent) -> TaskRunner:
        return lambda index, sample: [agent.run_episode(self.client, self.benchmark, index, sample)]

    def run_stage(
        self, stage: str, runner: TaskRunner, indices: list[int], sample: str = "", repeats: int = 1
    ) -> list[list[Episode]]:
        """Runs the tasks `indices`, and logs every attempt. A lost episode is retried once."""
        if stage == "test":
            self._tokens_before_test = self.client.total_tokens
        jobs = [(index, repeat) for repeat in range(repeats) for index in indices]

        def run_job(job: tuple[int, int]) -> list[Episode]:
            index, repeat = job
            attempts = runner(index, f"{sample}/{repeat}")
            if attempts[-1].fault:  # The steps before the fault are replayed from the cache.
                attempts = runner(index, f"{sample}/{repeat}")
            for episode in attempts:
                steps = [step._asdict() for step in episode.steps]
                record = {"stage": stage, "task": index, "repeat": repeat} | episode._asdict()
                self.directory.append_record("episodes.jsonl", record | {"steps": steps})
            return attempts

        results = track_progress(self.client, stage, run_job, jobs, self.quiet)
        self._episode_count += len(jobs)
        faults = [attempts[-1].fault for attempts in results if attempts[-1].fault]
        if 2 * len(faults) > len(results):
            raise RpoError(f"{len(faults)} of {len(results)} episodes were lost. {faults[-1]}")
        if not self.client.usage["executor"]["calls"]:
            raise RpoError(f"The model's context is too small. {self.client.last_fault}")
        return results

    def estimate_tokens(self, episode_count: int) -> int:
        """Returns the tokens to reserve for `episode_count` episodes, from the mean so far."""
        usage = self.client.usage["executor"]
        tokens = usage["prompt_tokens"] + usage["completion_tokens"]
        return round(RESERVE_FACTOR * tokens / max(self._episode_count, 1) * episode_count)

    def write_summary(
        self, principles: Principles, episodes: list[Episode], **details: Any
    ) -> Result:
        """Writes the summary. Lost episodes are counted, and never scored."""
        rewards = [episode.reward for episode in episodes if episode.reward is not None]
        faults = [episode.fault for episode in episodes if episode.fault]
        error = statistics.stdev(rewards) / len(rewards) ** 0.5 if len(rewards) > 1 else None
        summary = {
            "benchmark": self.benchmark.name,
            "model": self.client.servers["executor"].llm.model,
            "mean_reward": compute_mean([episode.reward for episode in episodes]),
            "standard_error": error,
            "success_rate": compute_mean([episode.success for episode in episodes]),
            "episodes": len(episodes) - len(faults),
            "lost_episodes": len(faults),
            "last_fault": faults[-1] if faults else None,
            **summarize_invalid_actions(episodes),
            **details,
            "tokens_before_test": self._tokens_before_test,
            **self.client.get_usage(),
            "wall_seconds": time.perf_counter() - self._start_time,
        }
        self.directory.write_file("summary.json", summary)
        return Result(summary, principles, episodes)


def compute_mean(values: Sequence[float | None]) -> float | None:
    """Returns the mean of the values that are not None."""
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None
