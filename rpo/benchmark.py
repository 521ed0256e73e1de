"""The records of tasks, actions and episodes, and the interface of a benchmark."""

import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from envs_jax.common.errors import RpoError

type Schema = dict[str, Any]  # A JSON schema.

SPLIT_DENOMINATOR = 5  # Training, validation and test tasks are 3:1:1.


class Task(NamedTuple):
    """The `goal` is all that a model sees. `answer` is for the reward, and `setup` for `start`."""

    goal: str
    answer: Any = None
    setup: Any = None


class Action(NamedTuple):
    """An action, which has one principle. `usage` shows its syntax to the agent."""

    name: str
    usage: str
    description: str = ""


class Step(NamedTuple):
    """A turn of an episode. One with no `action` is a thought alone."""

    action: str
    observation: str
    thought: str = ""


class Episode(NamedTuple):
    """One attempt at a task.

    Attributes:
      goal: the task's.
      steps: the agent's actions and observations.
      opening: the first observation.
      reward: the sum of rewards; None if the benchmark has none, or the episode was lost.
      success: whether the task was solved; None likewise.
      fault: the server error that excludes this episode from the score, if any.
      trial: the attempt's number, from 1, for an agent that retries.
      invalid_actions: each action that could not be taken, with its likely cause.
    """

    goal: str
    steps: Sequence[Step]
    opening: str = ""
    reward: float | None = None
    success: bool | None = None
    fault: str = ""
    trial: int = 1
    invalid_actions: Sequence[tuple[str, str]] = ()


class TextEnv(Protocol):
    """Gymnasium's interface with strings.

    `info` may have `valid_actions`, `success`, and as `invalid_action` why the action was invalid.
    """

    def reset(self) -> tuple[str, dict[str, Any]]: ...
    def step(self, action: str, /) -> tuple[str, Any, bool, bool, dict[str, Any]]: ...


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Tasks and their environment. `with_tools` builds one from Python functions.

    Attributes:
      tasks: those of all splits.
      actions: the agent's actions.
      start: returns a new environment for one episode of a task. Threads call it concurrently.
      instructions: the text that precedes every task in the prompt.
      examples: worked episodes that the agent is shown.
      principles: written ones, by action, for the `pract` agent.
      max_steps: the maximum number of actions in an episode, invalid ones included.
      rewarded: whether the environment's rewards are meaningful.
      name: for the run's directory and summary.
      test_tasks: how many of the last tasks are the test split, where that is fixed.
      schemas: the JSON schema of each action's arguments, for native tool calls.
    """

    tasks: Sequence[Task]
    actions: Sequence[Action]
    start: Callable[[Task], TextEnv]
    instructions: str = ""
    examples: Sequence[Episode] = ()
    principles: Mapping[str, str] = dataclasses.field(default_factory=dict)
    max_steps: int = 20
    rewarded: bool = True
    name: str = "own"
    test_tasks: int = 0
    schemas: Mapping[str, Schema] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.tasks or not all(isinstance(task, Task) for task in self.tasks):
            raise RpoError("A benchmark needs a list of at least one rpo.Task.")
        names = [action.name.lower() for action in self.actions]
        if not names or len({*names, "think"}) <= len(names):
            raise RpoError(f"Actions need distinct names other than think, unlike {names}.")
        if not 0 <= self.test_tasks <= len(self.tasks):
            raise RpoError(f"test_tasks must be from 0 to {len(self.tasks)}.")
        if self.max_steps < 1:
            raise RpoError(f"max_steps must be at least 1, not {self.max_steps}.")

    def split(self, name: str) -> list[int]:
        """Returns the indices of the `train`, `validation`, `test` or `all` tasks.

        The split is the same for every seed, and equal tasks are in the same split.
        """
        indices_by_task: dict[str, list[int]] = {}
        unassigned_count = len(self.tasks) - self.test_tasks
        for index, task in enumerate(self.tasks[:unassigned_count]):
            indices_by_task.setdefault(repr((task.goal, task.setup)), []).append(index)
        groups = list(indices_by_task.values())
        random.Random(0).shuffle(groups)
        size = len(groups) // SPLIT_DENOMINATOR or len(groups)
        test, rest = groups[:size], groups[size:]
        if self.test_tasks:
            test, rest = [list(range(unassigned_count, len(self.tasks)))], groups
        splits = {"test": test, "validation": rest[:size], "train": rest[size:], "all": test + rest}
        if not splits[name]:
            counts = f"{SPLIT_DENOMINATOR} different tasks, but there are {len(groups)}"
            raise RpoError(f"A {name} split needs {counts}.")
        return sorted(index for group in splits[name] for index in group)
