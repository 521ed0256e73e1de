"""The LLM client: roles, concurrency, retries, token usage and the budget."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from envs_jax.common.errors import RpoError
from rpo.errors import BudgetExceededError, ServerFault, TruncatedReplyError, UnusableReplyError
from rpo.llm.cache import ReplyCache
from rpo.llm.options import LLM, CallOptions
from rpo.llm.responses import Messages, Reply
from rpo.llm.server import Server

MAX_CONSECUTIVE_FAILURES = 8  # Plus one for each request in flight. Then the run ends.


class Client:
    """Calls the model of each role, for one run. It is thread-safe.

    Attributes:
      usage: for each role its `calls`, `prompt_tokens` and `completion_tokens`, and of those the
        `cached_calls` and `cached_tokens`, the `truncated_calls`, and the `estimated_calls`.
      reserved_tokens: the part of the budget that requests may not use at present.
      run_directory: a local directory, in which the run records which cached replies are its own.
      last_fault: the most recent error of a request.
    """

    def __init__(
        self, models: Mapping[str, LLM], options: CallOptions, run_directory: Path | None = None
    ) -> None:
        servers = {llm: Server(llm) for llm in set(models.values())}
        self.servers = {role: servers[llm] for role, llm in models.items()}
        self.usage = {role: Counter[str]() for role in models}
        self.options, self.run_directory, self.reserved_tokens = options, run_directory, 0
        self._cache, self._failure_count = ReplyCache(options.cache), 0
        self._semaphore, self._lock = threading.Semaphore(options.concurrency), threading.Lock()
        self._abort_error: BaseException | None = None
        self.last_fault: ServerFault | None = None

    @property
    def total_tokens(self) -> int:
        return sum(row["prompt_tokens"] + row["completion_tokens"] for row in self.usage.values())

    def complete(
        self, role: str, messages: Messages, sample: str = "", tools: Sequence[Any] = ()
    ) -> Reply:
        """Returns a reply with text. The same arguments and seed hit the cache."""
        server, budget = self.servers[role], self.options.budget
        key = [messages, self.options.seed, sample, *tools]
        with self._semaphore:
            if self._abort_error:
                raise self._abort_error
            if budget and self.total_tokens + self.reserved_tokens >= budget:
                raise BudgetExceededError(f"The budget of {budget:,} tokens is spent.")
            if reply := self._cache.read_reply(server, self.run_directory, key):
                self._record_usage(role, reply, cached=True)
            else:
                reply = self._fetch_reply(role, messages, tools)
                self._cache.write_reply(server, self.run_directory, key, reply)
        if reply.truncated and not reply.text:
            raise TruncatedReplyError(f"The {role} wrote no text within the cap. Raise max_tokens.")
        if not reply.text:
            raise UnusableReplyError(f"The {role} ended its reply with no text.")
        return reply

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Applies `function` to `items` in `concurrency` threads. The first error aborts all."""

        def apply_function(item: Item) -> Any:
            try:
                return None if self._abort_error else function(item)
            except BaseException as error:
                self._abort_error = self._abort_error or error

        pool = ThreadPoolExecutor(self.options.concurrency)
        try:
            results = list(pool.map(apply_function, items))
        except KeyboardInterrupt as interrupt:
            self._abort_error = interrupt
            raise
        finally:
            pool.shutdown(wait=False)
        error, self._abort_error = self._abort_error, None
        if error:
            raise error
        return results

    def get_usage(self) -> dict[str, Any]:
        """Returns the token counts so far, as JSON-serialisable values."""
        by_role = {role: dict(row) for role, row in self.usage.items() if row}
        cached = sum(row["cached_tokens"] for row in self.usage.values())
        return {"total_tokens": self.total_tokens, "cached_tokens": cached, "tokens": by_role}

    def _fetch_reply(self, role: str, messages: Messages, tools: Sequence[Any]) -> Reply:
        record_usage = functools.partial(self._record_usage, role, cached=False)
        try:
            reply = self.servers[role].complete(messages, record_usage, tools)
        except ServerFault as fault:
            with self._lock:
                self.last_fault = fault
                self._failure_count += type(fault) is ServerFault
                if self._failure_count < MAX_CONSECUTIVE_FAILURES + self.options.concurrency:
                    raise
            raise RpoError(f"{self._failure_count} consecutive requests failed. {fault}") from None
        self._failure_count = 0
        return reply

    def _record_usage(self, role: str, reply: Reply, cached: bool) -> None:
        with self._lock:
            self.usage[role].update(
                calls=1,
                prompt_tokens=reply.prompt_tokens,
                completion_tokens=reply.completion_tokens,
                cached_calls=int(cached),
                cached_tokens=cached * (reply.prompt_tokens + reply.completion_tokens),
                truncated_calls=int(reply.truncated),
                estimated_calls=int(reply.estimated),
            )
