"""Builds the prompt policy and the action policy of a resolved config."""

import functools
from collections.abc import Sequence
from typing import Any

import optax

from bilevel_jax.algorithms.learner import Learner
from bilevel_jax.algorithms.losses import compute_ppo_loss
from bilevel_jax.config import (
    Config,
    PolicyConfig,
)
from bilevel_jax.execution.executors import Executor
from bilevel_jax.models.backbone import Model
from bilevel_jax.parts import Parts
from bilevel_jax.policies import language, mlp
from bilevel_jax.policies.bandit import build_ucb_policy
from bilevel_jax.policies.policy import PolicyFactory, build_uniform_policy
from bilevel_jax.policies.template import (
    PromptTemplate,
    build_action_template,
    build_question_template,
)
from bilevel_jax.presets import METHODS
from bilevel_jax.reasoners.reasoner import Reasoner
from bilevel_jax.resolution import has_language_prompt
from bilevel_jax.selection import EnvSpec
from envs_jax import Environment


def get_action_template(
    config: Config, env: EnvSpec, actions: Sequence[str] | None
) -> PromptTemplate:
    """Returns the action policy's template for a resolved config."""
    task = env.task if config.show_task else ""
    return build_action_template(env.action_request, actions, task, config.action_history)


def get_question_template(config: Config, questions: Sequence[str]) -> PromptTemplate:
    """Returns the prompt policy's template for a resolved config."""
    return build_question_template(
        questions, config.history or 0, config.prompt.estimator == "trust"
    )


def build_scorer(
    config: Config, policy: PolicyConfig, model: Model, bias_size: int = 0
) -> language.LanguageScorer:
    options = policy.normalization, config.max_input_tokens, config.terminate_prefixes, bias_size
    return language.LanguageScorer(model.backbone, model.tokenizer, config.lora, *options)


def build_policies(
    config: Config,
    parts: Parts,
    env: EnvSpec,
    phrase_env: Environment | None,
    model: Model,
    reasoner: Reasoner,
    executor: Executor,
) -> tuple[PolicyFactory, PolicyFactory]:
    """The policies read the phrase indices of `phrase_env`, or strings if that is None."""
    method, question_count = METHODS[config.method], len(reasoner.questions)

    def build_learner(network: Any, policy: Any, **options: Any) -> Learner:
        sizes = config.epochs, config.minibatch_size
        return Learner(network, *sizes, executor, has_kl_penalty=policy.kl_weight > 0, **options)

    def build_language_network(
        policy: Any, template: Any, thought_phrases: Any, bias_size: int = 0
    ) -> Any:
        scorer = build_scorer(config, policy, model, bias_size)
        if phrase_env:
            return language.build_phrase_network(scorer, template, phrase_env, thought_phrases)
        return language.build_text_network(scorer, template)

    def build_prompt_policy() -> PolicyFactory:
        if own_policy := parts.prompt_policy:
            return lambda _: own_policy
        if has_language_prompt(config, reasoner):
            template = get_question_template(config, reasoner.questions)
            bias_size = question_count + 1 if config.prompt.estimator == "trust" else 0
            network = build_language_network(config.prompt, template, None, bias_size)
            return build_learner(network, config.prompt)
        if method.prompt_policy == "ucb" and question_count > 1:
            return functools.partial(build_ucb_policy, question_count)
        return lambda _: build_uniform_policy(question_count or 1)

    def build_action_policy() -> PolicyFactory:
        if own_policy := parts.action_policy:
            return lambda _: own_policy
        template = get_action_template(config, env, phrase_env.actions if phrase_env else None)
        if method.action_policy == "language":
            network = build_language_network(config.action, template, reasoner.source.phrases)
        elif phrase_env:
            network = mlp.build_symbolic_network(
                model, phrase_env, reasoner.source.phrases, template.action_count
            )
        else:
            network = mlp.build_embedding_network(model, template)
        optimizer = parts.optimizer
        if parts.schedule:
            optimizer = optax.adam(parts.schedule, eps=float(config.action.adam_epsilon))
        loss = parts.loss or compute_ppo_loss
        return build_learner(network, config.action, loss=loss, optimizer=optimizer)

    return build_prompt_policy(), build_action_policy()
