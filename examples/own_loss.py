"""PPO with a KL penalty instead of clipping: `python examples/own_loss.py`."""

import jax

import bilevel_jax
from bilevel_jax import PolicyConfig, Prediction, Samples

KL_WEIGHT = 0.5


def compute_penalty_loss(config: PolicyConfig, new: Prediction, sample: Samples) -> jax.Array:
    """Returns the loss of one sample. The learner batches and differentiates it."""
    surrogate_objective = (bilevel_jax.compute_ratios(new, sample) * sample.advantages).mean()
    penalty = KL_WEIGHT * bilevel_jax.compute_kl(sample.old.logits, new.logits)
    value_loss = config.value_weight * (new.value - sample.returns) ** 2
    return value_loss + penalty - surrogate_objective


if __name__ == "__main__":
    parts = bilevel_jax.Parts(loss=compute_penalty_loss)
    summary = bilevel_jax.train(bilevel_jax.Config(env="frozen-lake"), parts=parts)
    print(f"The success rate is {summary['success_rate']:.0%}.")
