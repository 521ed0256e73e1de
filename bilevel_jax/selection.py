"""Selects the environment and the reasoner that a run's options name."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

import envs_jax
from bilevel_jax.config import (
    LLM_PREFIX,
    LOCAL_PREFIX,
    MODEL_PREFIXES,
    find_closest_option,
    is_table_path,
)
from bilevel_jax.errors import BilevelError
from bilevel_jax.presets import METHODS
from bilevel_jax.reasoners.reasoner import Reasoner, build_table_reasoner
from bilevel_jax.reasoners.table import read_table
from envs_jax import Environment, ThoughtSource, registry
from envs_jax.host.pool import TextEnvSpec, read_spec

type EnvSpec = Environment | TextEnvSpec


def get_env_builder(env: Any, name: str, options: Mapping[str, Any]) -> Callable[[], Any]:
    """Returns a function that builds `Config.env`, here or in a worker process."""
    if isinstance(env, Environment | gymnasium.Env):
        if options:
            raise BilevelError(f"env is an instance of {name}, so it takes no env_options.")
        return functools.partial(copy.copy if isinstance(env, Environment) else copy.deepcopy, env)
    # A worker imports a file for itself, but it lacks this process's registered names.
    factory = registry.find_factory(env) if isinstance(env, str) and ":" not in env else env
    return functools.partial(registry.build_environment, name, factory, options)


def build_env_spec(build_env: Callable[[], Any], name: str, is_built_in: bool) -> EnvSpec:
    """Returns a jittable environment, validated, or the attributes of a Gymnasium one."""
    try:
        env = build_env()
    except envs_jax.UnknownOptionError as error:
        # Flags that the command doesn't know arrive here, so this may be a misspelt one of its own.
        closest = find_closest_option(error.option, cutoff=0.75)
        if closest and closest != error.option:
            flag = closest.replace("_", "-")
            raise BilevelError(f"Unknown option {error.option}. Did you mean --{flag}?") from error
        raise
    if not isinstance(env, Environment):
        return read_spec(env, name)
    if not is_built_in:
        envs_jax.check_env(env)  # JAX would clamp an invalid index, and train on it.
    return env


def select_reasoner(
    env: EnvSpec, env_name: str, method: str, name: str | None, own_source: ThoughtSource | None
) -> tuple[str | None, Reasoner]:
    """Returns the option `thoughts` with its default filled in, and the reasoner that it names.

    For a model, the caller still has to set `answer_texts`, which needs the tokenizer.
    """
    prompt_policy, reasoner = METHODS[method].prompt_policy, Reasoner("none", tuple(env.questions))
    if own_source:
        return name, dataclasses.replace(reasoner, name="own", source=own_source)
    if prompt_policy == "none":
        if name not in (None, "none"):
            raise BilevelError(f"The method {method} reads no thoughts, so not {name}.")
        return "none", Reasoner("none", ())
    if isinstance(env, Environment):
        fields: dict[str, Any] = {n: {"source": s} for n, s in env.thought_sources().items()}
    else:
        fields = {n: {"worker_source": n} for n in env.source_names}
    fields["none"] = {}
    if (name := next(iter(fields)) if name is None else name) in fields:
        reasoner = dataclasses.replace(reasoner, name=name, **fields[name])
    elif name.startswith(MODEL_PREFIXES):
        if not (env.task and env.questions):
            raise BilevelError(f"{env_name} needs a `task` and `questions` for an LLM to answer.")
        reasoner = dataclasses.replace(reasoner, name=name)
    elif is_table_path(name):
        table = read_table(name).match_to_environment(env, env_name, name)
        reasoner = build_table_reasoner(env, table, name)
    else:
        raise BilevelError(
            f"{env_name} has no thought source {name!r}. "
            f"Choose from: {', '.join(fields)}, or give a FILE.toml, {LLM_PREFIX}MODEL or "
            f"{LOCAL_PREFIX}MODEL."
        )
    if (prompt_policy == "direct") != bool(reasoner.table and not reasoner.questions):
        raise BilevelError(
            "The method direct-prompt needs --thoughts FILE with a table from "
            "`bilevel thoughts --direct`, and such a table needs that method."
        )
    return name, reasoner
