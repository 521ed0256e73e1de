"""What PRAct's scripts share: the model, the data, and one file of results."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import rpo
from bilevel_jax.reports import format_estimate
from envs_jax.common.files import translate_write_errors, write_text_atomic
from rpo.options import EvaluationOptions, OptimizationOptions
from rpo.run import compute_mean

DATA_FILES = {
    "webshop": "webshop",
    "academia": "papers.jsonl.gz",
    "movie": "movies.jsonl.gz",
    "weather": "weather.csv",
}
BENCHMARK_OPTIONS = {"webshop": {"page_size": 3}}
TIMEOUT_SECONDS = 3600  # On a CPU, a request may be queued behind many others.
UNKEYED_OPTIONS = {"api_key_env", "base_url", "cache", "concurrency", "retries", "timeout"}

type RunRecord = dict[str, Any]  # A run's summary, with its test `rewards` and its `principles`.


@dataclasses.dataclass(frozen=True)
class Experiment:
    """Runs what the results lack. An interrupted run resumes through the cache."""

    model: str
    """At $OPENAI_BASE_URL."""
    data: Path | None = None
    """Holds webshop/, papers.jsonl.gz, movies.jsonl.gz and weather.csv; by default generated."""
    benchmarks: tuple[str, ...] = tuple(DATA_FILES)
    tasks: int | None = None
    """By default as in the paper: 250 in WebShop, and 60 in the others."""
    seeds: tuple[int, ...] = (0, 1, 2)
    """Of the optimisers. The other agents use the first."""
    rounds: int = 5
    temperature: float | None = 0.0
    stop: bool = True
    max_tokens: int = 400
    concurrency: int = 1
    results: Path = Path(__file__).parent / "results"

    def load_benchmark(self, name: str) -> rpo.Benchmark:
        options: dict[str, Any] = {"data": self.data / DATA_FILES[name]} if self.data else {}
        options |= {"tasks": self.tasks} if self.tasks else {}
        return rpo.load(name, **options, **BENCHMARK_OPTIONS.get(name, {}))

    def get_or_run(
        self, function: Callable[..., rpo.Result], benchmark: rpo.Benchmark, options: Any
    ) -> RunRecord:
        """Returns the stored record of this resolved config, or else runs `function`.

        `options` is a dataclass, so that the key includes its defaults.
        """
        llm = rpo.LLM(
            self.model,
            temperature=self.temperature,
            max_tokens=self.max_tokens,
            timeout=TIMEOUT_SECONDS,
            stop=self.stop,
        )
        arguments = dataclasses.asdict(options) | {"concurrency": self.concurrency}
        config = dataclasses.asdict(llm) | arguments | {"function": function.__name__}
        config |= {"benchmark": benchmark.name, "fingerprint": self._hash_benchmark(benchmark)}
        key = {name: value for name, value in config.items() if name not in UNKEYED_OPTIONS}
        path = self.results / "runs.jsonl"
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        for record in map(json.loads, filter(None, lines)):
            if record["key"] == key:
                return record
        self.results.mkdir(parents=True, exist_ok=True)
        result = function(benchmark, llm, **arguments)
        rewards = [episode.reward and round(episode.reward, 4) for episode in result.episodes]
        record = {"key": key, "rewards": rewards, "principles": result.principles} | result.summary
        with translate_write_errors(path), path.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(record, separators=(",", ":")) + "\n")
        return record

    def run_baseline(self, benchmark: rpo.Benchmark, agent: Any) -> list[RunRecord]:
        options = EvaluationOptions(agent=agent, seed=self.seeds[0])
        return [self.get_or_run(rpo.evaluate, benchmark, options)]

    def run_optimizer(
        self, benchmark: rpo.Benchmark, function: Callable = rpo.optimize, **options: Any
    ) -> list[RunRecord]:
        options_by_seed = (
            OptimizationOptions(seed=seed, rounds=self.rounds, **options) for seed in self.seeds
        )
        return [self.get_or_run(function, benchmark, resolved) for resolved in options_by_seed]

    def write_table(self, file_name: str, text: str) -> None:
        write_text_atomic(self.results / file_name, f"{text}\n")
        print(text)

    def _hash_benchmark(self, benchmark: rpo.Benchmark) -> str:
        """Covers the tasks, the texts, the limits, and the data that the tools read."""
        name = benchmark.name.split()[0]
        fields = vars(benchmark) | {"start": None} | BENCHMARK_OPTIONS.get(name, {})
        digest = hashlib.sha256(ascii(fields).encode())
        if self.data:
            source = self.data / DATA_FILES[name]
            for path in sorted(source.glob("items_*")) if source.is_dir() else [source]:
                digest.update(path.read_bytes())
        return digest.hexdigest()[:16]


def get_paper_options(name: str) -> dict[str, Any]:
    """WebShop learns from rewards. The tool benchmarks self-reflect on their test tasks."""
    if name == "webshop":
        return {"plain": True, "reflector": "reward", "batch_size": 10}
    return {"plain": True, "reflector": "self", "reflect_on_test": True, "batch_size": 4}


def average_over_seeds(records: Sequence[RunRecord]) -> list[Any]:
    """Returns each test task's mean reward, or None if all its episodes were lost."""
    columns = zip(*(record["rewards"] for record in records if record["rewards"]), strict=True)
    return list(map(compute_mean, columns))


def format_score(records: Sequence[RunRecord]) -> str:
    """Formats the mean reward over seeds, with a 95% bootstrap interval over the test tasks."""
    return format_estimate(average_over_seeds(records), ".3f")
