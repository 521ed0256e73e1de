"""A policy is a record of pure functions with its own state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bilevel_jax.config import PolicyConfig
from bilevel_jax.execution.chunking import ChunkPlan
from bilevel_jax.types import Metrics, Params, Prediction, PyTree, Samples


class View(NamedTuple):
    """What a policy may read of one environment at one step.

    With a Gymnasium environment or an LLM's thoughts it holds strings, and otherwise arrays.

    Attributes:
      state: the `envs_jax.State`, or None with strings.
      observation_history: `[history + 1, slots]` phrase indices or a tuple of strings: the
        episode's latest observations, the current one last.
      thought: `[slots]` indices into the thought source's phrases, or a string. None for a prompt
        policy.
      actions: with strings, the valid actions, which are the first candidates.
      action_history: `[history]` the indices of the actions that followed the earlier observations,
        `BLANK` before the first; or a tuple of their strings.
    """

    state: Any
    observation_history: Any
    thought: Any
    actions: tuple[str, ...] = ()
    action_history: Any = ()


def _count_no_tokens(inputs: PyTree) -> Any:
    return np.int32(0)


class Policy(NamedTuple):
    """A prompt policy, whose candidates are the questions, or an action policy.

    A policy is free to ignore `base_params`. `state` is any pytree of arrays, and is checkpointed.

    Attributes:
      init: `(key, base_params) -> state`.
      read: `view -> inputs`, for one view. Equal inputs are predicted once.
      predict: `(base_params, state, inputs) -> prediction` on a batch, with independent rows.
      update: `(key, base_params, state, samples) -> (state, scalar metrics)`.
      chunk_size: the most inputs that `predict` gets at once, or a batch's `ChunkPlan`.
      count_tokens: `inputs -> []` the length of one input, for the metrics.
      ragged: whether inputs differ in shape, which needs views of strings. For `ppo_policy` they
        then need a field `valid` `[C]`, the mask of the candidates.
    """

    init: Callable[[Array, Params], PyTree]
    read: Callable[[View], PyTree]
    predict: Callable[[Params, PyTree, PyTree], Prediction]
    update: Callable[[Array, Params, PyTree, Samples], tuple[PyTree, Metrics]]
    chunk_size: int | Callable[[PyTree], ChunkPlan] = 1024
    count_tokens: Callable[[PyTree], Any] = _count_no_tokens
    ragged: bool = False


class Network(NamedTuple):
    """A differentiable `Policy` without `update`, whose state is only its params."""

    init: Callable[[Array, Params], Params]
    read: Callable[[View], PyTree]
    predict: Callable[[Params, Params, PyTree], Prediction]
    chunk_size: int | Callable[[PyTree], ChunkPlan] = 1024
    count_tokens: Callable[[PyTree], Any] = _count_no_tokens
    ragged: bool = False


# These are called inside `jit` too, with a config whose floats are traced.
type PolicyFactory = Callable[[PolicyConfig], Policy]
type NetworkFactory = Callable[[PolicyConfig], Network]


def get_chunk_plan(policy: Policy | Network, inputs: PyTree) -> ChunkPlan:
    size = policy.chunk_size
    return size(inputs) if callable(size) else ChunkPlan(size)


def build_uniform_policy(candidate_count: int) -> Policy:
    """Returns the policy that samples all candidates equally, and learns nothing."""
    return Policy(
        init=lambda key, base_params: (),
        read=lambda view: np.int32(0),
        predict=lambda base_params, state, inputs: Prediction(
            jnp.zeros((len(inputs), candidate_count)), jnp.zeros(len(inputs))
        ),
        update=lambda key, base_params, state, samples: (state, {}),
    )


@jax.jit
def compute_entropy(logits: Array) -> Array:
    """Returns the entropy, in nats, along the last axis."""
    return -jnp.sum(jax.nn.softmax(logits) * jax.nn.log_softmax(logits), axis=-1)
