"""Checks and completes the options that depend on the environment, the parts and the device."""

import math

from bilevel_jax.config import (
    MODEL_PREFIXES,
    Config,
    apply_defaults,
)
from bilevel_jax.defaults import Default
from bilevel_jax.errors import BilevelError
from bilevel_jax.execution.compute import (
    ACCELERATOR_NUM_ENVS,
    is_accelerator,
)
from bilevel_jax.parts import Parts
from bilevel_jax.presets import LEVEL_DEFAULTS, LEVEL_MINIBATCH_SIZE, METHODS
from bilevel_jax.reasoners.reasoner import Reasoner
from bilevel_jax.selection import EnvSpec
from envs_jax.environment import TRAIN, VALIDATION, get_split


def can_use_trust(config: Config, parts: Parts, reasoner: Reasoner) -> bool:
    """Only a language prompt policy with thoughts to choose from has that objective."""
    has_thoughts = reasoner.uses_thoughts or reasoner.name.startswith(MODEL_PREFIXES)
    is_language = METHODS[config.method].prompt_policy == "language" and not parts.prompt_policy
    return is_language and has_thoughts and bool(reasoner.questions)


def has_language_prompt(config: Config, reasoner: Reasoner) -> bool:
    choice_count = len(reasoner.questions) + (config.prompt.estimator == "trust")
    return METHODS[config.method].prompt_policy not in ("random", "ucb") and choice_count > 1


def apply_environment_defaults(config: Config, env: EnvSpec, on_host: bool) -> Config:
    """Fills in the sizes of a new run that follow the environment, the algorithm and the device."""
    is_language = METHODS[config.method].action_policy == "language"
    has_unique_inputs = is_language and bool(env.get_splits())
    defaults = {"num_envs": int(config.num_envs), "action_history": int(env.default_action_history)}
    defaults |= LEVEL_DEFAULTS if has_unique_inputs else {}
    defaults |= {"num_envs": ACCELERATOR_NUM_ENVS} if is_accelerator() and not on_host else {}
    defaults |= {} if config.algorithm == "ppo" else {"rollout_steps": int(env.time_limit)}
    config = apply_defaults(config, defaults)
    size = math.gcd(LEVEL_MINIBATCH_SIZE, config.num_envs * config.rollout_steps)
    return apply_defaults(config, {"minibatch_size": size}) if has_unique_inputs else config


def check_options(config: Config, parts: Parts, env: EnvSpec, reads_text: bool) -> None:
    """Refuses options of a new run that would have no effect, and levels that are too few."""
    for split in (TRAIN, VALIDATION) if env.get_splits() else ():
        get_split(env.get_splits(), split)
    is_set = not isinstance(config.rollout_steps, Default)
    if config.algorithm != "ppo" and is_set and config.rollout_steps != env.time_limit:
        raise BilevelError(
            f"{config.algorithm} plays complete episodes, so rollout_steps is the time limit of "
            f"{config.env_name}, {env.time_limit}. Remove rollout_steps={config.rollout_steps}."
        )
    if config.show_task and not env.task:
        raise BilevelError(f"show_task needs a `task` text, but {config.env_name} has none.")
    if config.show_task and METHODS[config.method].action_policy == "mlp" and not reads_text:
        raise BilevelError(f"show_task has no effect: {config.method} reads no observation text.")
    settings = {
        "parts.action_policy": parts.action_policy,
        "parts.optimizer": parts.optimizer,
        "parts.schedule": parts.schedule,
        "action.schedule": config.action.schedule != "constant",
    }
    conflicts = [name for name, value in settings.items() if value]
    if parts.action_policy:
        conflicts += ["parts.loss"] * bool(parts.loss)
        conflicts += ["action.kl_weight"] * (config.action.kl_weight > 0)
    if len(conflicts) > 1:
        raise BilevelError(f"{conflicts[1]} has no effect with your own {conflicts[0]}.")
