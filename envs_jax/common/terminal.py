"""Terminal input and output for both commands. Users' and models' text is never markup."""

import re
from collections.abc import Container, Sequence

from rich.console import Console

CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def print_message(text: str, stderr: bool = False) -> None:
    """Prints `text`, with control characters escaped."""
    escaped = CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)
    Console(stderr=stderr).out(escaped, highlight=False)


def format_rows(rows: Sequence[tuple[str, str]], label_width: int = 13) -> str:
    """Aligns pairs of a label and a text in two columns."""
    return "\n".join(f"{label:<{label_width}}{text}" for label, text in rows)


def split_flags(
    arguments: Sequence[str], known_names: Container[str]
) -> tuple[list[str], dict[str, str]]:
    """Separates a command's own arguments from the flags that are not in `known_names`.

    Those are `--name value`, `--name=value` or a bare `--name`, which means true.
    """
    own_arguments, options, pending_name = [], {}, None
    for argument in arguments:
        flag, separator, value = argument[2:].partition("=")
        name = flag.replace("-", "_")
        stem = name.split(".")[0].removeprefix("no_")
        if argument.startswith("--") and stem != "help" and stem not in known_names:
            options[name], pending_name = (value, None) if separator else ("true", name)
        elif pending_name and not argument.startswith("--"):
            options[pending_name], pending_name = argument, None
        else:
            own_arguments.append(argument)
            pending_name = None
    return own_arguments, options
