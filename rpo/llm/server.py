"""One model on an OpenAI-compatible server."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from envs_jax.common.errors import RpoError
from envs_jax.common.files import parse_json
from envs_jax.common.validation import validate_options
from rpo.errors import ContextOverflowError, ModerationError, ServerFault
from rpo.llm import responses
from rpo.llm.credentials import MIN_SECRET_LENGTH, Credentials
from rpo.llm.options import LLM
from rpo.llm.responses import Messages, Reply

MIN_CONTEXT_LENGTH = 1000  # Tokens. No server truncates a shorter input.
MIN_REPLY_LENGTH = 256  # Tokens. A prompt that leaves less of the context is an overflow.


class Server:
    """Requests completions. `address` is the server's URL without any credentials."""

    def __init__(self, llm: LLM) -> None:
        from rpo.llm.transport import Transport  # Importing `openai` takes a second.

        self.llm = llm = validate_options(LLM, vars(llm))
        self._credentials = Credentials(llm)
        self.address, self._transport = self._credentials.address, Transport(llm, self._credentials)
        self.settings: dict[str, Any] = {"model": llm.model, "max_tokens": llm.max_tokens}
        self.settings |= {} if llm.temperature is None else {"temperature": llm.temperature}
        self.settings |= {"stop": ["\nObservation:"]} if llm.stop else {}
        # Ollama ignores max_completion_tokens, whereas a server that requires it says so.
        self._cap_name, self._template_opens_reasoning = "max_tokens", False

    def complete(
        self, messages: Messages, record_usage: Callable[[Reply], None], tools: Sequence[Any] = ()
    ) -> Reply:
        """Returns a reply, whose text may be empty. `record_usage` gets every billed attempt."""
        messages = [m | {"content": responses.join_surrogates(m["content"])} for m in messages]
        # The transport retries by status code, so not a timeout or an unusable body.
        for retries_left in range(self.llm.retries, -1, -1):
            try:
                status, body, is_capped = self._post_messages(messages, tools)
            except TimeoutError:
                fault: Exception = self._build_timeout_error()
                continue
            if status != 200:
                raise self._classify_error(status, str(status), body)
            reply, error, status = responses.parse_response(body, messages)
            if reply:
                record_usage(reply)
            if error or not reply:
                if (
                    type(fault := self._classify_error(status, f"with {error}", body))
                    is ServerFault
                ):
                    continue
                break
            self._check_context(messages, reply, is_capped)
            reply = reply._replace(text=self._extract_answer(reply))
            if reply.text or reply.truncated or not retries_left:
                return reply
        raise fault

    def fetch_json(self, path: str) -> Any:
        """Returns the body of a GET, or None if `path` is not served. A 429 or 5xx is a fault."""
        try:
            status, body = self._transport.send_request(path)
        except TimeoutError:
            raise self._build_timeout_error() from None
        if status == 429 or status >= 500:
            raise ServerFault(f"{self.address}{path} answered {status}.")
        with contextlib.suppress(ValueError):
            return parse_json(body) if status == 200 else None
        return None

    def _post_messages(self, messages: Messages, tools: Sequence[Any]) -> tuple[int, str, bool]:
        """Returns the status, the body, and whether the request had a token cap."""
        request = self.settings | {"messages": messages} | ({"tools": tools} if tools else {})
        cap = {self._cap_name: request.pop("max_tokens")}
        while True:
            status, body = self._transport.send_request("/chat/completions", request | cap)
            if not cap or status in (402, 429) or (status == 200 and '"choices"' in body):
                return status, body, bool(cap)
            if responses.CAP_TOO_LARGE_PATTERN.search(body):
                cap = {}  # The default is the rest of the context, which is less than the cap.
            elif "max_tokens" in cap and responses.CAP_NAME_PATTERN.match(body):
                self._cap_name = "max_completion_tokens"
                cap = {self._cap_name: self.llm.max_tokens}
            else:
                return status, body, True

    def _check_context(self, messages: Messages, reply: Reply, is_capped: bool) -> None:
        # Ollama silently truncates a long input. No tokenizer has fewer tokens than words.
        word_count = sum(len(re.findall(r"\w+", message["content"])) for message in messages)
        if not reply.estimated and MIN_CONTEXT_LENGTH <= reply.prompt_tokens < word_count:
            counts = f"{reply.prompt_tokens} tokens of {word_count} words"
            raise ContextOverflowError(f"{self.address} read only {counts}.")
        if not is_capped and reply.truncated and reply.completion_tokens < MIN_REPLY_LENGTH:
            raise ContextOverflowError(f"The prompt left {reply.completion_tokens} tokens free.")

    def _extract_answer(self, reply: Reply) -> str:
        answer = responses.strip_reasoning(reply.text)
        if answer != reply.text.strip():
            self._template_opens_reasoning = not responses.REASONING_START_PATTERN.match(reply.text)
        elif reply.truncated and self._template_opens_reasoning:
            return ""  # The reasoning has no opening tag, and was truncated before its closing tag.
        return self._credentials.redact_secrets(answer, MIN_SECRET_LENGTH)

    def _build_timeout_error(self) -> ServerFault:
        return ServerFault(f"{self.address} gave no reply in {self.llm.timeout:g} s.")

    def _classify_error(self, status: int, summary: str, body: str) -> Exception:
        """Returns a `ServerFault`, or a plain `RpoError` if no later request can succeed."""
        details = " ".join(self._credentials.redact_secrets(body).split())[:300]
        message = f"{self.address} answered {summary}: {details}"
        body = "" if status == 200 and '"choices"' in body else body  # It holds the model's text.
        if status == 402 or responses.QUOTA_PATTERN.search(body):
            return RpoError(f"{message} Check the account's credit.")
        if status in (200, 400, 403) and responses.MODERATION_PATTERN.search(body):
            return ModerationError(message)
        if status in (401, 403) and self.llm.api_key_env:
            return RpoError(f"{message} Check the key in ${self.llm.api_key_env}.")
        if status in (401, 403):
            options = "--reflector-api-key-env or --optimizer-api-key-env"
            return RpoError(f"{message} No key was sent. A second server needs {options}.")
        if status == 404:
            return RpoError(f"{message} Check the model's name, and that the URL ends in /v1.")
        is_overflow = status == 413 or responses.OVERFLOW_PATTERN.search(body)
        return (ContextOverflowError if is_overflow else ServerFault)(message)
