"""Finds an environment by name, and builds it with checked options."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium

from envs_jax import factories
from envs_jax.checking import check_attributes
from envs_jax.common.errors import EnvError, suggest_closest
from envs_jax.common.imports import import_object
from envs_jax.environment import Environment
from envs_jax.factories import Factory
from envs_jax.tasks.babyai.environment import MISSIONS, BabyAI
from envs_jax.tasks.chain_world import ChainWorld
from envs_jax.tasks.four_room import FourRoom
from envs_jax.tasks.frozen_lake import FrozenLake
from envs_jax.tasks.hanoi import Hanoi
from envs_jax.tasks.overcooked.environment import Overcooked
from envs_jax.tasks.random_lake import RandomLake
from envs_jax.tasks.sokoban.environment import Sokoban

_build_salad = functools.partial(Overcooked, recipe="tomato,lettuce")

BUILT_IN: Mapping[str, Factory] = {
    **{f"babyai-{task}": functools.partial(BabyAI, task) for task in MISSIONS},
    "chain-world": ChainWorld,
    "chain-world-partial": functools.partial(ChainWorld, partial=True),
    "four-room": FourRoom,
    "frozen-lake": FrozenLake,
    "frozen-lake-8x8": functools.partial(FrozenLake, map="8x8"),
    "frozen-lake-random": RandomLake,
    "frozen-lake-slippery": functools.partial(FrozenLake, slippery=True),
    "hanoi": Hanoi,
    "overcooked-large": functools.partial(_build_salad, layout="large", time_limit=200),
    "overcooked-salad": functools.partial(_build_salad, layout="salad", time_limit=150),
    "overcooked-tomato": Overcooked,
    "sokoban": Sokoban,
}
HOST_ENVS: Mapping[str, str] = {"alfworld": "envs_jax.host.alfworld.environment:AlfworldEnv"}
_REGISTRY = dict(BUILT_IN)


class UnknownOptionError(EnvError):
    """Raised for an `option` that the environment doesn't have."""

    def __init__(self, message: str, option: str) -> None:
        super().__init__(message)
        self.option = option


def names() -> list[str]:
    """Returns the registered names, sorted."""
    return sorted(_REGISTRY)


def about(name: str) -> dict[str, Any]:
    """Returns the main attributes of an environment with default options, as plain values."""
    env = make(name)
    return _describe_factory(name, env) | {
        "actions": list(env.actions),
        "questions": list(env.questions),
        "thoughts": list(env.thought_sources()),
        "time_limit": env.time_limit,
        "version": env.version,
    }


def describe_all() -> list[dict[str, Any]]:
    """Returns `name`, `summary` and `options` of each registered and each host environment."""
    return [*map(about, names()), *map(_describe_factory, HOST_ENVS)]


def list_options(factory: Factory) -> list[str]:
    """Returns the names of the options that `factory` takes."""
    parameters = factories.get_signature(factory).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _describe_factory(name: str, env: Environment | None = None) -> dict[str, Any]:
    factory = find_factory(name)
    summary = (inspect.getdoc(env or factory) or "").partition("\n")[0]
    return {"name": name, "summary": summary, "options": list_options(factory)}


def register(name: str, factory: Factory) -> None:
    """Makes `make(name, **options)` call `factory(**options)`."""
    if name in _REGISTRY or name in HOST_ENVS:
        raise EnvError(f"The name {name!r} is already registered.")
    _REGISTRY[name] = factory


def make(name: str, /, **options: Any) -> Environment:
    """Builds a registered name, `package.module:Class` or `file.py:Class`.

    Each option is converted to its parameter's annotated type, so it may be given as text.
    """
    if not isinstance(env := build_environment(name, name, options), Environment):
        raise EnvError(f"{name} is not an envs_jax.Environment.")
    return env


def build_environment(
    name: str, factory: str | Factory, options: Mapping[str, Any]
) -> Environment | gymnasium.Env:
    """Like `make`, for both kinds of environment. A string `factory` goes to `find_factory`."""
    factory = find_factory(factory) if isinstance(factory, str) else factory
    factories.check_factory(name, factory)
    signature, option_names = factories.get_signature(factory), list_options(factory)
    parameters, arguments = signature.parameters, {}
    for option, value in options.items():
        if option in option_names:
            arguments[option] = factories.convert_option(name, factory, parameters[option], value)
        elif any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments[option] = factories.convert_value(option, Any, value)
        else:
            message = f"{name} has no option {option!r}.{suggest_closest(option, option_names)}"
            raise UnknownOptionError(message, option)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise EnvError(f"{name} is {error}.") from error
    env = factory(**arguments)
    if isinstance(env, Environment):
        check_attributes(env)
    elif isinstance(env, gymnasium.Env):
        factories.convert_numeric_attributes(env.unwrapped)
    else:
        raise EnvError(f"{name} is neither an envs_jax.Environment nor a gymnasium.Env.")
    return env


def find_factory(name: str) -> Factory:
    """Returns the factory of a registered or host name, `file.py:Name` or `module:Name`."""
    if name in _REGISTRY:
        return _REGISTRY[name]
    reference = HOST_ENVS.get(name, name)
    if not (source := reference.rpartition(":")[0]):
        suggestion = suggest_closest(name, sorted([*_REGISTRY, *HOST_ENVS]))
        raise EnvError(f"Unknown environment {name!r}.{suggestion}")
    if not source.endswith(".py"):
        factories.check_module(name, source)  # Some modules act when they are imported.
    factories.check_factory(name, factory := import_object(reference))
    return factory
