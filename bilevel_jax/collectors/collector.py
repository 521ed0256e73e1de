"""The interface of a collector, and what it returns besides a `Trajectory`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from bilevel_jax.policies.policy import PolicyFactory
from bilevel_jax.reasoners.reasoner import Reasoner
from bilevel_jax.types import Metrics, Params, PyTree, TrainState, Trajectory
from envs_jax.environment import SPLITS, VALIDATION


class RolloutConfig(NamedTuple):
    """The shape of a rollout.

    Attributes:
      num_envs: N.
      step_count: T.
      history: how many earlier observations a view has, and actions if the action policy reads any.
      try_all_questions: whether the action policy also reads the thoughts that were not asked for.
      weaning: whether thoughts are withheld more often as training goes on.
      records_thoughtless_inputs: whether the action policy learns to act without thoughts.
      records_actions: whether a view has an `action_history`.
      group_size: if set, each environment plays one episode, and so many share each start.
    """

    num_envs: int
    step_count: int
    history: int
    try_all_questions: bool
    weaning: bool
    records_thoughtless_inputs: bool = False
    records_actions: bool = False
    group_size: int | None = None


class ActingMode(NamedTuple):
    """How episodes apart from training are played.

    Attributes:
      thoughts_disabled: whether the action policy gets no thoughts.
      greedy: whether both policies take their most probable choice.
      split_index: where the levels are from, if the environment has any: an index into `SPLITS`.
    """

    thoughts_disabled: Any = False
    greedy: Any = False
    split_index: Any = SPLITS.index(VALIDATION)

    def to_arrays(self) -> "ActingMode":
        """Returns the mode as data, so that one compiled program serves all modes."""
        return ActingMode(
            np.bool(self.thoughts_disabled), np.bool(self.greedy), np.int32(self.split_index)
        )


class Agent(NamedTuple):
    """The three parts of Bilevel-LLM.

    If it `offers_no_thought`, that is the prompt policy's last choice. The Gumbel noise that
    samples a choice is then kept for the next step, with the probability of the likeliest action.
    So an episode stays with an adviser while that has advice, and its result tests that adviser.
    """

    prompt_policy: PolicyFactory
    reasoner: Reasoner
    action_policy: PolicyFactory
    offers_no_thought: bool = False

    @property
    def choice_count(self) -> int:
        """The number of the prompt policy's candidates."""
        return (len(self.reasoner.questions) or 1) + self.offers_no_thought


class EpisodeTotals(NamedTuple):
    """Sums over complete episodes.

    Attributes:
      success_count: `[]` the episodes that solved the task.
      reward_sum: `[]` of the unscaled rewards.
      question_counts: `[situations or 1, choices]` how often the prompt policy made each choice.
      scored_count: `[]` how many inputs the policies computed.
      has_nan: `[]` whether a score or a reward was NaN.
    """

    success_count: Any
    reward_sum: Any
    question_counts: Any
    scored_count: Any
    has_nan: Any


class Demonstrations(NamedTuple):
    """Each of an expert's B steps, once with the thought of each question, or with none.

    Attributes:
      inputs: what the action policy reads, with the leading axis B.
      action_indices: `[B]` the expert's actions.
      candidate_count: the width of the policy's logits.
    """

    inputs: PyTree
    action_indices: np.ndarray
    candidate_count: int


class Step(NamedTuple):
    """One step of an episode, as text. `probability` is that of the action taken.

    `grid` is the world before the step, as the environment renders it.
    """

    grid: str
    observation: str
    question: str
    thought: str
    action: str
    probability: float
    reward: float
    terminated: bool
    success: bool


class Collector(Protocol):
    """If it is `jittable`, its methods up to `run_episodes` are pure."""

    agent: Agent
    config: RolloutConfig
    jittable: bool
    situations: Sequence[str]

    def init_episodes(self, key: Array) -> PyTree:
        """Returns the record of N new episodes."""

    def collect(
        self, key: Array, base_params: Params, state: TrainState
    ) -> tuple[Trajectory, PyTree]:
        """Lines 3 to 9 of Algorithm 1. Also returns the episodes to continue from."""

    def get_host_metrics(self) -> Metrics:
        """Returns what only the host measured of the last rollout."""

    def init_caches(self, base_params: Params, state: TrainState) -> PyTree:
        """Returns empty caches of predictions, which are valid until the params change."""

    def run_episodes(
        self,
        key: Array,
        base_params: Params,
        state: TrainState,
        count: Any,
        mode: ActingMode,
        caches: PyTree,
    ) -> tuple[EpisodeTotals, PyTree]:
        """Plays `count` complete episodes, apart from training. Also returns the caches."""

    def play_episodes(
        self, keys: Iterable[Array], base_params: Params, state: TrainState, mode: ActingMode
    ) -> Iterator[tuple[list[Step], list[Any]]]:
        """Yields an episode for each key: its steps, and a drawn grid for each world in it."""

    def compute_reference_returns(self) -> tuple[float, float]:
        """Returns the mean returns of random actions and of the expert; zeros if there is none."""

    def collect_demonstrations(
        self, key: Array, base_params: Params, state: TrainState, count: int
    ) -> Demonstrations:
        """Plays `count` episodes of the expert."""

    def close(self) -> None:
        """Terminates any worker processes."""
