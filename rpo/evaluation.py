"""`evaluate`: measures one agent on a benchmark."""

import functools
from collections.abc import Mapping
from typing import Any

from envs_jax.common.errors import RpoError
from envs_jax.common.files import PathLike
from envs_jax.common.validation import validate_options
from rpo.agent import Agent
from rpo.baselines import Similarity, build_experience, compute_jaccard_similarity, run_reflexion
from rpo.benchmark import Benchmark, Episode
from rpo.errors import BudgetExceededError
from rpo.llm.options import LLM
from rpo.options import EvaluationOptions
from rpo.principles import resolve_principles
from rpo.revision import Reviser
from rpo.run import Result, Run, TaskRunner, compute_mean


def evaluate(
    benchmark: Benchmark,
    llm: LLM,
    *,
    principles: Mapping[str, str] | PathLike | None = None,
    out: PathLike | None = None,
    reflector_llm: LLM | None = None,
    optimizer_llm: LLM | None = None,
    similarity: Similarity = compute_jaccard_similarity,
    quiet: bool = False,
    **options: Any,
) -> Result:
    """Runs the test tasks, or another split.

    Args:
      benchmark: the tasks.
      llm: the executor.
      principles: by action, or a file. By default `pract` has the benchmark's, and others none.
      out: a directory for the run's files; by default none are written.
      reflector_llm: writes Reflexion's reflections; by default `llm`.
      optimizer_llm: writes ExpeL's insights; by default `llm`.
      similarity: of two goals, for ExpeL's choice of examples.
      quiet: whether to hide the progress bar.
      options: the fields of `EvaluationOptions`, such as `agent`.
    """
    settings = validate_options(EvaluationOptions, options)
    if settings.agent in ("reflexion", "expel") and not benchmark.rewarded:
        raise RpoError(f"{settings.agent} requires rewards, but the benchmark has none.")
    if settings.agent == "expel" and settings.split in ("train", "all"):
        raise RpoError("expel learns from the training tasks, so it can't be measured on them.")
    if principles is None and settings.agent == "pract":
        principles = benchmark.principles
    style = settings.agent if settings.agent in ("act", "cot") else "react"
    action_names = [action.name for action in Agent(style).get_actions(benchmark)]
    principles = resolve_principles(principles, action_names)
    agent = Agent(style, principles, native_tools=settings.native_tools)
    indices = benchmark.split(settings.split)
    run = Run(benchmark, (llm, reflector_llm, optimizer_llm), settings, out, quiet)
    details: dict[str, Any] = {"agent": settings.agent, "split": settings.split, "stopped_by": None}
    with run.open_directory(principles):
        runner = run.build_runner(agent)
        retry_runner = functools.partial(
            run_reflexion, agent, run.client, benchmark, trials=settings.trials
        )
        try:
            if settings.agent == "expel":
                runner, details["insights"] = _train_expel(run, agent, retry_runner, similarity)
            runner = retry_runner if settings.agent == "reflexion" else runner
            results = run.run_stage(settings.split, runner, indices, repeats=settings.repeats)
        except BudgetExceededError:  # The finished episodes are a biased sample.
            return run.write_summary(principles, [], **details | {"stopped_by": "budget"})
        if settings.agent == "reflexion":
            scored = [attempts for attempts in results if not attempts[-1].fault]
            details["mean_trials"] = compute_mean([len(attempts) for attempts in scored])
            details["first_trial_reward"] = compute_mean([first.reward for first, *_ in scored])
        return run.write_summary(principles, [attempts[-1] for attempts in results], **details)


def _train_expel(
    run: Run, agent: Agent, retry_runner: TaskRunner, similarity: Similarity
) -> tuple[TaskRunner, list[str]]:
    benchmark = run.benchmark
    reviser = Reviser(run.client, benchmark.instructions, agent.get_actions(benchmark))
    attempts = run.run_stage("train", retry_runner, benchmark.split("train"))
    experience = build_experience(reviser, attempts)

    def run_task(index: int, sample: str) -> list[Episode]:
        expel_agent = experience.configure_agent(agent, benchmark.tasks[index].goal, similarity)
        return run.build_runner(expel_agent)(index, sample)

    return run_task, list(experience.insights)
