"""Trains any differentiable network by minibatch gradient descent. It knows no environment."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from bilevel_jax.algorithms.advantages import normalize_advantages
from bilevel_jax.algorithms.losses import Loss, compute_ppo_loss, compute_sample_metrics
from bilevel_jax.config import PolicyConfig
from bilevel_jax.execution.bucketing import group_by_shape, resize_logits, scan_on_host, stack_rows
from bilevel_jax.execution.deduplication import take_rows
from bilevel_jax.execution.executors import Executor
from bilevel_jax.execution.parallel import ReplicatedFunction
from bilevel_jax.policies.policy import Network, NetworkFactory, Policy, get_chunk_plan
from bilevel_jax.types import Metrics, Params, PyTree, Samples


class LearnerState(NamedTuple):
    params: Params
    optimizer_state: PyTree


class Learner:
    """A `PolicyFactory`: its policies predict with a network, and minimise `loss`.

    `optimizer` replaces Adam, after the gradient's clipping. With `has_kl_penalty`, each update
    also computes the untrained network's predictions.
    """

    def __init__(
        self,
        build_network: NetworkFactory,
        epochs: int,
        minibatch_size: int | None = None,
        executor: Executor | None = None,
        loss: Loss = compute_ppo_loss,
        optimizer: optax.GradientTransformation | None = None,
        has_kl_penalty: bool = False,
    ) -> None:
        self._build_network, self._loss = build_network, loss
        self._executor = executor or Executor()
        self._epochs, self._minibatch_size = epochs, minibatch_size
        self._optimizer, self._has_kl_penalty = optimizer, has_kl_penalty
        self._compute_bucket_gradient = ReplicatedFunction(self.compute_gradient)
        self._predict_bucket_reference = ReplicatedFunction(self._predict_reference)
        self._apply_gradient_step = jax.jit(functools.partial(_apply_gradient_step, optimizer))

    def __call__(self, config: PolicyConfig) -> Policy:
        network = self._build_network(config)

        def init(key: Array, base_params: Params) -> LearnerState:
            params = network.init(key, base_params)
            return LearnerState(params, _build_optimizer(self._optimizer, config).init(params))

        return Policy(
            init,
            network.read,
            lambda base_params, state, inputs: network.predict(base_params, state.params, inputs),
            functools.partial(self._update, config, network.ragged),
            *network[3:],
        )

    def compute_gradient(
        self, config: PolicyConfig, base_params: Params, params: Params, samples: Samples
    ) -> tuple[Metrics, Params]:
        """Returns the mean loss, with diagnostics, and its gradient. Padding counts as 0."""
        network = self._build_network(config)
        return self._executor.compute_gradient(
            functools.partial(network.predict, base_params),
            functools.partial(compute_sample_metrics, self._loss, config),
            params,
            samples.inputs,
            samples._replace(inputs=None),
            get_chunk_plan(network, samples.inputs),
            samples.active_mask,
        )

    def _update(
        self,
        config: PolicyConfig,
        ragged: bool,
        key: Array,
        base_params: Params,
        state: LearnerState,
        samples: Samples,
    ) -> tuple[LearnerState, Metrics]:
        mask, size = samples.active_mask, len(samples.advantages)
        advantages = normalize_advantages(samples.advantages, config.advantage_floor, mask)
        samples = samples._replace(advantages=advantages)
        if self._has_kl_penalty:
            predict = self._predict_ragged_reference if ragged else self._predict_reference
            samples = samples._replace(reference_logits=predict(config, base_params, samples))
        compute_gradient = self._compute_ragged_gradient if ragged else self.compute_gradient

        def step(state: LearnerState, indices: Array) -> tuple[LearnerState, Metrics]:
            minibatch = take_rows(samples, indices) if self._minibatch_size else samples
            metrics, gradient = compute_gradient(config, base_params, state.params, minibatch)
            if mask is not None:  # The means are over the active samples.
                counts = {"distinct_inputs": metrics["distinct_inputs"]}
                metrics, gradient = optax.tree.scale(size / mask.sum().clip(1), (metrics, gradient))
                metrics |= counts
            state, norm = self._apply_gradient_step(config, state, gradient)
            return state, metrics | {"gradient_norm": norm}

        orders = jnp.tile(jnp.arange(size), (self._epochs, 1))
        if self._minibatch_size:
            orders = jax.random.permutation(key, orders, axis=1, independent=True)
        scan: Any = scan_on_host if ragged else jax.lax.scan
        state, metrics = scan(step, state, orders.reshape(-1, self._minibatch_size or size))
        # One reduction rounds both variances alike, which matters if the returns barely differ.
        targets = jnp.stack([samples.returns - samples.old.value, samples.returns])
        residual, total = targets.var(1, where=mask)
        return state, jax.tree.map(jnp.mean, metrics) | {"explained_variance": 1 - residual / total}

    def _predict_reference(
        self, config: PolicyConfig, base_params: Params, samples: Samples
    ) -> Array:
        """Returns the logits of new params. A new adapter has no effect, whatever its key."""
        network, mask = self._build_network(config), samples.active_mask
        params = network.init(jax.random.key(0), base_params)
        mask = jnp.ones(len(samples.returns), bool) if mask is None else mask
        predict = functools.partial(network.predict, base_params, params)
        plan = get_chunk_plan(network, samples.inputs)
        return self._executor.apply(predict, samples.inputs, mask, None, plan)[0].logits

    def _predict_ragged_reference(
        self, config: PolicyConfig, base_params: Params, samples: Samples
    ) -> Any:
        logits = np.zeros(samples.old.logits.shape, np.float32)
        for indices, bucket in _split_into_buckets(samples):
            bucket_logits = self._predict_bucket_reference(config, base_params, bucket)
            logits[indices] = resize_logits(bucket_logits, logits.shape[1])[: len(indices)]
        return logits

    def _compute_ragged_gradient(
        self, config: PolicyConfig, base_params: Params, params: Params, samples: Samples
    ) -> tuple[Metrics, Params]:
        results = [
            self._compute_bucket_gradient(config, base_params, params, bucket)
            for _, bucket in _split_into_buckets(samples)
        ]
        return jax.tree.map(lambda first, *rest: sum(rest, first), *results)


def ppo_policy(
    network: Network, config: PolicyConfig, epochs: int, minibatch_size: int | None = None
) -> Policy:
    """Returns the policy that predicts with `network` and learns by PPO, for use in `Parts`."""
    has_kl_penalty = config.kl_weight > 0
    return Learner(lambda _: network, epochs, minibatch_size, has_kl_penalty=has_kl_penalty)(config)


def _split_into_buckets(samples: Samples) -> Iterator[tuple[list[int], Samples]]:
    """Yields each shape's rows, padded to the batch's size so that its program is reused."""
    size = len(samples.inputs)
    if samples.distillation_mask is None:  # The warm start then shares the programs.
        samples = samples._replace(distillation_mask=jnp.zeros(size, bool))
    samples = jax.device_get(samples)
    for indices in group_by_shape(samples.inputs):
        bucket = take_rows(samples, np.resize(indices, size))
        inputs, mask = stack_rows(bucket.inputs), np.arange(size) < len(indices)
        resize = functools.partial(resize_logits, width=inputs.valid.shape[1])
        yield (
            indices,
            bucket._replace(
                inputs=inputs,
                old=bucket.old._replace(logits=resize(bucket.old.logits)),
                active_mask=mask if bucket.active_mask is None else mask & bucket.active_mask,
                reference_logits=jax.tree.map(resize, bucket.reference_logits),
            ),
        )


def _build_optimizer(
    optimizer: optax.GradientTransformation | None, config: PolicyConfig
) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(config.max_gradient_norm),
        optimizer or optax.adam(config.learning_rate, eps=config.adam_epsilon),
    )


def _apply_gradient_step(
    optimizer: optax.GradientTransformation | None,
    config: PolicyConfig,
    state: LearnerState,
    gradient: Params,
) -> tuple[LearnerState, Array]:
    update = _build_optimizer(optimizer, config).update
    updates, optimizer_state = update(gradient, state.optimizer_state, state.params)
    params = optax.apply_updates(state.params, updates)
    return LearnerState(params, optimizer_state), optax.tree.norm(gradient)
