"""HTTP requests through the `openai` client, with a deadline for each attempt.

The client's own timeout applies to each read. Only an asynchronous request can be cancelled as a
whole, so the requests of all threads run on one event loop.
"""

import asyncio
import functools
import weakref
from typing import Any

import openai

from envs_jax.common.errors import RpoError
from rpo.errors import ServerFault
from rpo.event_loops import get_event_loop
from rpo.llm.credentials import URL_ADVICE, Credentials
from rpo.llm.options import LLM
from rpo.llm.responses import QUOTA_PATTERN


class _HttpClient(openai.DefaultAsyncHttpxClient):
    deadline_seconds: float

    async def send(self, request: Any, **options: Any) -> Any:
        try:
            async with asyncio.timeout(self.deadline_seconds):
                response = await super().send(request, **options)
                await response.aread()
        except TimeoutError:
            raise openai.APITimeoutError(request) from None
        if response.is_error and QUOTA_PATTERN.search(response.text):
            response.headers["x-should-retry"] = "false"
        return response


class Transport:
    """Sends requests to one server. The `openai` client retries by status code."""

    def __init__(self, llm: LLM, credentials: Credentials) -> None:
        self._address, self._loop = credentials.address, get_event_loop("requests")
        (http_client := _HttpClient()).deadline_seconds = llm.timeout
        try:
            self._client = openai.AsyncOpenAI(
                api_key="none",
                base_url=credentials.address,
                default_headers={"Authorization": credentials.authorization},
                default_query=credentials.query,
                timeout=None,
                max_retries=llm.retries,
                http_client=http_client,
            )
        except Exception as error:  # The HTTP library's InvalidURL, whose message quotes the URL.
            raise RpoError(f"{type(error).__name__}. {URL_ADVICE}") from None
        loop = self._loop
        weakref.finalize(self, lambda: asyncio.run_coroutine_threadsafe(http_client.aclose(), loop))

    def send_request(self, path: str, body: dict[str, Any] | None = None) -> tuple[int, str]:
        """Returns the status and text of a POST of `body`, or of a GET. Raises `TimeoutError`."""
        # The typed `chat.completions.create` costs more CPU than a fast server takes to answer.
        method = functools.partial(self._client.post, body=body) if body else self._client.get
        try:
            future = asyncio.run_coroutine_threadsafe(method(path, cast_to=bytes), self._loop)
            return 200, future.result().decode(errors="replace")
        except openai.APIStatusError as error:
            return error.status_code, error.response.text
        except openai.APITimeoutError:
            fault: Exception = TimeoutError()
        except openai.APIConnectionError:
            fault = ServerFault(f"Can't reach {self._address}. Is the server running?")
        raise fault  # Outside the handler: a chained exception may quote the request's headers.
