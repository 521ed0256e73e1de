"""The principles file: Markdown, with a heading for each action and its principle below."""

import difflib
import itertools
import re
from collections.abc import Mapping, Sequence

from envs_jax.common.errors import RpoError, suggest_closest
from envs_jax.common.files import PathLike, read_text

MAX_MEGABYTES = 1
UNDERLINE_PATTERN = re.compile(r"(-{3,}|={3,})\s*")

Principles = dict[str, str]


def serialize_principles(principles: Mapping[str, str]) -> str:
    """Returns the file's text. A backslash escapes a line that would be parsed as a heading."""
    escaped = {
        name: re.sub(r"(?m)^( *)(\\*#)", r"\1\\\2", text) for name, text in principles.items()
    }
    return "\n".join(f"## {name}\n" + f"{text}\n" * bool(text) for name, text in escaped.items())


def read_principles(file: PathLike, action_names: Sequence[str] = ()) -> Principles:
    """Returns the principles in a file, by action. It may begin with a `# title`.

    A heading of another level or style than `##` also starts a principle if it names one of
    `action_names`, or without those, if it is one word.
    """
    text = read_text(file, MAX_MEGABYTES)
    text = re.sub(r"\A(\s*# .*\n)+(?=\s*#)", lambda title: "\n" * title[0].count("\n"), text)
    sections: dict[str, list[str]] = {}
    lines, is_underline = None, False
    for number, (line, next_line) in enumerate(itertools.pairwise([*text.split("\n"), ""]), 1):
        if is_underline:
            is_underline = False
        elif name := _parse_heading(line, next_line, action_names):
            if name.casefold() in map(str.casefold, sections):
                raise RpoError(f"{file}, line {number}: a second heading for {name}.")
            lines = sections[name] = []
            is_underline = bool(UNDERLINE_PATTERN.fullmatch(next_line)) and "#" not in line
        elif lines is not None:
            lines.append(re.sub(r"^( *)\\(\\*#)", r"\1\2", line.rstrip()))
        elif line.strip():
            raise RpoError(f"{file}, line {number}: text before the first `## action` heading.")
    if not sections:
        raise RpoError(f"{file} has no `## action` heading.")
    return {name: "\n".join(lines).strip() for name, lines in sections.items()}


def _parse_heading(line: str, next_line: str, action_names: Sequence[str]) -> str | None:
    """Returns the action that `line` is the heading of, if any."""
    if heading := re.match(r"\s*##(?!#)\s*(.*\S)", line):
        return heading[1]
    name, has_marker = line.strip().strip("#*`: \t"), line.lstrip().startswith("#")
    if not action_names:
        return name if has_marker and name.isidentifier() else None
    known_names = [known.casefold() for known in (*action_names, "think")]
    if has_marker:  # A misspelt name is a heading too, so that it is reported.
        name = name if name.casefold() in known_names else name.partition("(")[0]
        return name if difflib.get_close_matches(name.casefold(), known_names, 1, 0.85) else None
    is_heading = line.startswith("**") or UNDERLINE_PATTERN.fullmatch(next_line)
    return name if is_heading and name.casefold() in known_names else None


def resolve_principles(
    source: Mapping[str, str] | PathLike | None, names: Sequence[str]
) -> Principles:
    """Returns a principle, possibly empty, for each of `names`, from a mapping or a file."""
    mapping = source if isinstance(source, Mapping | None) else read_principles(source, names)
    canonical_names = {name.casefold(): name for name in names}
    principles = dict.fromkeys(names, "")
    for name, text in (mapping or {}).items():
        if name.casefold() in canonical_names:
            principles[canonical_names[name.casefold()]] = text
        elif name.casefold() != "think":  # Only some agents have it.
            suggestion = suggest_closest(name, names)
            raise RpoError(f"There is a principle for {name!r}, but no such action.{suggestion}")
    return principles


def diff_principles(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Returns the changed principles: their old lines after `-`, and their new ones after `+`."""
    lines = []
    for name in new:
        before, after = old.get(name, "").splitlines(), new[name].splitlines()
        if before != after:
            changes = difflib.unified_diff(before, after, n=len(before), lineterm="")
            lines += [f" ## {name}", *list(changes)[3:]]
    return "\n".join(lines)
