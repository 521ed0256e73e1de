"""The records that pass between the layers. T is steps, N environments and B a batch."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bilevel_jax.config import PolicyConfig, PromptConfig

PAD_TOKEN = -1  # Fills the end of a token row. No token has this id.
DEVICE_AXIS = "devices"  # The name of the axis of the local devices.
MASKED_LOGIT = -1e9  # A finite minimum: a row with everything masked gives no NaN.

type PyTree = Any  # Any pytree of arrays.
type Params = Any  # A pytree of a model's parameters.
type Metrics = dict[str, Array]

# A policy's floats are leaves, so that a program takes them as data. Its other fields are static.
for _config_type in (PolicyConfig, PromptConfig):
    _names = [field.name for field in dataclasses.fields(_config_type)]
    _floats = [name for name in _names if isinstance(getattr(_config_type, name), float)]
    jax.tree_util.register_dataclass(_config_type, _floats, sorted({*_names} - {*_floats}))


class Hyperparameters(NamedTuple):
    """The options that are data: changing them compiles nothing. All leaves are `[]` float32."""

    prompt: PromptConfig
    action: PolicyConfig
    total_iterations: Any
    weaning_iterations: Any


class TrainState(NamedTuple):
    """All that changes in training, and the hyperparameters.

    Attributes:
      prompt: the prompt policy's state.
      action: the action policy's state.
      episodes: the collector's record of the N episodes in progress.
      key: the raw data of the random key.
      reward_range: what rewards are normalised by, or None if they are not.
      trust: the evidence about each question, or None for the other prompt objectives.
      update_keys: `[2, ...]` the raw keys for the next update of the action and the prompt policy.
      iteration: `[]` the number of completed iterations.
      hyperparameters: those of the config, unless the caller replaces them.
    """

    prompt: PyTree
    action: PyTree
    episodes: PyTree
    key: Array
    reward_range: PyTree
    trust: PyTree
    update_keys: Array
    iteration: Array
    hyperparameters: Hyperparameters

    @property
    def progress(self) -> Array:
        """The completed fraction of training."""
        return self.iteration / self.hyperparameters.total_iterations


class Prediction(NamedTuple):
    """A policy's `logits` `[B, C]` over its candidates, and its `value` `[B]`."""

    logits: Array
    value: Array


class PolicySteps(NamedTuple):
    """One policy's part of a trajectory. Every leaf has the leading axes `[T, N]`.

    Attributes:
      inputs: what `Policy.read` returned.
      prediction: what the policy predicted.
      action_index: the candidate that was sampled.
      next_value: the value of the next observation, before any reset. Unused at a termination.
      scored_count: how many inputs the step computed, rather than found in the cache.
      token_count: the length of the input.
    """

    inputs: PyTree
    prediction: Prediction
    action_index: Array
    next_value: Array
    scored_count: Array
    token_count: Array


class Trajectory(NamedTuple):
    """A rollout. Every leaf has the leading axes `[T, N]`.

    Attributes:
      prompt: the prompt policy's steps.
      action: the action policy's steps.
      tried_logits: `[T, N, J, C]` the action policy's under each question that was tried: the
        sampled one, or all. With the objective `trust`, the last is that with no thought.
      reward: the environment's reward, normalised or divided by its `reward_scale`.
      success: whether the step solved the task.
      terminated: whether the rules ended the episode.
      truncated: whether the time limit ended it.
      episode_length: the episode's steps, including this one.
      episode_return: the sum of their unscaled rewards.
      prompt_return: minus the sum of the action policy's entropies in them.
      has_thought: whether the action policy's input had a thought.
      thoughtless_inputs: if it learns to act alone, the action policy's inputs with no thought.
      active_mask: with groups, whether the environment's one episode was still in progress. The
        other steps are padding, with no reward and no end.
      observations: with groups, `[T, N, width]` integers that are equal for equal observations.
    """

    prompt: PolicySteps
    action: PolicySteps
    tried_logits: Array
    reward: Array
    success: Array
    terminated: Array
    truncated: Array
    episode_length: Array
    episode_return: Array
    prompt_return: Array
    has_thought: Array
    thoughtless_inputs: PyTree = None
    active_mask: Array | None = None
    observations: Array | None = None

    def get_active_mask(self) -> Array:
        """Returns `[T, N]` the steps that are not padding: without groups, all of them."""
        return jnp.ones_like(self.terminated) if self.active_mask is None else self.active_mask


class Samples(NamedTuple):
    """B inputs to learn from, with the advantages of J actions at each. A loss gets one row of it.

    Attributes:
      inputs: what `Policy.read` returned, with the leading axis B.
      old: the policy's prediction during the rollout.
      action_indices: `[B, J]` the sampled candidate (J = 1), or all candidates.
      advantages: `[B, J]` of each of those.
      returns: `[B]` the value's target.
      distillation_mask: `[B]` where `old` is instead a teacher's prediction, to be imitated.
      active_mask: `[B]` which samples count, if some are padding.
      reference_logits: `[B, C]` the untrained policy's, if there is a KL penalty.
    """

    inputs: PyTree
    old: Prediction
    action_indices: Array
    advantages: Array
    returns: Array
    distillation_mask: Array | None = None
    active_mask: Array | None = None
    reference_logits: Array | None = None
