"""The syntax of a call in a model's reply. Its text is parsed, and never executed."""

import ast
import contextlib
import math
import re
from collections.abc import Sequence
from typing import Any

from rpo.llm.responses import join_surrogates

MAX_CALL_LENGTH = 10_000  # Characters.
MAX_INTEGER_BITS = 14_000  # Python doesn't convert integers over 4,300 digits to text.
JSON_CONSTANTS = {"true": True, "false": False, "null": None}
# A string may span lines. A quote within a word, as in `note(Bob's hat)`, starts none.
STRING_PATTERN = r"""(?<![\w"'])[rb]?(?P<quote>"{3}|'{3}|"|')(?:\\.|[^\\])*?(?P=quote)"""


def extract_action(text: str, truncated: bool) -> str:
    """Returns the first line of `text`, or the call that starts there if it spans several."""
    text = text.lstrip(" \t\r\n`*")
    first_line, depth = text.partition("\n")[0].rstrip(" \t\r`*"), 0
    if not re.match(r"\w+ ?[(\[]", text):
        return first_line
    for token in re.finditer(rf"(?s){STRING_PATTERN}|[()\[\]]", text):
        depth += (token[0] in ("(", "[")) - (token[0] in (")", "]"))
        if not depth:
            break
    else:
        return "" if truncated else first_line
    if "\n" not in (call := text[: token.end()]):
        return first_line
    if not re.search(rf"(?s){STRING_PATTERN}|^\w+\(\s*\n", call):
        return call  # The argument is bare text, whose line breaks belong to it.
    return re.sub(rf"(?s){STRING_PATTERN}|\s*\n\s*", lambda m: m[0] if m["quote"] else " ", call)


def parse_arguments(text: str, names: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """Parses the literals in `(...)`. A single parameter also takes bare text: `[red hat]`."""
    if len(text) > MAX_CALL_LENGTH:
        raise ValueError(f"The call is over {MAX_CALL_LENGTH} characters long")
    text = text.strip().removesuffix(".") or "()"
    source = "f" + re.sub(f"(?s){STRING_PATTERN}", _escape_line_breaks, text)
    with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        match _LiteralNormalizer().visit(ast.parse(source, mode="eval").body):
            case ast.Call(func=ast.Name(id="f"), args=positional, keywords=keywords):
                values: dict[str, Any] = {}
                for keyword in keywords:
                    value = ast.literal_eval(keyword.value)
                    values |= {keyword.arg: value} if keyword.arg else value
                return [ast.literal_eval(argument) for argument in positional], values
    is_unterminated = text.count('"""') % 2 or text.count("'''") % 2
    if len(names) == 1 and text[0] + text[-1] in ("()", "[]") and not is_unterminated:
        return [re.sub(rf"^\s*{names[0]}\s*[=:]", "", text[1:-1]).strip().strip("\"'")], {}
    raise ValueError("The arguments must be plain values, with text in quotes")


def _escape_line_breaks(string: re.Match[str]) -> str:
    return string[0] if len(string["quote"]) == 3 else re.sub(r"\r?\n", r"\\n", string[0])


class _LiteralNormalizer(ast.NodeTransformer):
    """Reads JSON's constants and surrogate pairs, and rejects numbers that overflow."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_CONSTANTS[node.id]) if node.id in JSON_CONSTANTS else node

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        value = node.value
        if value == math.inf or (isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS):
            raise ValueError("The number is too large")
        return ast.Constant(join_surrogates(value)) if isinstance(value, str) else node
