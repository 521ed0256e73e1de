"""Inspects an environment's factory without calling it, and converts its options."""

import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, Protocol

import gymnasium
import numpy as np
import pydantic

from envs_jax.common.errors import EnvError
from envs_jax.environment import Environment

type Factory = Callable[..., Any]

ENVIRONMENT_TYPES = Environment, gymnasium.Env

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # The default format raises a NameError for a name that is imported only for type checking.
    get_signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    get_signature = inspect.signature


def check_module(name: str, module_name: str) -> None:
    """Refuses the standard library, which defines no environment."""
    if module_name.partition(".")[0] in sys.stdlib_module_names:
        raise EnvError(f"{name} is not an environment: it is part of the standard library.")


def check_factory(name: str, factory: Any) -> None:
    """Raises an `EnvError` if it is evident without a call that `factory` builds no environment."""
    target = _unwrap_factory(factory)
    if not callable(target):
        raise EnvError(f"{name} is not an environment class or a function that returns one.")
    if inspect.isclass(target):
        if not issubclass(target, ENVIRONMENT_TYPES):
            raise EnvError(f"{name} is neither an envs_jax.Environment nor a gymnasium.Env.")
        if inspect.isabstract(target):
            missing_names = ", ".join(sorted(vars(target)["__abstractmethods__"]))
            raise EnvError(f"{name} must define {missing_names}.")
        return
    check_module(name, getattr(target, "__module__", None) or type(target).__module__)
    return_type = _resolve_annotation(target, get_signature(target).return_annotation)
    if not _admits_environment(return_type):
        type_name = inspect.formatannotation(return_type)
        raise EnvError(f"{name} is not an environment: its return annotation is {type_name}.")


def convert_option(name: str, factory: Factory, parameter: inspect.Parameter, value: Any) -> Any:
    """Converts `value` to the annotated type of `parameter`, or else to its default's type."""
    option_type = _resolve_annotation(factory, parameter.annotation)
    if option_type is parameter.empty:
        # An unresolved annotation may admit other types than the default's, so only text is cast.
        use_default = parameter.annotation is parameter.empty or isinstance(value, str)
        is_scalar = isinstance(parameter.default, int | float | str | np.number | np.bool)
        option_type = type(np.array(parameter.default).item()) if use_default and is_scalar else Any
    return convert_value(f"{parameter.name} for {name}", option_type, value)


def convert_value(label: str, value_type: Any, value: Any) -> Any:
    """Converts text or a NumPy scalar to `value_type`. `label` names the value in errors."""
    value = value.item() if isinstance(value, np.generic) else value
    try:
        return pydantic.TypeAdapter(value_type).validate_python(value)
    except (pydantic.PydanticUserError, NameError):  # A type that pydantic can't validate.
        return value
    except pydantic.ValidationError as error:
        raise EnvError(f"Bad {label}: {value!r}. {error.errors()[0]['msg']}.") from error


def convert_numeric_attributes(env: Environment | gymnasium.Env) -> None:
    """Replaces NumPy numbers in attributes such as `time_limit` by their declared Python types."""
    for name, value_type in inspect.get_annotations(Environment).items():
        value, is_numeric = getattr(env, name, None), value_type in (int, float, tuple[int, ...])
        if is_numeric and isinstance(value, np.generic | np.ndarray | float | tuple):
            label = f"{name} of {type(env).__name__}"
            vars(env)[name] = convert_value(label, value_type, np.array(value).tolist())


def _unwrap_factory(factory: Any) -> Any:
    target = inspect.unwrap(factory)
    return _unwrap_factory(target.func) if isinstance(target, functools.partial) else target


def _resolve_annotation(factory: Factory, annotation: Any) -> Any:
    """Evaluates one annotation of `factory`. Returns `Parameter.empty` if that is impossible."""
    target = _unwrap_factory(factory)
    if not inspect.isroutine(target):
        target = inspect.unwrap(target.__init__ if inspect.isclass(target) else target.__call__)
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    namespace = getattr(target, "__globals__", {})
    try:
        return typing.get_type_hints(holder, namespace, include_extras=True)["value"]
    except Exception:  # An annotation is an arbitrary expression.
        return inspect.Parameter.empty


def _admits_environment(return_type: Any) -> bool:
    origin = typing.get_origin(return_type) or return_type
    if origin in (typing.Union, types.UnionType):
        return any(map(_admits_environment, typing.get_args(return_type)))
    if origin is typing.Annotated:
        return _admits_environment(return_type.__origin__)
    if not inspect.isclass(origin):
        return origin not in (typing.NoReturn, typing.Never, typing.Literal)
    is_generic = origin in (Any, object, inspect.Parameter.empty) or Protocol in origin.__bases__
    return is_generic or issubclass(origin, ENVIRONMENT_TYPES)
