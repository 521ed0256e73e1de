"""Converts between native tool calls and actions, which are text such as `price(item="tea")`."""

import contextlib
import json
import keyword
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rpo.benchmark import Action, Schema
from rpo.calls import parse_arguments
from rpo.llm.responses import TOOL_CALL_TAG, Messages

MAX_CALLS = 64  # In one reply.
OPENING_PATTERN = re.compile(rf"{TOOL_CALL_TAG}\s*(?:```(?:json)?\s*)?")


def split_tool_calls(text: str) -> tuple[str, list[str]]:
    """Returns the text before the first `<tool_call>`, and the action of each complete call."""
    first = OPENING_PATTERN.search(text)
    before, actions, position = text[: first.start()] if first else text, list[str](), 0
    if re.search(r"(?i)(^\s*|\baction\W*)\w+[(\[].*\Z", before):  # The tag is in an argument.
        return text, []
    for _ in range(MAX_CALLS):
        if not (opening := OPENING_PATTERN.search(text, position)):
            break
        position = opening.end()
        with contextlib.suppress(ValueError, RecursionError):
            value, position = json.JSONDecoder(strict=False).raw_decode(text, position)
            calls = value if isinstance(value, list) else [value]
            actions += [_format_action(c) for c in calls if isinstance(c, dict) and "name" in c]
    return before, actions[:MAX_CALLS]


def _format_action(call: dict[str, Any]) -> str:
    arguments = call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments, strict=False)
    if not isinstance(arguments, dict):
        return f"{call['name']}({' '.join(str(arguments).split())})"
    if not all(name.isidentifier() and not keyword.iskeyword(name) for name in arguments):
        return f"{call['name']}(**{json.dumps(arguments, ensure_ascii=False)})"
    pairs = (f"{k}={json.dumps(value, ensure_ascii=False)}" for k, value in arguments.items())
    return f"{call['name']}({', '.join(pairs)})"


def build_tool_list(
    actions: Sequence[Action], schemas: Mapping[str, Schema], principles: Mapping[str, str]
) -> list[dict[str, Any]]:
    """Returns a request's `tools`. An action's principle ends its description."""

    def build_function(action: Action) -> dict[str, Any]:
        principle = principles.get(action.name)
        texts = filter(None, [action.description, principle and f"Principle: {principle}"])
        description, parameters = "\n".join(texts), schemas[action.name]
        return {"name": action.name, "description": description, "parameters": parameters}

    return [{"type": "function", "function": build_function(action)} for action in actions]


def build_call_messages(
    number: int, thought: str, action: str, observation: str, schemas: Mapping[str, Schema]
) -> Messages:
    """Returns a step as a call and its result, or as plain turns if the action is no call."""
    name = re.split(r"\W", action, maxsplit=1)[0]
    try:
        names = list(schemas[name].get("properties", ()))
        positional, keywords = parse_arguments(action[len(name) :], names)
        values = dict(zip(names, positional, strict=False)) | keywords
        arguments = json.dumps(values, ensure_ascii=False, default=str)
    except (KeyError, ValueError, TypeError):
        turns = ("assistant", f"{thought}\n{action}".strip()), ("user", observation)
        return [{"role": role, "content": content} for role, content in turns]
    call_id = f"call{number:05}"  # Mistral's templates require nine letters or digits.
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": thought, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": observation},
    ]
