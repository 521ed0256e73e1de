"""What the paper's scripts share: budgets, runs that resume, and one file of results."""

import dataclasses
import hashlib
import itertools
import json
import multiprocessing
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import bilevel_jax
import envs_jax
import rpo
from bilevel_jax.benchmarks.stages import get_peak_memory
from bilevel_jax.collectors.expert import compute_reference_returns
from bilevel_jax.config import EXECUTION_OPTIONS, is_table_path
from bilevel_jax.defaults import get_values
from bilevel_jax.reports import Groups, Record, group_records, read_records
from rpo.options import EvaluationOptions

DIRECTORY = Path(__file__).parent
# The most iterations of a run on the `cpu` budget, the same for every method.
ITERATIONS = {
    "frozen-lake": 200,
    "frozen-lake-8x8": 200,
    "chain-world": 60,
    "chain-world-partial": 60,
    "hanoi": 200,
    "four-room": 80,
    "overcooked-tomato": 100,
    "overcooked-salad": 80,
    "overcooked-large": 80,
}
MAX_CURVE_POINTS = 40


class Job(NamedTuple):
    """A method in an environment. `thoughts` may also be `llm`, `llm-direct` or `llm-auto`."""

    env: str
    method: str = "bilevel"
    thoughts: str = "none"

    @property
    def label(self) -> str:
        source = "" if self.thoughts == "none" else f" ({self.thoughts})"
        return self.method + source


@dataclasses.dataclass(frozen=True)
class Study:
    """Runs what the results lack, and resumes an interrupted run."""

    budget: Literal["cpu", "paper"] = "cpu"
    """cpu: small rollouts, until 95% success. paper: 100 iterations of 32 x 40 steps."""
    seeds: tuple[int, ...] = (0, 1, 2)
    only: tuple[str, ...] = ()
    """Run only these environments or methods. none also draws results of earlier defaults."""
    model: str | None = None
    """An LLM, at $OPENAI_BASE_URL, for tables that are missing and for the inference baselines."""
    results: Path = DIRECTORY / "results"
    runs: Path = Path("runs/paper")

    def train_jobs(self, jobs: Iterable[Job]) -> list[Record]:
        records = []
        for job, seed in itertools.product(jobs, self.seeds):
            name = f"{job.env}-{job.method}-{job.thoughts}-{seed}"
            is_selected = self._is_selected(job.env, job.method)
            study = self if is_selected else dataclasses.replace(self, model=None)  # No LLM calls.
            config = study._build_config(job, seed)
            key = compute_config_key(config) if config else None
            values = self._find_result(name, key)
            if key and not values and is_selected:
                # A process of its own gives each run its true time and memory.
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    directory = self.runs / self.budget / f"{name}-{key}"
                    values = pool.apply(_train_and_summarize, (config, directory))
                self._store_result(name, key, values)
            if values:
                records.append(Record(job.env, job.label, **values))
        return records

    def run_baseline(self, env: str, agent: str) -> list[Record]:
        """Returns a record for each of an inference baseline's 20 episodes."""
        name, llm = f"{env}-{agent}", rpo.LLM(self.model or "unknown", max_tokens=300)
        options = EvaluationOptions(agent=agent, split="all", concurrency=1)  # type: ignore[arg-type]
        key = _compute_checksum([vars(llm), vars(options), _describe_environment(env)])
        values = self._find_result(name, key if self.model else None)
        if not values and self.model and self._is_selected(env, agent):
            result = rpo.evaluate(rpo.load(env, vary=False, tasks=20), llm, **vars(options))
            low, high = compute_reference_returns(envs_jax.make(env))
            rewards = [each.reward for each in result.episodes if each.reward is not None]
            returns = [round((reward - low) / (high - low), 4) for reward in rewards]
            values = {"summary": result.summary | {"env_steps": 0}, "returns": returns}
            self._store_result(name, key, values)
        summary = values.get("summary", {})
        return [
            Record(env, f"{agent} ({summary['model']})", summary, [(0, value)], [], stopped=True)
            for value in values.get("returns", ())
        ]

    def train_groups(self, jobs: Iterable[Job]) -> Groups:
        return group_records(self.train_jobs(jobs))

    def get_path(self, name: str) -> Path:
        (self.results / self.budget).mkdir(parents=True, exist_ok=True)
        return self.results / self.budget / name

    def write_table(self, name: str, text: str) -> None:
        self.get_path(name).write_text(f"{text}\n")
        print(text)

    def get_thought_table(self, env: str, kind: str) -> Path | None:
        """Returns the file of an LLM's thoughts, if it exists or can be written."""
        file = DIRECTORY / "tables" / f"{env}{kind.removeprefix('llm')}.toml"
        if self.model and not file.with_suffix(".json").exists():
            llm = rpo.LLM(self.model, temperature=0, max_tokens=200)
            questions = file.with_suffix(".txt") if kind == "llm-auto" else None
            if questions and not questions.exists():
                bilevel_jax.write_questions(env, llm, questions, count=4)
            options: dict[str, Any] = {"questions": questions, "direct": kind == "llm-direct"}
            counts = bilevel_jax.write_thoughts(env, llm, file, concurrency=1, **options)
            file.with_suffix(".json").write_text(f'{{"total_tokens": {counts["total_tokens"]}}}\n')
        return file if file.with_suffix(".json").exists() else None

    def _is_selected(self, *names: str) -> bool:
        """An environment in `only` narrows the environments, and a method the methods."""
        envs = {name for name in self.only if name in envs_jax.BUILT_IN}
        selections = envs, set(self.only) - envs
        return all(
            not selection or name in selection
            for name, selection in zip(names, selections, strict=True)
        )

    def _build_config(self, job: Job, seed: int) -> bilevel_jax.Config | None:
        options: dict[str, Any] = job._asdict() | {"seed": seed, "keep_thoughts": True}
        if job.method == "bilevel":  # The paper's figures are about its objective, the entropy.
            options["prompt"] = bilevel_jax.PromptConfig(estimator="expected")
        if job.thoughts.startswith("llm"):
            if not (table := self.get_thought_table(job.env, job.thoughts)):
                print(f"Skipped {job.label} in {job.env}: give --model, to write its table.")
                return None
            options["thoughts"] = str(table)
        if self.budget == "paper":
            options |= {"num_envs": 32, "rollout_steps": 40, "iterations": 100, "eval_interval": 5}
            return bilevel_jax.Config(**options)
        return bilevel_jax.Config(**options, iterations=ITERATIONS[job.env], stop_at_success=0.95)

    def _find_result(self, name: str, key: str | None) -> dict[str, Any]:
        """Returns the result with `key`; with no `key`, or under `--only none`, the newest one."""
        file = self.get_path("runs.jsonl")
        lines = map(json.loads, file.read_text().splitlines() if file.exists() else ())
        results = {line_key: values for line_name, line_key, values in lines if line_name == name}
        if results and key not in results and (key is None or "none" in self.only):
            print(f"{name}: using a stored result whose options may differ from today's.")
            return [*results.values()][-1]
        return results.get(key, {})

    def _store_result(self, name: str, key: str, values: dict[str, Any]) -> None:
        with self.get_path("runs.jsonl").open("a") as file:
            file.write(json.dumps([name, key, values], separators=(",", ":")) + "\n")
        print(f"Stored {name}.", flush=True)


