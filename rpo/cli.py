"""The `rpo` command. Each subcommand is a thin call into a function of the package."""

import dataclasses
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro.conf import OmitArgPrefixes, Positional, Suppress

import rpo
from envs_jax.common.terminal import format_rows, print_message, split_flags
from rpo.llm.credentials import Credentials
from rpo.llm.options import LLM, CallOptions
from rpo.llm.progress import format_token_rows
from rpo.options import EvaluationOptions, OptimizationOptions
from rpo.run_directory import RunDirectory

DESCRIPTION = "Measure language-model agents, and improve their written principles."


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Command:
    benchmark: Annotated[Positional[str], tyro.conf.arg(metavar="BENCHMARK")]
    """academia, movie, weather, webshop, a gridworld or file.py:benchmark. Other flags, such as
    --data and --tasks, are its options."""
    llm: Annotated[OmitArgPrefixes[LLM], tyro.conf.arg(name="model")]
    options: Suppress[CallOptions]
    principles: str | None = None
    """A file of principles."""
    out: str | None = None
    """The run's directory; by default one under runs/."""
    reflector_model: str | None = None
    """Another model to reflect with."""
    reflector_base_url: str | None = None
    """Its server, if that is another."""
    reflector_api_key_env: str | None = None
    """The variable that holds its key. By default another host receives no key."""
    optimizer_model: str | None = None
    """Another model to optimise with."""
    optimizer_base_url: str | None = None
    """Its server, if that is another."""
    optimizer_api_key_env: str | None = None
    """The variable that holds its key. By default another host receives no key."""
    json: bool = False
    """Print the summary as JSON."""

    def execute(self, function: Callable[..., rpo.Result], options: dict[str, str]) -> None:
        benchmark = rpo.load(self.benchmark, **options)
        name = re.sub(r"\W+", "-", Path(self.benchmark).name)
        directory = RunDirectory(self.out or None, prefix=f"runs/rpo-{name}")
        summary = function(
            benchmark,
            self.llm,
            principles=self.principles,
            out=directory,
            reflector_llm=self._build_llm("reflector"),
            optimizer_llm=self._build_llm("optimizer"),
            **dataclasses.asdict(self.options),
        ).summary
        out = self.out or str(directory.path)
        if self.json:
            print(json.dumps(summary | {"folder": out}, indent=2))
        else:
            rows = _format_summary(summary, len(benchmark.tasks))
            print_message(format_rows([*rows, ("Results", out)]))

    def _build_llm(self, role: str) -> LLM:
        """Returns the executor's options with the overrides of `role`."""
        names = "model", "base_url", "api_key_env"
        overrides = {name: value for name in names if (value := getattr(self, f"{role}_{name}"))}
        llm = dataclasses.replace(self.llm, **overrides)
        if "api_key_env" in overrides or Credentials(llm).origin == Credentials(self.llm).origin:
            return llm
        return dataclasses.replace(llm, api_key_env=None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Eval(_Command):
    """Measure an agent on a benchmark."""

    options: Annotated[OmitArgPrefixes[EvaluationOptions], tyro.conf.arg(name="run")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Optimize(_Command):
    """Improve an agent's principles, and test them."""

    options: Annotated[OmitArgPrefixes[OptimizationOptions], tyro.conf.arg(name="run")]


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command. An expected error prints one message, and the exit status is 1."""
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    run_options = EvaluationOptions if tokens[:1] == ["eval"] else OptimizationOptions
    known_names = {f.name for cls in (_Command, LLM, run_options) for f in dataclasses.fields(cls)}
    try:
        tokens, options = split_flags(tokens, known_names)
        command = tyro.cli(Eval | Optimize, prog="rpo", description=DESCRIPTION, args=tokens)
        command.execute(rpo.evaluate if isinstance(command, Eval) else rpo.optimize, options)
    except (rpo.RpoError, OSError) as error:
        print_message(f"Error: {error}", stderr=True)
        sys.exit(1)
    except KeyboardInterrupt:
        print_message("Interrupted. The same command resumes the run.", stderr=True)
        os._exit(128 + signal.SIGINT)  # A plain exit would wait for the requests in flight.


def _format_summary(summary: dict[str, Any], task_count: int) -> list[tuple[str, str]]:
    score = "not measured" if summary["stopped_by"] == "budget" else "the benchmark has none"
    if summary["mean_reward"] is not None:
        error = f" ± {summary['standard_error']:.3f}" if summary["standard_error"] else ""
        score = f"{summary['mean_reward']:.3f}{error}, success {summary['success_rate']:.0%}"
    episodes = "{episodes} episodes, on the {split} split".format_map(summary)
    rows = [("Reward", score), ("Played", f"{episodes} of {task_count} tasks")]
    if summary["lost_episodes"]:
        rows.append(("Lost", "{lost_episodes} more, not scored. {last_fault}".format_map(summary)))
    if summary.get("gain_interval"):
        gain = "{reward_gain:+.3f} from {initial_reward:.3f}".format_map(summary)
        rows.append(
            ("Gain", gain + " (95% interval {:+.3f} to {:+.3f})".format(*summary["gain_interval"]))
        )
    if commonest := summary["commonest_invalid_action"]:
        rows.append(("Invalid", "{invalid_actions} of {actions} actions".format_map(summary)))
        rows.append(("", "{count} times {action!r:.100}. {cause}".format_map(commonest)))
    if "mean_trials" in summary:
        trials = "{mean_trials:.1f} a task; the first scored {first_trial_reward:.3f}"
        rows.append(("Trials", trials.format_map(summary)))
    if "rounds" in summary:
        rounds = "{rounds} ({failed_rounds} failed); principles.md is that of round {best_round}"
        rows.append(("Rounds", rounds.format_map(summary)))
    if summary["stopped_by"]:
        rows.append(("Stopped by", summary["stopped_by"]))
    return rows + format_token_rows(summary)
