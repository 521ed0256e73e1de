"""Parses the body of a chat completion, and classifies error responses."""

import json
import re
from typing import Any, NamedTuple

import pydantic

from envs_jax.common.files import parse_json

Messages = list[dict[str, Any]]

TOOL_CALL_TAG = "<tool_call>"
CHARACTERS_PER_TOKEN = 4  # For a server that reports no counts.
TRUNCATION_REASONS = "length", "model_length", "max_tokens", "content_filter"
OVERFLOW_PATTERN = re.compile(r"(?i)context.{0,20}(length|size|window)|prompt is too long")
QUOTA_PATTERN = re.compile(r"insufficient_quota")
MODERATION_PATTERN = re.compile(r"(?i)moderat|flagged|guardrail|content.?(filter|policy)")
CAP_NAME_PATTERN = re.compile(
    r"(?is)(?=.*max_tokens).*(unsupported.param|not supported|use .{0,3}max_completion_tokens)"
)
CAP_TOO_LARGE_PATTERN = re.compile(
    r"(?is)max_\w*tokens.{0,60}(too large|exceed|greater than max|must be <=)"
    r"|context length.*\d (output tokens|(tokens )?(in|for) the (completion|output))"
)
# The first alternative matches a tag inside a call's arguments, where it is ordinary text.
REASONING_END_PATTERN = re.compile(
    r"""\w[(\[][^)\]\n]{0,200}</think>[^(\n]*[)\]]|(</think(?:ing)?>|\[/THINK\])"""
)
REASONING_START_PATTERN = re.compile(r"\s*(<think(ing)?>|\[THINK\])")


class Reply(NamedTuple):
    """A model's `text`, whether it is `truncated`, and its token counts, possibly `estimated`."""

    text: str
    truncated: bool
    prompt_tokens: int
    completion_tokens: int
    estimated: bool


class _Part(pydantic.BaseModel):
    type: str = "text"
    text: Any = None
    refusal: str | None = None


class _Message(pydantic.BaseModel):
    content: str | list[_Part | str] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(pydantic.BaseModel):
    message: _Message = _Message()
    finish_reason: str | None = None
    error: Any = None


class _Completion(pydantic.BaseModel):
    choices: list[_Choice] | None = None
    usage: Any = None
    error: Any = None
    code: Any = None


class Response(NamedTuple):
    """A parsed body: the `reply`, if any tokens were used, and the `error`, if it is unusable.

    `status` is the error's own code where it has one, as gateways send errors with status 200.
    """

    reply: Reply | None
    error: str = ""
    status: int = 200


def parse_response(body: str, messages: Messages) -> Response:
    """Parses a response with status 200 to `messages`. The reply includes any reasoning."""
    try:
        completion = _Completion.model_validate(parse_json(body))
    except ValueError:
        return Response(None, "no chat completion")
    choice = (completion.choices or [_Choice()])[0]
    text, reason = _get_text(choice.message), (choice.finish_reason or "").lower()
    reply = Reply(text, reason in TRUNCATION_REASONS, *_count_tokens(completion, messages, text))
    billed_reply = reply if text or completion.usage else None
    if (error := completion.error or choice.error) or (completion.code and not completion.choices):
        code = str(error.get("code") if isinstance(error, dict) else completion.code)
        return Response(
            billed_reply, "an error", int(code) if re.fullmatch(r"\d{3}", code) else 200
        )
    if not completion.choices:
        return Response(billed_reply, "no chat completion")
    if re.search(r"error|abort|cancel|insufficient", reason):
        return Response(billed_reply, "an incomplete generation")
    has_output = choice.message.model_dump(exclude_none=True) or reply.completion_tokens
    return Response(reply) if has_output or reply.truncated else Response(billed_reply, "no text")


def strip_reasoning(text: str) -> str:
    """Returns what follows the reasoning, whose opening tag may be part of the chat template."""
    ends = [match.end() for match in REASONING_END_PATTERN.finditer(text) if match[1]]
    answer = text[ends[-1] :] if ends else text
    return "" if REASONING_START_PATTERN.match(answer) else answer.strip()


def join_surrogates(text: str) -> str:
    """Joins surrogate pairs, and replaces lone surrogates, which UTF-8 can't encode."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _get_text(message: _Message) -> str:
    """Native calls are appended in the notation that some models write themselves."""
    content = message.content if isinstance(message.content, list) else [message.content or ""]
    parts = [_Part(text=part) if isinstance(part, str) else part for part in content]
    texts = [p.text or p.refusal for p in parts if p.type in ("text", "output_text", "refusal")]
    text = "".join(t for t in texts if isinstance(t, str)) or message.refusal or ""
    for call in message.tool_calls if isinstance(message.tool_calls, list) else ():
        if isinstance(call, dict):  # Escaped, no argument is taken for a tag.
            function = json.dumps(call.get("function")).replace("<", "\\u003c")
            text += f"\n{TOOL_CALL_TAG}{function}</tool_call>"
    return join_surrogates(text)


def _count_tokens(completion: _Completion, messages: Messages, text: str) -> tuple[int, int, bool]:
    """Returns the prompt tokens, the completion tokens, and whether they are estimated."""
    usage = completion.usage if isinstance(completion.usage, dict) else {}
    counts = (usage.get(f"{name}_tokens") for name in ("prompt", "completion", "total"))
    prompt, generated, total = (
        int(count) if isinstance(count, int | float) and 0 < count < 2**40 else 0
        for count in counts
    )
    estimated = not (prompt and (generated or total))
    if not prompt:
        prompt = -(-len(" ".join(m["content"] for m in messages)) // CHARACTERS_PER_TOKEN)
        prompt = min(prompt, total - generated) if total > generated else prompt
    if not (generated or total):
        generated = -(-len(text) // CHARACTERS_PER_TOKEN)
    # Some servers count hidden reasoning only in total_tokens.
    return prompt, max(generated, total - prompt), estimated
