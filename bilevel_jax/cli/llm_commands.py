"""The commands that call an LLM."""

import dataclasses
from typing import Annotated, Any, ClassVar

import tyro
from tyro.conf import OmitArgPrefixes, Positional

import bilevel_jax
from bilevel_jax.cli.commands import Directory, TrustFlag, refuse_env_options
from bilevel_jax.config import DEFAULT_MODEL, MAX_THOUGHT_TOKENS
from envs_jax.common.terminal import format_rows, print_message
from rpo.llm.options import LLM, CallOptions
from rpo.llm.progress import format_token_rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LlmFlags:
    FLATTENED: ClassVar = LLM, CallOptions  # Their fields are flags of the command.

    llm: Annotated[OmitArgPrefixes[LLM], tyro.conf.arg(name="reasoner")]
    calls: Annotated[OmitArgPrefixes[CallOptions], tyro.conf.arg(name="call")]

    def get_arguments(self) -> dict[str, Any]:
        values = dict(vars(self))
        return vars(values.pop("calls")) | values


@dataclasses.dataclass(frozen=True, kw_only=True)
class _WritingFlags(_LlmFlags):
    env: Annotated[Positional[str], tyro.conf.arg(metavar="ENV")]
    """A registered name, package.module:Class or file.py:Class."""
    policy_model: str = DEFAULT_MODEL
    """The model that must be able to read the text."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Questions(_WritingFlags):
    """Have an LLM write questions from an environment's task."""

    out: str = "questions.txt"
    """A new file."""
    count: int = 5
    """How many."""

    def __call__(self, env_options: dict[str, str]) -> None:
        result = bilevel_jax.write_questions(env_options=env_options, **self.get_arguments())
        rows = [("" if n else "Questions", text) for n, text in enumerate(result["questions"])]
        print_message(format_rows([*rows, *format_token_rows(result), ("File", result["file"])]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Thoughts(_WritingFlags):
    """Have an LLM write a table of thoughts, for train --thoughts FILE."""

    out: str = "thoughts.toml"
    """The table's file. If it exists, only missing thoughts are written."""
    questions: str | None = None
    """A file with a question on each line. By default the environment's."""
    direct: bool = False
    """Let the model choose each situation's question, for the method direct-prompt."""
    max_thought_tokens: int = MAX_THOUGHT_TOKENS
    """Longer thoughts are cut."""

    def __call__(self, env_options: dict[str, str]) -> None:
        result = bilevel_jax.write_thoughts(env_options=env_options, **self.get_arguments())
        rows = [("Written", f"{result['written']:,} thoughts")]
        if result["changed"]:
            cause = "had characters that the policy lacks, or were too long; see [originals]"
            rows.append(("Changed", f"{result['changed']:,} {cause}"))
        print_message(format_rows([*rows, *format_token_rows(result), ("File", result["file"])]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Refine(_LlmFlags, TrustFlag):
    """Improve a run's table of thoughts, by reflecting on its failed episodes."""

    run: Directory
    """The run's directory."""
    rounds: int = 1
    """How often to try."""
    batch_size: int = 4
    """The failed episodes that a round reflects on."""
    episodes: int = 1000
    """The fresh episodes on which each table is measured."""

    def __call__(self, env_options: dict[str, str]) -> None:
        refuse_env_options(env_options)
        result = bilevel_jax.refine(**self.get_arguments())
        kept = sum(line["verdict"] == "kept" for line in result["rounds"])
        rounds = "Rounds", f"{len(result['rounds'])}, of which kept {kept}"
        print_message(format_rows([rounds, *format_token_rows(result), ("File", result["file"])]))
