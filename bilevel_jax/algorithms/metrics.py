"""The metrics of a rollout."""

import jax
import jax.numpy as jnp

from bilevel_jax.algorithms.samples import drop_inputs
from bilevel_jax.policies.policy import compute_entropy
from bilevel_jax.types import Metrics, Trajectory


def compute_rollout_metrics(trajectory: Trajectory) -> Metrics:
    return _compute_metrics(drop_inputs(trajectory))


@jax.jit
def _compute_metrics(trajectory: Trajectory) -> Metrics:
    done = trajectory.terminated | trajectory.truncated
    mask = trajectory.get_active_mask()
    probabilities = jax.nn.softmax(trajectory.prompt.prediction.logits)
    metrics = {
        "steps_taken": mask.sum(),
        "episodes_started": jnp.sum(mask & (trajectory.episode_length == 1)),
        "episodes_finished": done.sum(),
        "question_probabilities": probabilities.mean((0, 1), where=mask[..., None]),
        "action_return": trajectory.episode_return.mean(where=done),
        "prompt_return": trajectory.prompt_return.mean(where=done),
    }
    for name, steps in (("action", trajectory.action), ("prompt", trajectory.prompt)):
        metrics[f"{name}_entropy"] = compute_entropy(steps.prediction.logits).mean(where=mask)
        metrics[f"{name}_scored_inputs"] = steps.scored_count.sum()
        metrics[f"{name}_input_tokens"] = steps.token_count.mean(where=mask)
    return metrics
