"""AgentBoard's reward: the fraction of a task's subgoals that an episode meets."""

import contextlib
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from envs_jax.common.files import parse_json
from rpo.benchmark import Step, Task

type SubgoalMatcher = Callable[[Any, Any], bool]  # Whether a subgoal equals a tool's result.


class GroundTruth(NamedTuple):
    """The part of a task that no model sees.

    Attributes:
      subgoals: the expected tool results, followed by the expected answer if `has_answer`.
      solution: the steps of a reference solution, if there is one.
    """

    subgoals: Sequence[Any]
    solution: Sequence[Step] = ()
    has_answer: bool = True


def build_ground_truth(subgoals: Sequence[Any], answer: Any) -> GroundTruth:
    """Identifies which of a task file's `subgoals` is the answer. `answer` may be None."""
    for index in reversed(range(len(subgoals))):
        if match_answer(subgoals[index], answer):
            return GroundTruth([*subgoals[:index], *subgoals[index + 1 :], subgoals[index]])
    items = subgoals[-1] if isinstance(subgoals[-1], list) else [subgoals[-1]]
    if not any(isinstance(item, dict) for item in items):  # A JSON object is a tool's result.
        return GroundTruth(subgoals)
    return GroundTruth(subgoals, (), False) if answer is None else GroundTruth([*subgoals, answer])


def compute_reward(match: SubgoalMatcher, task: Task, answer: Any, results: list[Any]) -> float:
    """Only `answer` meets the expected answer. Each tool result meets at most one other subgoal."""
    subgoals, met_count = list(task.answer.subgoals), 0
    unused_results = list(results if answer is None else results[:-1])
    if task.answer.has_answer:
        met_count += match_answer(subgoals.pop(), answer)
    for subgoal in subgoals:
        indices = (index for index, result in enumerate(unused_results) if match(subgoal, result))
        if (index := next(indices, None)) is not None:
            del unused_results[index]
            met_count += 1
    return met_count / len(task.answer.subgoals)


def match_answer(expected: Any, answer: Any) -> bool:
    """Equality, except for the order of lists and for values written as text, such as "18.5"."""
    expected, actual = _normalize_answer(expected), _normalize_answer(answer)
    if isinstance(expected, list) and isinstance(answer, str) and not isinstance(actual, list):
        actual = _normalize_answer([item.strip(" []'\"") for item in answer.split(",")])
    return answer is not None and expected == actual


def _normalize_answer(value: Any) -> Any:
    if isinstance(value, str):
        value = " ".join(unicodedata.normalize("NFC", value).split())
        with contextlib.suppress(ValueError):
            value = parse_json({"True": "true", "False": "false"}.get(value, value))
    if isinstance(value, list | tuple | set):
        return sorted(map(_normalize_answer, value), key=repr)
    if isinstance(value, dict):
        return {name: _normalize_answer(value[name]) for name in sorted(value, key=str)}
    if isinstance(value, float) and value.is_integer():
        return int(value)  # 2.0 must sort where 2 does.
    return str(value) if isinstance(value, bool) else value  # True is not the answer 1.
