"""Loads a benchmark by name. Each is imported only when it is named."""

import dataclasses
import importlib
import inspect
import os
from typing import Any

import pydantic

from envs_jax.common.errors import RpoError
from envs_jax.common.imports import import_object
from envs_jax.common.validation import format_validation_error
from rpo.benchmark import Benchmark

BENCHMARK_NAMES = "academia", "alfworld", "movie", "weather", "webshop"
PREALLOCATE_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def load(name: str, /, **options: Any) -> Benchmark:
    """Loads one of `BENCHMARK_NAMES`, a gridworld, `file.py:name` or `package.module:name`.

    The last two refer to a `Benchmark`, a function that returns one, or a gridworld's class.
    `options` are passed to the function, converted to its annotated types.
    """
    target = _import_without_preallocation(name) if ":" in name else None
    if name in BENCHMARK_NAMES:
        try:
            target = importlib.import_module(f"rpo.benchmarks.{name}").benchmark
        except ModuleNotFoundError as error:
            raise RpoError(f"{name} needs {error.name}. Install the extra `benchmarks`.") from error
    if target is None or hasattr(target, "transition"):
        target = importlib.import_module("rpo.benchmarks.gridworld").benchmark
        options = {"env": name} | options
    if inspect.isfunction(target):
        parameters = inspect.signature(target).parameters
        try:
            config = pydantic.ConfigDict(arbitrary_types_allowed=True)
            target = pydantic.validate_call(config=config)(target)(**options)
        except pydantic.ValidationError as error:
            if error.title != target.__qualname__:  # Raised inside the function, not by `options`.
                raise
            raise RpoError(format_validation_error(error, parameters)) from error
    elif options:
        raise RpoError(f"Unknown option {next(iter(options))}: {name} takes none.")
    if not isinstance(target, Benchmark):
        raise RpoError(f"{name} is neither an rpo.Benchmark nor a function that returns one.")
    return dataclasses.replace(target, name=name) if target.name == Benchmark.name else target


def _import_without_preallocation(reference: str) -> Any:
    """A gridworld's file may create arrays on import, which initialises JAX's GPU backend."""
    if PREALLOCATE_VARIABLE in os.environ:
        return import_object(reference)
    os.environ[PREALLOCATE_VARIABLE] = "false"
    try:
        return import_object(reference)
    finally:
        os.environ.pop(PREALLOCATE_VARIABLE, None)
