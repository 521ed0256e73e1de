"""What AgentBoard's tool benchmarks (Ma et al., 2024) share: task files and task templates."""

import dataclasses
import functools
import itertools
import operator
import random
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import pydantic

from envs_jax.common.errors import RpoError
from envs_jax.common.files import PathLike
from rpo.benchmark import Benchmark, Episode, Step, Task
from rpo.benchmarks.records import read_json_lines
from rpo.benchmarks.subgoals import GroundTruth, SubgoalMatcher, build_ground_truth, compute_reward
from rpo.tools import Done, Tool, format_call, format_result, with_tools

DEFAULT_TASK_COUNT, MAX_TASKS = 60, 10_000
SAMPLES_PER_TASK = 50

type ToolCaller = Callable[..., Any]  # `call(name, *arguments)`, in a reference solution.
type Solver = Callable[..., Any]  # `solve(call, *parameters)`: a template's reference solution.


class TaskCandidate(NamedTuple):
    """A sample of a template. `solve` returns the answer, or None if that is ambiguous."""

    goal: str
    solve: Callable[[ToolCaller], Any]
    setup: Any = None


class Backend(NamedTuple):
    """`build_tools(setup)` runs for each episode. `templates` are those that the data supports."""

    build_tools: Callable[[Any], list[Tool]]
    templates: Sequence[Callable[[random.Random], TaskCandidate]] = ()


class _AdditionalInfo(pydantic.BaseModel):
    # AgentBoard's five. A task with a misspelt one would be skipped, and change the score.
    tool: Annotated[
        Literal["weather", "movie", "academia", "todo", "sheet"],
        pydantic.BeforeValidator(lambda name: str(name).strip().lower()),
    ]
    init_config: dict[str, str] | None = None
    answer: Any = None


class _TaskRecord(pydantic.BaseModel):
    goal: str = pydantic.Field(min_length=1)
    subgoals: list[Any] = pydantic.Field(min_length=1)
    additional_info: _AdditionalInfo


def finish(answer: Any) -> Done:
    """Give the answer, in the form that the task asks for. This ends the task."""
    return Done(sorted(answer, key=_get_sort_key) if isinstance(answer, list | tuple) else answer)


@dataclasses.dataclass(frozen=True)
class Domain:
    """One of the tool benchmarks.

    Attributes:
      name: as in a task file's `tool`.
      instructions: for the agent.
      principles: written ones, by tool name.
      generate_backend: builds synthetic data from a seed. Its first template gives the example.
      example_thought: the first thought in that example.
      match_subgoal: whether a tool's result meets a subgoal.
    """

    name: str
    instructions: str
    principles: dict[str, str]
    generate_backend: Callable[[int], Backend]
    example_thought: str
    match_subgoal: SubgoalMatcher = operator.eq

    def build_benchmark(
        self, backend: Backend | None, label: str, count: int | None, task_file: PathLike | None
    ) -> Benchmark:
        """Takes `count` tasks from `task_file` or from templates. No `backend` means synthetic."""
        if count is not None and not 1 <= count <= MAX_TASKS:
            raise RpoError(f"tasks must be from 1 to {MAX_TASKS}, not {count}.")
        if task_file and not backend:
            raise RpoError(f"--task-file needs the --data that its {self.name} tasks refer to.")
        backend, label = (backend, label) if backend else (self.generate_backend(0), "generated")
        tasks = self._read_tasks(task_file)[:count] if task_file else sample_tasks(backend, count)

        def build_tools(task: Task) -> list[Tool]:
            def check_valid_actions() -> list[str]:
                """List the actions."""
                return [action.name for action in benchmark.actions]

            return [*backend.build_tools(task.setup), check_valid_actions]

        # The example has its own data, so that it leaks no task's answer.
        build_example_tools, templates = self.generate_backend(1)
        (example,) = sample_tasks(Backend(build_example_tools, templates[:1]), 1)
        first, *rest = example.answer.solution
        benchmark = with_tools(
            build_tools,
            tasks,
            functools.partial(compute_reward, self.match_subgoal),
            ending=finish,
            name=f"{self.name} ({label})",
            instructions=self.instructions,
            examples=[Episode(example.goal, [first._replace(thought=self.example_thought), *rest])],
        )
        tool_names = [action.name for action in benchmark.actions]
        principles = {name: text for name, text in self.principles.items() if name in tool_names}
        return dataclasses.replace(benchmark, principles=principles)

    def _read_tasks(self, path: PathLike) -> list[Task]:
        tasks = [
            Task(record.goal, build_ground_truth(record.subgoals, info.answer), info.init_config)
            for record in read_json_lines(path, _TaskRecord)
            if (info := record.additional_info).tool == self.name
        ]
        if not tasks:
            raise RpoError(f"{path} has no task whose additional_info.tool is {self.name}.")
        return tasks


def sample_tasks(backend: Backend, count: int | None) -> list[Task]:
    """Returns distinct tasks, from each template in turn, with the subgoals of their solutions."""
    if not backend.templates:
        raise RpoError("No task template applies to this data. Give --task-file.")
    rng, tasks, count = random.Random(0), dict[str, Task](), count or DEFAULT_TASK_COUNT
    templates, failure_count = itertools.cycle(backend.templates), 0
    while len(tasks) < count and failure_count < len(backend.templates):
        template, failure_count = next(templates), failure_count + 1
        for _ in range(SAMPLES_PER_TASK):
            candidate = template(rng)
            key = repr((candidate.goal, candidate.setup))
            if key not in tasks and (task := _solve_candidate(backend, candidate)):
                tasks[key], failure_count = task, 0
                break
    if len(tasks) < count:
        raise RpoError(f"tasks={count}, but the data has only {len(tasks)} distinct tasks.")
    return list(tasks.values())


def _solve_candidate(backend: Backend, candidate: TaskCandidate) -> Task | None:
    tools = {tool.__name__: tool for tool in (*backend.build_tools(candidate.setup), finish)}
    steps, results = [], []

    def call_tool(name: str, *arguments: Any) -> Any:
        result = tools[name](*arguments)
        steps.append(Step(format_call(name, *arguments), format_result(result)))
        results.append(result.answer if isinstance(result, Done) else result)
        return result

    try:
        answer = candidate.solve(call_tool)
    except (ValueError, LookupError):  # The data lacks a value that this candidate needs.
        return None
    if answer in (None, []):
        return None
    call_tool("finish", answer)
    return Task(candidate.goal, GroundTruth(results, steps), candidate.setup)


def _get_sort_key(item: Any) -> tuple[bool, Any]:
    is_number = isinstance(item, int | float)
    return is_number, item if is_number else str(item)
