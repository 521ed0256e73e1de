"""The commands that train, and that use a run."""

import dataclasses
import io
import re
import sys
from typing import Annotated, Any, Literal

import tyro
from tyro.conf import Positional, Suppress

import bilevel_jax
from bilevel_jax.cli import display
from bilevel_jax.config import Config
from bilevel_jax.errors import BilevelError
from envs_jax.common.terminal import print_message

Directory = Annotated[Positional[str], tyro.conf.arg(metavar="DIR")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrustFlag:
    trust_code: bool = False
    """Allow code or a paid service that you did not give to train on this machine."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointFlags(TrustFlag):
    checkpoint: str = "latest"
    """latest, best (by evaluation), or the number of a kept iteration."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProcessFlags:
    distributed: bool = False
    """Run as one process of several. On TPU pods and under Slurm, that is all it takes."""
    coordinator: str | None = None
    """Elsewhere: the first process's HOST:PORT."""
    processes: int | None = None
    """Elsewhere: the number of processes."""
    process_id: int | None = None
    """Elsewhere: this one's number, from 0."""

    def connect_processes(self) -> None:
        arguments = self.coordinator, self.processes, self.process_id
        if self.distributed or arguments != (None, None, None):
            from bilevel_jax.execution import processes  # It imports JAX.

            processes.connect_processes(*arguments)
            if not processes.is_primary_process():
                sys.stdout = io.StringIO()


@dataclasses.dataclass(frozen=True)
class _ConfigFlags(ProcessFlags, Config):
    env: Annotated[Positional[str], tyro.conf.arg(metavar="ENV")] = Config.env
    """A registered name, alfworld, package.module:Class or file.py:Class."""
    env_options: Suppress[dict[str, Any]] = dataclasses.field(default_factory=dict)
    terminate_prefixes: Suppress[bool] = True
    config: str | None = None
    """A TOML file of these options. Flags override it."""

    def build_config(self, env_options: dict[str, str]) -> Config:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Config)}
        values["env_options"] = self.env_options | env_options
        return Config(**values)


@dataclasses.dataclass(frozen=True)
class Train(_ConfigFlags):
    """Train a new run. Other flags are options of the environment, such as --map 8x8."""

    out: str | None = None
    """A new or empty directory for the run; by default a new one under runs/."""

    def __call__(self, env_options: dict[str, str]) -> None:
        display.show_summary(bilevel_jax.train(self.build_config(env_options), self.out))


@dataclasses.dataclass(frozen=True)
class Sweep(_ConfigFlags):
    """Train a run for each seed and each point of a grid. It takes the options of train."""

    out: str = "runs/sweep"
    """The directory for the runs. The same command continues a sweep that was stopped."""
    seeds: tuple[int, ...] = ()
    """By default only --seed."""
    grid: tyro.conf.UseAppendAction[list[tuple[str, ...]]] = dataclasses.field(default_factory=list)
    """NAME=A,B for each option, such as action.learning_rate=3e-4,1e-3 or env.map=4x4,8x8."""

    def __call__(self, env_options: dict[str, str]) -> None:
        grid: dict[str, list[str]] = {}
        for entry in (entry for entries in self.grid for entry in entries):
            name, _, values = entry.partition("=")
            name = re.sub(r"^env\.", "env_options.", name.replace("-", "_"))
            if not values or name in grid:
                raise BilevelError(f"--grid takes NAME=A,B once for each name, unlike {entry!r}.")
            grid[name] = values.split(",")
        summaries = bilevel_jax.sweep(
            self.build_config(env_options), self.out, seeds=self.seeds, grid=grid
        )
        failure_count = sum("error" in summary for summary in summaries)
        print_message(f"{len(summaries)} runs, of which {failure_count} diverged.")
        print_message(f"Compare them: bilevel report {self.out}")


@dataclasses.dataclass(frozen=True)
class Bench(_ConfigFlags):
    """Time each stage of training. It takes the options of train."""

    scale: tuple[int, ...] = ()
    """Other numbers of environments at which to time an iteration."""
    plot: str | None = None
    """Plot that scaling in this file; by default at 8, 128 and 512 environments too."""
    random_weights: bool = False
    """Use random weights and a word-level tokenizer, and so no model hub."""
    trace: str | None = None
    """Write a JAX profiler trace of one iteration in this directory."""
    json: bool = False
    """Print the result as JSON."""

    def __call__(self, env_options: dict[str, str]) -> None:
        result = bilevel_jax.benchmark(
            self.build_config(env_options),
            scale=self.scale or ((8, 128, 512) if self.plot else ()),
            random_weights=self.random_weights,
            trace=self.trace,
        )
        (display.show_json if self.json else display.show_benchmark)(result)
        if self.plot:
            bilevel_jax.plot_scaling(result, self.plot)


