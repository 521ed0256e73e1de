"""A frozen decoder on the device, behind the interface of the LLM client."""

import collections
import contextlib
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bilevel_jax.errors import BilevelError
from bilevel_jax.execution.bucketing import round_up_to_bucket
from bilevel_jax.models.backbone import Model
from bilevel_jax.models.chat import ChatTokenizer
from bilevel_jax.models.decoder import Decoder
from bilevel_jax.models.generation import generate_tokens
from bilevel_jax.models.tokenizer import pad_rows
from bilevel_jax.types import PAD_TOKEN
from envs_jax.common.files import translate_write_errors
from rpo.errors import BudgetExceededError
from rpo.llm.client import Client
from rpo.llm.options import CallOptions
from rpo.llm.responses import Messages, Reply

REPLIES_FILE = "local_replies.jsonl"
BATCH_SIZES, MIN_PROMPT_WIDTH, MAX_PROMPT_TOKENS = (8, 32), 64, 2048


class _Deferred(Exception):
    """Interrupts a function of `LocalClient.map` until its request's batch has been decoded."""


class LocalClient(Client):
    """Decodes greedily, and once for each request. `run_directory` stores the replies."""

    def __init__(self, model: Model, name: str, max_tokens: int, options: CallOptions) -> None:
        super().__init__({}, options)
        if not (isinstance(model.backbone, Decoder) and isinstance(model.tokenizer, ChatTokenizer)):
            raise BilevelError(f"A local reasoner must be a decoder-only model, unlike {name}.")
        self._decoder, self._tokenizer, self._model = model.backbone, model.tokenizer, model
        self._max_tokens, self.usage = max_tokens, {"reasoner": collections.Counter()}
        self._replies: dict[str, Reply] = {}
        self._loaded_directory: Path | None = None
        self._pending: dict[str, Messages] | None = None

    def complete(
        self, role: str, messages: Messages, sample: str = "", tools: Sequence[Any] = ()
    ) -> Reply:
        if (budget := self.options.budget) and self.total_tokens >= budget:
            raise BudgetExceededError(f"The budget of {budget:,} tokens is spent.")
        self._load_replies()
        contents = json.dumps([self._model.fingerprint, self._max_tokens, messages])
        if (key := hashlib.sha256(contents.encode()).hexdigest()) not in self._replies:
            if self._pending is not None:
                self._pending[key] = messages
                raise _Deferred
            self._generate_replies({key: messages})
        self._record_usage(role, self._replies[key], cached=False)
        return self._replies[key]

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Calls `function` again for an item, after the batch of the request that it made."""
        queue, results = collections.deque(enumerate(items)), dict[int, Result]()
        while queue:
            deferred, self._pending = [], {}
            try:
                while queue and len(self._pending) < BATCH_SIZES[-1]:
                    (index, item), usage = queue.popleft(), self.usage["reasoner"].copy()
                    try:
                        results[index] = function(item)
                    except _Deferred:
                        deferred.append((index, item))
                        self.usage["reasoner"] = usage
            finally:
                requests, self._pending = self._pending, None
            if requests:
                self._generate_replies(requests)
            queue.extendleft(reversed(deferred))
        return [results[index] for index in sorted(results)]

    def _generate_replies(self, requests: dict[str, Messages]) -> None:
        rows = list(map(self._tokenizer.encode_chat, requests.values()))
        if (length := max(map(len, rows))) > MAX_PROMPT_TOKENS:
            raise BilevelError(
                f"A local reasoner's prompt has {length} tokens; the limit is {MAX_PROMPT_TOKENS}."
            )
        batch_size = next(size for size in BATCH_SIZES if size >= len(rows))
        prompts = pad_rows(
            list(itertools.islice(itertools.cycle(rows), batch_size)),
            round_up_to_bucket(length, MIN_PROMPT_WIDTH),
        )
        stop_tokens = np.array(sorted({*self._tokenizer.special_tokens, self._tokenizer.end_token}))
        arguments = self._model.base_params, prompts, stop_tokens, self._max_tokens
        outputs, lines = np.asarray(generate_tokens(self._decoder, *arguments)), []
        for (key, messages), row, output in zip(requests.items(), rows, outputs, strict=False):
            tokens = output[output != PAD_TOKEN].tolist()
            text, is_truncated = self._tokenizer.decode(tokens), len(tokens) == self._max_tokens
            self._replies[key] = reply = Reply(text, is_truncated, len(row), len(tokens), False)
            lines.append(
                json.dumps({"key": key, "request": messages[-1]["content"], "reply": reply})
            )
        if self.run_directory:
            with translate_write_errors(path := self.run_directory / REPLIES_FILE):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("a") as file:  # The first line break ends a line that a kill cut.
                    file.write("".join(f"\n{line}" for line in lines))

    def _load_replies(self) -> None:
        if self.run_directory and self.run_directory != self._loaded_directory:
            self._loaded_directory, path = self.run_directory, self.run_directory / REPLIES_FILE
            for line in path.read_bytes().splitlines() if path.exists() else ():
                with contextlib.suppress(ValueError):
                    entry: Any = json.loads(line)
                    self._replies[entry["key"]] = Reply(*entry["reply"])
