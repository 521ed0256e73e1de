"""The options of an evaluation and of an optimisation."""

from dataclasses import dataclass
from typing import Literal

from envs_jax.common.validation import PositiveInt
from rpo.llm.options import CallOptions

Style = Literal["act", "cot", "react"]


@dataclass(frozen=True, kw_only=True)
class AgentOptions(CallOptions):
    """The options that `evaluate` and `optimize` share."""

    native_tools: bool = False
    """Send the actions as `tools` with JSON schemas, for a model and a server that support them."""


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(AgentOptions):
    """The options of `evaluate`."""

    agent: Literal["act", "cot", "react", "pract", "reflexion", "expel"] = "pract"
    """pract is react with principles."""
    split: Literal["test", "validation", "train", "all"] = "test"
    """The tasks to run. With fewer than five, all are test tasks."""
    repeats: PositiveInt = 1
    """Episodes of each task."""
    trials: PositiveInt = 4
    """The maximum number of attempts at a task, for reflexion and for expel's training."""


@dataclass(frozen=True, kw_only=True)
class OptimizationOptions(AgentOptions):
    """The options of `optimize`."""

    method: Literal["traj", "batch"] = "batch"
    """traj optimises on each reflection and then summarises; batch does it in one call."""
    reflector: Literal["reward", "self"] | None = None
    """By default reward, if the benchmark has rewards."""
    rounds: PositiveInt = 5
    """The maximum number of rounds of executing, reflecting and optimising."""
    batch_size: PositiveInt = 8
    """Training tasks in each round."""
    patience: PositiveInt = 3
    """With rewards, stop after this many rounds with no improvement on validation."""
    style: Style = "react"
    """The agent that follows the principles."""
    plain: bool = False
    """The paper's form: keep every edit, rewrite all principles, and truncate no input."""
    test_initial: bool = False
    """Also test the initial principles, and report the gain with a paired interval."""
    reflect_on_test: bool = False
    """The paper's protocol for the self reflector: learn from the tasks that are reported."""
