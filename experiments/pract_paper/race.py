"""RPO beside GEPA, the baselines and a control, on held-out tasks and one token budget."""

import dataclasses
import functools
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any

import tyro
from experiment import Experiment, RunRecord, average_over_seeds, format_score

import rpo
from bilevel_jax.reports import format_estimate, format_markdown_table
from rpo.agent import Agent, truncate_text
from rpo.llm.options import CallOptions
from rpo.revision import MAX_INPUT_LENGTH, format_transcript
from rpo.run import Run

# The best of four on validation, with seed 100. With GEPA's default, SmolLM2 invents episodes.
GEPA_REQUEST = (
    "An agent played these episodes:\n<side_info>\n\nIts principle so far: <curr_param>\n\n"
    "Write a better principle for that action, in one sentence of the form `If the task asks for "
    "..., first use ... and then ...`. Check where each argument came from. "
    "Leave out names or values from a task."
)
PARAPHRASE_REQUEST = "Say this in other words, in one sentence:"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptedOptions(CallOptions):
    request: str
    """The optimiser's prompt, which is part of the resolved config."""


@dataclasses.dataclass(frozen=True)
class Race(Experiment):
    benchmarks: tuple[str, ...] = ("movie",)
    tasks: int | None = 155
    test_tasks: int = 50
    """The last of them. A fifth of the rest is for validation."""
    max_steps: int = 8
    """A small model spends most of a longer episode in a loop."""
    rounds: int = 1000
    budget: int = 900_000
    """Tokens for each optimiser's run, its test included."""
    small_budget: int = 610_000
    """For a second run of PRAct-B, which should leave it half the tokens before the test."""
    only: tuple[str, ...] = ()
    """The rows to compute; by default all."""

    def load_benchmark(self, name: str) -> rpo.Benchmark:
        benchmark = super().load_benchmark(name)
        return dataclasses.replace(benchmark, test_tasks=self.test_tasks, max_steps=self.max_steps)

    def list_agents(self, benchmark: rpo.Benchmark) -> dict[str, Callable[[], list[RunRecord]]]:
        run_baseline = functools.partial(self.run_baseline, benchmark)
        run_optimizer = functools.partial(self.run_optimizer, benchmark, patience=self.rounds)
        control_options = PromptedOptions(seed=self.seeds[0], request=PARAPHRASE_REQUEST)
        gepa_options = [
            PromptedOptions(seed=seed, budget=self.budget, request=GEPA_REQUEST)
            for seed in self.seeds
        ]
        return {
            "ReAct": lambda: run_baseline("react"),
            "Act": lambda: run_baseline("act"),
            "Written principles": lambda: run_baseline("pract"),
            "Paraphrase control": lambda: [
                self.get_or_run(run_control, benchmark, control_options)
            ],
            "Reflexion": lambda: run_baseline("reflexion"),
            "ExpeL": lambda: run_baseline("expel"),
            "PRAct-B": lambda: run_optimizer(method="batch", budget=self.budget),
            "PRAct-B, small budget": lambda: run_optimizer(
                method="batch", budget=self.small_budget
            ),
            "PRAct-T": lambda: run_optimizer(method="traj", budget=self.budget),
            "GEPA": lambda: [self.get_or_run(run_gepa, benchmark, item) for item in gepa_options],
        }


class GepaAdapter:
    """GEPA's interface to a run: a candidate is the principles, and a datum is a task's index."""

    propose_new_texts = None

    def __init__(self, run: Run) -> None:
        self.run = run

    def evaluate(
        self, batch: list[int], candidate: dict[str, str], capture_traces: bool = False
    ) -> Any:
        import gepa

        episodes = run_tasks(self.run, "search", batch, candidate)
        if faults := [episode.fault for episode in episodes if episode.fault]:
            raise rpo.RpoError(f"GEPA would score a lost episode as a failure. {faults[0]}")
        scores = [episode.reward or 0.0 for episode in episodes]
        return gepa.EvaluationBatch(episodes, scores, episodes if capture_traces else None)

    def make_reflective_dataset(self, candidate: Any, batch: Any, names: list[str]) -> dict:
        max_length = MAX_INPUT_LENGTH // len(batch.scores)
        transcripts = [format_transcript(episode, True) for episode in batch.trajectories]
        texts = [truncate_text(transcript, max_length) for transcript in transcripts]
        feedback = "The instruction is the agent's principle for its action {}: {}"
        return {
            name: [{"Episode": text, "Feedback": feedback.format(*details)} for text in texts]
            for name, *details in Agent().get_actions(self.run.benchmark)
            if name in names
        }

    def request_reflection(self, prompt: str) -> str:
        return self.run.client.complete("optimizer", [{"role": "user", "content": prompt}]).text


