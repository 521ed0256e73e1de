"""Losses of one sample. The learner averages them over a batch."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bilevel_jax.config import PolicyConfig
from bilevel_jax.policies.policy import compute_entropy
from bilevel_jax.types import Metrics, Prediction, Samples

type Loss = Callable[[PolicyConfig, Prediction, Samples], Array]


def compute_ratios(prediction: Prediction, sample: Samples) -> Array:
    """Returns `[J]` the probabilities of `sample.action_indices`, over those in the rollout."""
    log_ratios = jax.nn.log_softmax(prediction.logits) - jax.nn.log_softmax(sample.old.logits)
    return jnp.exp(log_ratios[sample.action_indices])


def compute_ppo_loss(config: PolicyConfig, prediction: Prediction, sample: Samples) -> Array:
    """PPO (Schulman et al., 2017): c_v (V - R)^2 - min(r A, clip(r) A) - c_e H."""
    ratios = compute_ratios(prediction, sample)
    clipped = jnp.clip(ratios, 1 - config.clip, 1 + config.clip)
    surrogate_objective = jnp.minimum(ratios * sample.advantages, clipped * sample.advantages)
    value_loss = config.value_weight * (prediction.value - sample.returns) ** 2
    entropy_bonus = config.entropy_bonus * compute_entropy(prediction.logits)
    return value_loss - surrogate_objective.mean() - entropy_bonus


def compute_kl(teacher_logits: Array, logits: Array) -> Array:
    """Returns KL(teacher || policy), which is also the distillation loss."""
    teacher_log_probabilities = jax.nn.log_softmax(teacher_logits)
    log_ratios = teacher_log_probabilities - jax.nn.log_softmax(logits)
    return jnp.exp(teacher_log_probabilities) @ log_ratios


def compute_sample_metrics(
    loss: Loss, config: PolicyConfig, prediction: Prediction, sample: Samples
) -> Metrics:
    """Returns `loss`, or the KL where the sample is for distillation, and the diagnostics.

    A sample with `reference_logits` also gets the penalty kl_weight * KL(policy || reference).
    """
    value, kl = loss(config, prediction, sample), compute_kl(sample.old.logits, prediction.logits)
    ratios, mask = compute_ratios(prediction, sample), sample.distillation_mask
    metrics = {
        "loss": value if mask is None else jnp.where(mask, kl, value),
        "value_loss": (prediction.value - sample.returns) ** 2,
        "kl": kl,
        "clip_fraction": jnp.mean(jnp.abs(ratios - 1) > config.clip, dtype=jnp.float32),
    }
    if sample.reference_logits is not None:  # Exact, as the candidates are finite.
        metrics["reference_kl"] = compute_kl(prediction.logits, sample.reference_logits)
        metrics["loss"] += config.kl_weight * metrics["reference_kl"]
    return metrics
