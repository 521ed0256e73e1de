"""Parses an action or principles from a reply, in any common formatting."""

import re
from collections.abc import Sequence

from rpo.calls import extract_action
from rpo.llm.responses import Reply
from rpo.principles import Principles
from rpo.tool_calls import split_tool_calls

MAX_PRINCIPLE_LENGTH = 1000  # Characters.
OPENING_FENCE_PATTERN = r"\A\s*```\w*\r?\n"


def parse_actions(reply: Reply) -> list[tuple[str, str]]:
    """Returns a thought and an action for each tool call in a reply, or else for its text."""
    before, actions = split_tool_calls(reply.text)
    if not actions:
        return [parse_action(reply)]
    (thought, action), *others = (
        parse_action(reply._replace(text=a, truncated=False)) for a in actions
    )
    return [(thought or " ".join(before.split()).removeprefix("Thought: "), action), *others]


def parse_action(reply: Reply) -> tuple[str, str]:
    """Returns the thought and the first action in a reply. Either may be empty."""
    # The last line of a truncated reply is incomplete.
    text = reply.text.rpartition("\n")[0] if reply.truncated else reply.text
    text = re.sub(OPENING_FENCE_PATTERN, "", text)
    is_call = re.match(r"\s*\w+[(\[]", text)  # Its arguments may contain a marker.
    marker = None if is_call else re.search(r"(?i)\baction\s*\d*\**:\**", text)
    before, after = (text[: marker.start()], text[marker.end() :]) if marker else ("", text)
    if not marker and re.match(r"(?i)\W*thought\b", text):
        before, after = text, ""
    action = extract_action(re.sub(OPENING_FENCE_PATTERN, "", after), reply.truncated)
    if call := re.fullmatch(r"(?is)think\s*[(\[:]\s*(?:thought\s*[=:])?(.*?)[)\]]?\.?", action):
        return " ".join(map(str.strip, call[1].split("\n"))).strip(" \"'"), ""
    before = re.sub(r"(?m)^\s*```\w*$", "", before)
    return " ".join(re.sub(r"(?i)^\W*thought\**:\**", "", before).split()).rstrip(" *"), action


def parse_edits(reply: str, names: Sequence[str]) -> Principles:
    """Returns the principles in a reply, each written as `name: principle`."""
    canonical_names = {name.casefold(): name for name in names}
    name_pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    label = r"(?:(?:principle(?: \d+)?(?: for)?|action|name)\W+)?"
    header_pattern = rf"(?i)[\W\d]*{label}({name_pattern})(?:\([^()]*\))?[`*\"]*\s*(?::|$)"
    lines_by_action: dict[str, list[str]] = {}
    lines = None
    for line in reply.splitlines():
        if start := re.match(header_pattern, line):
            lines = lines_by_action[canonical_names[start[1].casefold()]] = []
            line = line[start.end() :]
        elif lines and not re.match(r"(?i)\s+\S|\W*principle\W*:", line):
            lines = None  # Closing remarks, or an action that doesn't exist.
        if lines is None:
            continue
        if marker := re.match(r"(?i)\W*principle\**:", line):  # What precedes it is a description.
            line, lines[:] = line[marker.end() :], []
        if text := line.strip(" \t*`").removesuffix('",').strip('"'):
            lines.append(text)
    edits = {name: " ".join(lines) for name, lines in lines_by_action.items()}
    return {
        name: text
        for name, text in edits.items()
        if 0 < len(text) <= MAX_PRINCIPLE_LENGTH and not re.fullmatch(r"(?i)no changes?\W*", text)
    }