def compute_config_key(config: bilevel_jax.Config) -> str:
    """Returns a checksum of all that decides a result: options, defaults, table and environment."""
    values = {k: v for k, v in get_values(config).items() if k not in EXECUTION_OPTIONS}
    values["iterations"] = config.total_iterations
    if is_table_path(config.thoughts):
        values["thoughts"] = Path(values["thoughts"]).read_text(encoding="utf-8")
    if ":" in config.env:  # A file of this directory counts by its content, wherever it is.
        path, _, name = config.env.rpartition(":")
        values["env"] = [name, Path(path).read_text(encoding="utf-8")]
    return _compute_checksum([values, _describe_environment(config.env, **config.env_options)])


def train_or_resume(config: bilevel_jax.Config, directory: Path) -> dict[str, Any]:
    """Returns the summary of the run in `directory`, whose name must include the config's key."""
    if (directory / "config.json").exists():
        return bilevel_jax.resume(directory, quiet=True)
    # An explicit num_envs is the same on every device, as the key is.
    config = dataclasses.replace(config, num_envs=int(config.num_envs))
    return bilevel_jax.train(config, directory, quiet=True)


def _describe_environment(name: str, **options: Any) -> list[Any]:
    if name not in envs_jax.BUILT_IN:
        return []
    env = envs_jax.make(name, **options)
    return [env.version, env.task, env.time_limit, env.history, env.actions, env.questions]


def _compute_checksum(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:12]


def _train_and_summarize(config: bilevel_jax.Config, directory: Path) -> dict[str, Any]:
    train_or_resume(config, directory)
    values = summarize_run(directory)
    values["summary"]["peak_memory_bytes"] = get_peak_memory()
    return values


def summarize_run(directory: Path) -> dict[str, Any]:
    """Returns the fields of a `Record` that a file of results stores."""
    (record,), _ = read_records([directory])
    summary = {name: value for name, value in record.summary.items() if "question" not in name}
    summary = {name: round(v, 4) if isinstance(v, float) else v for name, v in summary.items()}
    curves = {
        name: [*points[: -1 : 1 + len(points) // MAX_CURVE_POINTS], *points[-1:]]
        for name, points in (("returns", record.returns), ("entropies", record.entropies))
    }
    return {"summary": summary, "stopped": record.stopped} | curves
