"""The options of a model, and of the calls to it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import pydantic

from envs_jax.common.validation import NonNegativeInt, PositiveInt, StrictOptions


@dataclass(frozen=True)
class LLM(StrictOptions):
    """A chat model on an OpenAI-compatible server."""

    model: str
    """The model's name on the server."""
    base_url: str | None = field(default=None, repr=False)  # It may hold a password.
    """Such as http://127.0.0.1:8080/v1. By default $OPENAI_BASE_URL."""
    api_key_env: str | None = "OPENAI_API_KEY"
    """The environment variable that holds the key, if the server requires one. None sends none."""
    temperature: Annotated[float, pydantic.Field(ge=0)] | None = None
    """By default the server's own. Reasoning models reject the parameter."""
    max_tokens: PositiveInt = 4096
    """The token cap of a reply, hidden reasoning included."""
    timeout: Annotated[float, pydantic.Field(gt=0)] = 300.0
    """The maximum seconds from sending a request to the end of its reply."""
    retries: NonNegativeInt = 2
    """The maximum number of retries of a failed request."""
    stop: bool = False
    """Stop a reply where the model generates an observation. Reasoning models reject this."""


@dataclass(frozen=True, kw_only=True)
class CallOptions(StrictOptions):
    """How a run calls its models."""

    seed: NonNegativeInt = 0
    """Runs with different seeds draw different samples and batches."""
    concurrency: Annotated[int, pydantic.Field(ge=1, le=1024)] = 8
    """The maximum number of requests in flight."""
    budget: PositiveInt | None = None
    """Stop when the run has used this many tokens, cached ones included."""
    cache: Path | None = None
    """The directory of cached replies. By default ~/.cache/bilevel-jax/llm."""
