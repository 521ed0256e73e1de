"""Typed Python functions as an agent's actions. A model's text is parsed, and never run."""

import asyncio
import decimal
import difflib
import inspect
import json
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, NamedTuple

from envs_jax.common.errors import RpoError
from rpo.benchmark import Action, Benchmark, Task
from rpo.calls import parse_arguments
from rpo.event_loops import get_event_loop
from rpo.signatures import get_signature

Tool = Callable[..., Any]


class _InvalidActionError(ValueError):
    """Its message is for the model, and `cause` for the user."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        self.cause = cause


class Done(NamedTuple):
    """What a tool returns to end the episode, with the agent's `answer`."""

    answer: Any


Reward = Callable[[Task, Any, list[Any]], float]  # Of a task, its answer and the tools' results.


def finish(answer: Any) -> Done:
    """Give the final answer, which ends the task."""
    return Done(answer)


def score_exact_match(task: Task, answer: Any, results: list[Any]) -> float:
    """Returns 1 for the task's answer, in any letter case and spacing, and otherwise 0."""

    def normalize_answer(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [normalize_answer(item) for item in value]
        value = decimal.Decimal(value) if type(value) is int else value  # Has no digit limit.
        text = " ".join(str(value).casefold().split())
        return text.removesuffix(".0")

    return float(answer is not None and normalize_answer(answer) == normalize_answer(task.answer))


def with_tools(
    tools: Sequence[Tool] | Callable[[Task], Sequence[Tool]],
    tasks: Iterable[Task | tuple[str, Any] | str],
    reward: Reward | None = None,
    *,
    ending: Tool | None = finish,
    **details: Any,
) -> Benchmark:
    """Returns a benchmark whose actions are functions.

    Args:
      tools: functions, which may be asynchronous, with type hints and docstrings. If they hold
        state, give a function that creates new ones for a task.
      tasks: each a `Task`, a goal with its answer, or a goal alone.
      reward: scores an episode from 0 to 1, given the task, the agent's answer (None if it gave
        none) and the results of its calls. By default an exact match, if tasks have answers.
      ending: the tool that ends an episode, unless one of `tools` returns `Done`.
      details: other attributes of `Benchmark`, such as `instructions`.
    """
    task_list = [Task(task) if isinstance(task, str) else Task(*task) for task in tasks]
    has_answer = [task.answer is not None for task in task_list]
    if reward is None and any(has_answer):
        if not all(has_answer):
            raise RpoError(f"Task {has_answer.index(False)} has no answer, but others have.")
        reward = score_exact_match

    def get_tools(task: Task) -> list[Tool]:
        return [*(tools(task) if callable(tools) else tools), *filter(None, [ending])]

    def start(task: Task) -> ToolEnv:
        return ToolEnv(get_tools(task), task, reward, benchmark.max_steps)

    first_tools = [tool for task in task_list[:1] for tool in get_tools(task)]
    actions = list(map(describe_tool, first_tools))
    details.setdefault(
        "schemas", {t.__name__: get_signature(t).build_schema() for t in first_tools}
    )
    benchmark = Benchmark(task_list, actions, start, rewarded=reward is not None, **details)
    return benchmark


def describe_tool(tool: Tool) -> Action:
    """Returns a function's name, signature and docstring, with the schemas of complex types."""
    if not getattr(tool, "__name__", "").isidentifier():
        raise RpoError(f"A tool must be a function defined with def or async def, unlike {tool!r}.")
    parts = get_signature(tool).describe_parameters()
    usage = f"{tool.__name__}({', '.join(text for text, _ in parts)})"
    description = [
        *(inspect.getdoc(tool) or "").split(),
        *(schema for _, schema in parts if schema),
    ]
    return Action(tool.__name__, usage, " ".join(description))


class ToolEnv:
    """One episode with tools, as a `TextEnv`. The reward comes with its last step."""

    def __init__(self, tools: Sequence[Tool], task: Task, reward: Reward | None, max_steps: int):
        self._tools = {tool.__name__.lower(): tool for tool in tools}
        self._task, self._reward, self._steps_left = task, reward, max_steps
        self._results: list[Any] = []

    def reset(self) -> tuple[str, dict[str, Any]]:
        return "", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self._steps_left -= 1
        result, info = None, dict[str, Any]()
        try:
            result = self._call_tool(action)
            observation = format_result(result)
        except RpoError:  # Such as an unavailable service, which is not the agent's error.
            raise
        except Exception as error:
            cause = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
            observation = f"Error: {cause}{error}"
            info = {"invalid_action": error.cause} if isinstance(error, _InvalidActionError) else {}
        else:
            self._results.append(result.answer if isinstance(result, Done) else result)
        done = isinstance(result, Done)
        reward = 0.0
        if self._reward and (done or not self._steps_left):
            answer = self._results[-1] if done else None
            reward = float(self._reward(self._task, answer, self._results))
        info["success"] = reward >= 1
        return observation, reward, done, not (done or self._steps_left), info

    def _call_tool(self, text: str) -> Any:
        name = re.split(r"\W", text.strip(), maxsplit=1)[0]
        if (tool := self._tools.get(name.lower())) is None:
            names = [tool.__name__ for tool in self._tools.values()]
            # The model reads this text, and it is part of cache keys: it must not change.
            closest = difflib.get_close_matches(name.lower(), names, n=1)
            advice = f"Did you mean {closest[0]}? " if closest else ""
            raise _InvalidActionError(
                f"There is no action {name!r}. {advice}Choose from: {', '.join(names)}.",
                "No tool has that name. A small model needs worked examples.",
            )
        signature = get_signature(tool)
        try:
            arguments = parse_arguments(text.strip()[len(name) :], signature.names)
            call = signature.bind_call(*arguments)
        except (TypeError, ValueError) as error:
            message = f"{error}. Write {describe_tool(tool).usage}."
            raise _InvalidActionError(message, f"The arguments are wrong: {error}.") from error
        result = call()  # A decorator may hide that the tool is asynchronous.
        return _wait_for_result(result) if inspect.isawaitable(result) else result


def _wait_for_result(awaitable: Awaitable[Any]) -> Any:
    """All tools share one loop, so that they can share asynchronous clients."""

    async def await_result() -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(await_result(), get_event_loop("tools")).result()


def format_call(name: str, *arguments: Any) -> str:
    """Returns a call in the agent's syntax."""
    return f"{name}({format_result(arguments)[1:-1]})"


def format_result(result: Any) -> str:
    """Returns a tool's result as an observation."""
    if isinstance(result, str | Done):
        return result if isinstance(result, str) else "Done."
    try:
        return json.dumps(result, ensure_ascii=False, default=str)
    except TypeError:  # A key that JSON can't represent.
        return str(result)
