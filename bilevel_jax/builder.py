"""Builds the `Algorithm` that a `Config` describes. No lower package takes a whole `Config`."""

import dataclasses
import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bilevel_jax.algorithms.advantages import ESTIMATORS, map_over_groups
from bilevel_jax.algorithms.algorithm import Algorithm
from bilevel_jax.collectors.agent import has_few_observations
from bilevel_jax.collectors.collector import Agent, Collector, RolloutConfig
from bilevel_jax.collectors.device import DeviceCollector
from bilevel_jax.collectors.host.collector import HostCollector
from bilevel_jax.collectors.host.policy import HostPolicy
from bilevel_jax.collectors.host.views import PhraseViews, TextViews
from bilevel_jax.compute_config import ComputeConfig
from bilevel_jax.config import (
    LLM_PREFIX,
    LOCAL_PREFIX,
    MAX_THOUGHT_TOKENS,
    MODEL_PREFIXES,
    Config,
    resolve_length,
    update_config,
)
from bilevel_jax.defaults import get_values
from bilevel_jax.errors import BilevelError
from bilevel_jax.execution.compilation import enable_compilation_cache
from bilevel_jax.execution.compute import (
    is_accelerator,
    select_compute_config,
)
from bilevel_jax.execution.executors import Executor
from bilevel_jax.models.backbone import Backbone, Model
from bilevel_jax.models.loading import load_model
from bilevel_jax.models.random_model import build_random_model
from bilevel_jax.parts import NO_PARTS, Parts
from bilevel_jax.policy_builder import build_policies
from bilevel_jax.reasoners.llm import LlmReasoner
from bilevel_jax.reasoners.local import LocalClient
from bilevel_jax.reasoners.reasoner import Reasoner
from bilevel_jax.resolution import (
    apply_environment_defaults,
    can_use_trust,
    check_options,
    has_language_prompt,
)
from bilevel_jax.selection import EnvSpec, build_env_spec, get_env_builder, select_reasoner
from bilevel_jax.types import DEVICE_AXIS, Hyperparameters, Params
from envs_jax import BUILT_IN, Environment
from envs_jax.host.jittable import build_worker_env
from envs_jax.host.pool import WorkerPool
from rpo.llm.client import Client
from rpo.llm.options import LLM, CallOptions


class Experiment(NamedTuple):
    """An algorithm, and what it is built from. `config` has its defaults resolved."""

    config: Config
    parts: Parts
    env: EnvSpec
    model: Model
    client: Client | None
    algorithm: Algorithm

    @property
    def reasoner(self) -> Reasoner:
        return self.algorithm.collector.agent.reasoner


def build_algorithm(
    config: Config,
    *,
    parts: Parts = NO_PARTS,
    axis_name: str | None = None,
    compute: ComputeConfig | None = None,
    random_weights: bool = False,
) -> tuple[Algorithm, Params]:
    """Returns the algorithm, and the frozen model's weights, which its methods take.

    Args:
      config: the options.
      parts: your own policies, thought source, estimator or loss.
      axis_name: the axis of your `pmap` or `shard_map`, among whose devices the model's work is
        divided. All arguments must be replicated over it.
      compute: how to compute; by default what suits the device and the model.
      random_weights: use random weights and a word-level tokenizer, and so no model hub.
    """
    experiment = build_experiment(config, parts, axis_name, compute, random_weights)
    return experiment.algorithm, experiment.model.base_params