@dataclasses.dataclass(frozen=True)
class Resume(ProcessFlags, TrustFlag):
    """Continue from a run's newest checkpoint."""

    dir: Directory
    """The run's directory."""
    iterations: int | None = None
    """The run's new total."""
    max_input_tokens: int | None = None
    """The run's new limit on an input's length."""

    def __call__(self, env_options: dict[str, str]) -> None:
        if env_options:
            raise BilevelError(
                "A run keeps its options: resume takes only --iterations and --max-input-tokens."
            )
        summary = bilevel_jax.resume(
            self.dir,
            self.iterations,
            max_input_tokens=self.max_input_tokens,
            trust_code=self.trust_code,
        )
        display.show_summary(summary)


@dataclasses.dataclass(frozen=True)
class _TrainedRunFlags(CheckpointFlags):
    dir: Directory
    """The run's directory."""
    thoughts: str | None = None
    """A thought source, or none. By default what the run was evaluated with."""
    env: str | None = None
    """Another environment."""
    split: Literal["train", "validation", "test", "all"] | None = None
    """The levels to play. By default validation, or with --levels all. Keep test for the end."""
    levels: str | None = None
    """A file of levels to play; XSB for sokoban."""
    seed: int = 0
    """The seed of all random numbers."""
    greedy: bool = False
    """Take the most probable question and action, instead of sampling them."""


@dataclasses.dataclass(frozen=True)
class Play(_TrainedRunFlags):
    """Show one episode. Other flags are options of the environment, such as --map 8x8."""

    gif: str | None = None
    """Also draw the episode in this file."""

    def __call__(self, env_options: dict[str, str]) -> None:
        options = dataclasses.asdict(self)
        steps = bilevel_jax.play(options.pop("dir"), env_options=env_options, **options)
        display.show_episode(steps)


@dataclasses.dataclass(frozen=True)
class Eval(_TrainedRunFlags):
    """Measure a run. Other flags are options of the environment, such as --map 8x8."""

    episodes: int = 1000
    """How many episodes to play."""
    json: bool = False
    """Print the result as JSON."""

    def __call__(self, env_options: dict[str, str]) -> None:
        options = dataclasses.asdict(self)
        del options["json"]
        result = bilevel_jax.evaluate(options.pop("dir"), env_options=env_options, **options)
        (display.show_json if self.json else display.show_evaluation)(result)


@dataclasses.dataclass(frozen=True)
class Envs:
    """List the environments, with their options."""

    def __call__(self, env_options: dict[str, str]) -> None:
        from envs_jax.registry import describe_all  # It imports JAX.

        refuse_env_options(env_options)
        display.show_environments(describe_all())


@dataclasses.dataclass(frozen=True)
class Export(CheckpointFlags):
    """Write a run's policies as PEFT adapters."""

    dir: Directory
    """The run's directory."""
    out: Annotated[Positional[str], tyro.conf.arg(metavar="OUT")]
    """A new or empty directory."""

    def __call__(self, env_options: dict[str, str]) -> None:
        refuse_env_options(env_options)
        options: Any = {"checkpoint": self.checkpoint, "trust_code": self.trust_code}
        display.show_export(bilevel_jax.export(self.dir, self.out, **options))


@dataclasses.dataclass(frozen=True)
class Report:
    """Compare runs, in tables and figures."""

    dirs: Annotated[Positional[tuple[str, ...]], tyro.conf.arg(metavar="DIR...")]
    """Runs, or directories with runs in them."""
    out: str = "report"
    """The directory for report.md and its figures. An earlier report there is replaced."""
    metric: str | None = None
    """The key of metrics.jsonl to plot, such as success_rate. By default the return."""
    x: Literal["steps", "episodes", "seconds"] = "steps"
    """What the curves are plotted against."""
    format: Literal["png", "pdf", "svg"] = "png"
    """The format of the figures."""

    def __call__(self, env_options: dict[str, str]) -> None:
        refuse_env_options(env_options)
        options: Any = {"metric": self.metric, "x": self.x, "format": self.format}
        print_message(bilevel_jax.report(self.dirs, self.out, **options))
        print_message(f"With figures: {self.out}/report.md")


def refuse_env_options(env_options: dict[str, str]) -> None:
    """Refuses unknown flags, for a command that builds no environment from its flags."""
    if env_options:
        raise BilevelError(f"This command has no option --{next(iter(env_options))}.")