def run_tasks(
    run: Run, stage: str, indices: list[int], principles: dict[str, str]
) -> list[rpo.Episode]:
    runner = run.build_runner(Agent("react", principles))
    return [episode for (episode,) in run.run_stage(stage, runner, indices)]


def run_gepa(
    benchmark: rpo.Benchmark, llm: rpo.LLM, budget: int, request: str, **options: Any
) -> rpo.Result:
    """GEPA stops where RPO would, but may finish its current iteration."""
    import gepa

    optimizer_llm = dataclasses.replace(llm, stop=False)  # Its instructions may quote an episode.
    run = Run(benchmark, (llm, None, optimizer_llm), CallOptions(**options), None, quiet=False)
    adapter, test_indices = GepaAdapter(run), benchmark.split("test")

    def is_budget_spent(state: Any) -> bool:
        return run.client.total_tokens + run.estimate_tokens(len(test_indices)) >= budget

    principles = gepa.optimize(
        seed_candidate={action.name: "" for action in Agent().get_actions(benchmark)},
        trainset=benchmark.split("train"),
        valset=benchmark.split("validation"),
        adapter=adapter,
        reflection_lm=adapter.request_reflection,
        reflection_prompt_template=request,
        stop_callbacks=is_budget_spent,
        seed=options["seed"],
    ).best_candidate
    return run.write_summary(principles, run_tasks(run, "test", test_indices, principles))


def run_control(benchmark: rpo.Benchmark, llm: rpo.LLM, request: str, **options: Any) -> rpo.Result:
    """The control's principles only paraphrase each action's description."""
    run = Run(benchmark, (llm, None, None), CallOptions(**options), None, quiet=False)
    principles = {}
    for name, _, description in Agent().get_actions(benchmark):
        messages = [{"role": "user", "content": f"{request} {description}"}]
        reply = run.client.complete("optimizer", messages)
        principles[name] = description if reply.truncated else reply.text
    episodes = run_tasks(run, "test", benchmark.split("test"), principles)
    return run.write_summary(principles, episodes)


def format_cells(records: list[RunRecord], react: RunRecord) -> list[str]:
    """Formats means over the seeds. The difference from ReAct is paired by task."""
    pairs = zip(average_over_seeds(records), react["rewards"], strict=True)
    differences = [pair[0] - pair[1] for pair in pairs if None not in pair]
    success_rate, training_tokens, total_tokens = (
        statistics.fmean(record[key] for record in records)
        for key in ("success_rate", "tokens_before_test", "total_tokens")
    )
    difference = "" if records == [react] else format_estimate(differences, "+.2f")
    token_counts = f"{training_tokens:,.0f}", f"{total_tokens - training_tokens:,.0f}"
    return [format_score(records), difference, f"{success_rate:.0%}", *token_counts]


if __name__ == "__main__":
    race = tyro.cli(Race, description=__doc__)
    if "GEPA" in (race.only or ["GEPA"]) and not importlib.util.find_spec("gepa"):
        raise SystemExit("GEPA needs `pip install --group experiments`. Or omit it with --only.")
    for name in race.benchmarks:
        benchmark = race.load_benchmark(name)
        rows = [["Agent", benchmark.name, "Over ReAct", "Solved", "Tokens to learn", "To test"]]
        agents = race.list_agents(benchmark)
        for label in race.only or agents:
            rows.append([label, *format_cells(agents[label](), *agents["ReAct"]())])
        race.write_table(f"race-{name}.md", format_markdown_table(rows))