def build_experiment(
    config: Config,
    parts: Parts = NO_PARTS,
    axis_name: str | None = DEVICE_AXIS,
    compute: ComputeConfig | None = None,
    random_weights: bool = False,
    stored_questions: Sequence[str] = (),
    is_stored: bool = False,
    chunk_divisor: int = 1,
) -> Experiment:
    """Validates what it can, and then loads the model.

    The same questions as `stored_questions` are put in that order. The history of a config that
    `is_stored` was resolved already. `chunk_divisor` runs will share the device's memory.
    """
    enable_compilation_cache()
    config, name = update_config(config), config.env_name
    build_env = get_env_builder(config.env, name, config.env_options)
    env = build_env_spec(build_env, name, is_built_in(config))
    thoughts, reasoner = select_reasoner(env, name, config.method, config.thoughts, parts.thoughts)
    uses_llm = reasoner.name.startswith(MODEL_PREFIXES)
    on_host = config.host or uses_llm or not isinstance(env, Environment)
    if on_host and jax.process_count() > 1:
        raise BilevelError(f"{name} runs in worker processes, which several hosts can't share.")
    if config.shard_model and jax.process_count() > 1:
        raise BilevelError("shard_model divides the model among the devices of one host only.")
    if on_host and reasoner.name == "none" and not parts.prompt_policy:
        reasoner = Reasoner("none", ())
    reasoner = reasoner.reorder_questions(stored_questions)
    if config.prompt.estimator == "trust" and not can_use_trust(config, parts, reasoner):
        config = update_config(config, **{"prompt.estimator": "expected"})
    has_own_policy = bool(parts.prompt_policy or parts.action_policy)
    reads_history = has_language_prompt(config, reasoner) or has_own_policy
    if config.history and not (reads_history or is_stored):
        raise BilevelError(
            f"history={config.history} would have no effect: only a learned prompt policy reads "
            f"it, and {config.method} with {len(reasoner.questions)} questions has none."
        )
    history = int(env.history) * reads_history if config.history is None else config.history
    if not is_stored:
        check_options(config, parts, env, reads_text=uses_llm or not isinstance(env, Environment))
        config = apply_environment_defaults(config, env, on_host)
    client = None
    if reasoner.name.startswith(LLM_PREFIX):
        client = Client({"reasoner": LLM(reasoner.name.removeprefix(LLM_PREFIX))}, CallOptions())

    def select_compute(backbone: Backbone) -> ComputeConfig:
        longest_history = max(history, config.action_history)
        has_few_inputs = not on_host and has_few_observations(env, longest_history)  # type: ignore[arg-type]
        workload = has_few_inputs, config.minibatch_size or config.num_envs * config.rollout_steps
        selected = select_compute_config(
            backbone, config.precision, config.chunk_tokens, *workload, config.shard_model
        )
        chunk_tokens = max(1, selected.chunk_tokens // chunk_divisor)
        return compute or dataclasses.replace(
            selected, executor=config.executor, chunk_tokens=chunk_tokens
        )

    if is_accelerator():
        gc.collect()  # An earlier run's model may be held by cycles, and two may not fit.
    load = build_random_model if random_weights else load_model
    model = load(config.model, config.model_revision, select_compute)
    if reasoner.name.startswith(LOCAL_PREFIX):
        local_name = reasoner.name.removeprefix(LOCAL_PREFIX)
        local = model if local_name == config.model else load(local_name, None, select_compute)
        client = LocalClient(local, local_name, 2 * MAX_THOUGHT_TOKENS, CallOptions())
    if client:
        answer_texts = LlmReasoner(client, env.task, model.tokenizer).answer_episodes
        reasoner = dataclasses.replace(reasoner, answer_texts=answer_texts)
    pinned = env.pinned_options()
    config = update_config(
        resolve_length(config),
        thoughts=thoughts,
        history=history,
        rollout_steps=int(config.rollout_steps),
        model_revision=model.revision,
        env_options={key: pinned.get(key, value) for key, value in config.env_options.items()},
    )
    algorithm = assemble_algorithm(
        config, parts, env, model, reasoner, axis_name, client, build_env
    )
    return Experiment(config, parts, env, model, client, algorithm)


def assemble_algorithm(
    config: Config,
    parts: Parts,
    env: EnvSpec,
    model: Model,
    reasoner: Reasoner,
    axis_name: str | None,
    client: Client | None = None,
    build_env: Callable[[], Any] | None = None,
) -> Algorithm:
    """Builds the policies and the collector of a resolved config."""
    jittable_env = env if isinstance(env, Environment) else None
    phrase_env = None if reasoner.answer_texts else jittable_env
    on_device = phrase_env is not None and not config.host
    history = max(config.history or 0, config.action_history)
    compute, axis_name = model.backbone.compute, axis_name if on_device else DEVICE_AXIS
    executor = Executor(compute, None if compute.shard_weights else axis_name)
    prompt, action = build_policies(config, parts, env, phrase_env, model, reasoner, executor)
    group_size = None if config.algorithm == "ppo" else config.group_size
    rollout = RolloutConfig(
        config.num_envs,
        config.rollout_steps,
        history,
        try_all_questions=config.prompt.estimator != "gae",
        weaning=config.wean is not None,
        records_thoughtless_inputs=config.acts_alone
        and (reasoner.uses_thoughts or bool(config.wean)),
        records_actions=bool(config.action_history),
        group_size=group_size,
    )
    agent = Agent(prompt, reasoner, action, offers_no_thought=config.prompt.estimator == "trust")
    hyperparameters = get_hyperparameters(config)
    collector: Collector
    if phrase_env and on_device:
        collector = DeviceCollector(agent, phrase_env, rollout, executor)
    else:
        make_env = build_env or get_env_builder(config.env, config.env_name, config.env_options)
        make_env = functools.partial(build_worker_env, make_env) if jittable_env else make_env
        limits = int(env.time_limit), history, config.workers, config.worker_timeout
        prompt = HostPolicy(prompt, hyperparameters.prompt, executor)
        action = HostPolicy(action, hyperparameters.action, executor)
        collector = HostCollector(
            agent._replace(prompt_policy=prompt, action_policy=action),
            env,
            rollout,
            WorkerPool(make_env, config.env_name, *limits),
            PhraseViews(reasoner, phrase_env, history) if phrase_env else TextViews(reasoner),
            lambda: client.total_tokens if client else 0,
        )
    estimator = parts.advantage_estimator or ESTIMATORS[config.algorithm]
    estimator = map_over_groups(estimator, group_size) if group_size else estimator
    return Algorithm(collector, hyperparameters, estimator, config.normalize_rewards)


def get_hyperparameters(config: Config) -> Hyperparameters:
    """Returns the options that the compiled programs take as data."""
    prompt, action = (type(c)(**get_values(c)) for c in (config.prompt, config.action))
    counts = max(config.total_iterations, 1), config.wean or 1
    return jax.tree.map(np.float32, Hyperparameters(prompt, action, *counts))  # type: ignore[arg-type]


def is_built_in(config: Config) -> bool:
    return isinstance(config.env, str) and config.env in BUILT_IN
