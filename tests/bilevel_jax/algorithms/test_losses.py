import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bilevel_jax import PolicyConfig, Prediction, Samples, compute_ppo_loss
from bilevel_jax.algorithms.losses import compute_sample_metrics
from bilevel_jax.types import MASKED_LOGIT

compute_metrics = jax.jit(compute_sample_metrics, static_argnums=0)


def test_the_ppo_loss_equals_its_formula():
    config = PolicyConfig(clip=0.2, value_weight=0.5, entropy_bonus=0.1)
    old = Prediction(np.log([0.5, 0.5]), 0.0)
    new = Prediction(np.log([0.75, 0.25]), 1.0)
    sample = Samples(None, old, jnp.array([0, 1]), jnp.array([2.0, 4.0]), returns=3.0)
    objective = (1.2 * 2 + 0.5 * 4) / 2  # A ratio of 1.5 is clipped; one of 0.5 is the lower bound.
    entropy = -0.75 * np.log(0.75) - 0.25 * np.log(0.25)
    expected = {
        "loss": 0.5 * 4 - objective - 0.1 * entropy,
        "value_loss": 4,
        "kl": 0.5 * np.log(0.5 / 0.75) + 0.5 * np.log(0.5 / 0.25),
        "clip_fraction": 1,
    }
    metrics = compute_metrics(compute_ppo_loss, config, new, sample)
    assert metrics == pytest.approx(expected, abs=1e-6)


def test_the_loss_of_a_distillation_sample_is_the_kl_from_its_teacher():
    teacher = Prediction(jnp.array([0, 0, 0, MASKED_LOGIT]), 0.0)
    sample = Samples(None, teacher, jnp.array([0]), jnp.ones(1), 0.0, distillation_mask=True)
    student = Prediction(jnp.zeros(4), 9.0)
    metrics = compute_metrics(compute_ppo_loss, PolicyConfig(), student, sample)
    assert float(metrics["loss"]) == pytest.approx(np.log(4 / 3))
