"""The project's one error type, and helpers for its messages."""

import difflib
from collections.abc import Iterable


class BilevelError(ValueError):
    """Invalid input, or a run that cannot continue. The message names the cause.

    Each package exports it under its own name.
    """


EnvError = BilevelError
RpoError = BilevelError


def suggest_closest(name: str, known_names: Iterable[str]) -> str:
    """Returns the sentences that follow an unknown `name` in a message."""
    choices = list(known_names)
    closest = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.5)
    suggestion = f" Did you mean {closest[0]!r}?" if closest else ""
    return f"{suggestion} Choose from: {', '.join(choices)}." if choices else ""


def summarize_error(error: BaseException) -> str:
    """Returns the first line of a library's error, to be quoted in a `BilevelError`."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
