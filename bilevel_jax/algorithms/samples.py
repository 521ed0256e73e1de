"""Turns a trajectory into each policy's samples.

Inputs are only reshaped, outside the jitted functions, so they may be a ragged batch.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bilevel_jax.algorithms.advantages import (
    AdvantageEstimator,
    Transitions,
    compute_expected_advantages,
    estimate_gae,
)
from bilevel_jax.algorithms.trust import Teacher
from bilevel_jax.config import PolicyConfig, PromptConfig
from bilevel_jax.policies.policy import compute_entropy
from bilevel_jax.types import PolicySteps, PyTree, Samples, Trajectory


def build_action_samples(
    estimator: AdvantageEstimator,
    config: PolicyConfig,
    trajectory: Trajectory,
    teacher: Teacher | None = None,
) -> Samples:
    """Eq. 2: the action policy's reward is the environment's.

    A policy that is to act alone also learns each step without its thought: from `teacher`, or by
    default from itself with the thought. A `teacher` is imitated with its own thought too, or what
    is learned without thoughts would override it. Another thought's input would learn to ignore
    that thought.
    """
    steps, thoughtless_inputs = trajectory.action, trajectory.thoughtless_inputs
    samples = _build_samples(estimator, config, steps, trajectory.reward, trajectory)
    if trajectory.active_mask is not None:  # Groups have no critic, so values get no gradient.
        samples = samples._replace(returns=samples.old.value)
    own_teacher = teacher or Teacher(steps.prediction.logits, trajectory.has_thought)
    students = [] if thoughtless_inputs is None else [(thoughtless_inputs, own_teacher.mask)]
    if teacher is not None:
        assert teacher.is_sampled is not None
        students.append((steps.inputs, teacher.mask & teacher.is_sampled))
    return append_distillation_samples(samples, *_merge_steps((students, own_teacher.logits)))


def append_distillation_samples(
    samples: Samples, students: list[tuple[PyTree, Array]], teacher_logits: Array
) -> Samples:
    """Appends a copy of `samples` for each of `students`, which are inputs and a mask.

    Outside its mask, a copy is an off-policy sample of PPO: its ratio is the importance weight.
    Rewards alone teach a student too slowly.
    """
    if not students:
        return samples

    def concatenate(*leaves: PyTree) -> PyTree:
        return np.concatenate(leaves) if leaves[0].dtype == object else jnp.concatenate(leaves)

    def build_copy(inputs: PyTree, mask: Array) -> Samples:
        logits = jnp.where(mask[:, None], teacher_logits, samples.old.logits)
        old = samples.old._replace(logits=logits)
        return samples._replace(inputs=inputs, old=old, distillation_mask=mask)

    originals = samples._replace(distillation_mask=jnp.zeros(len(teacher_logits), bool))
    return jax.tree.map(concatenate, originals, *(build_copy(*student) for student in students))


def build_prompt_samples(
    config: PromptConfig, trajectory: Trajectory, teacher: Teacher | None = None
) -> Samples:
    """Eq. 1: the prompt policy's reward is minus the action policy's entropy.

    With a `teacher`, it imitates that instead.
    """
    steps, rewards = trajectory.prompt, trajectory.reward
    if config.estimator == "gae":
        if config.reward == "entropy":
            rewards = -compute_entropy(trajectory.action.prediction.logits)
        return _build_samples(estimate_gae, config, steps, rewards, trajectory)
    rewards = -compute_entropy(trajectory.tried_logits)
    inputs, old, rewards, active_mask, teacher = _merge_steps(
        (steps.inputs, steps.prediction, rewards, trajectory.active_mask, teacher)
    )
    probabilities = jax.nn.softmax(old.logits)
    samples = Samples(
        inputs=inputs,
        old=old,
        action_indices=jnp.broadcast_to(jnp.arange(rewards.shape[1]), rewards.shape),
        advantages=jax.vmap(compute_expected_advantages)(probabilities, rewards),
        returns=jnp.sum(probabilities * rewards, axis=1),
        active_mask=active_mask,
    )
    if teacher is None:
        return samples
    masks = {"distillation_mask": teacher.mask, "active_mask": teacher.mask}
    return samples._replace(old=old._replace(logits=teacher.logits), **masks)


def estimate_advantages(
    estimator: AdvantageEstimator,
    config: PolicyConfig,
    steps: PolicySteps,
    rewards: Array,
    trajectory: Trajectory,
) -> Array:
    """Returns `[T, N]` the advantages of one policy's `steps` for `rewards`."""
    ends = trajectory.terminated, trajectory.truncated
    groups = trajectory.active_mask, trajectory.observations
    transitions = Transitions(rewards, steps.prediction.value, steps.next_value, *ends, *groups)
    return jax.jit(estimator)(config, transitions)


def drop_inputs(trajectory: Trajectory) -> Trajectory:
    """Returns the part of a trajectory that a jitted function can take, even if it is ragged."""
    steps = {name: getattr(trajectory, name)._replace(inputs=None) for name in ("prompt", "action")}
    return trajectory._replace(thoughtless_inputs=None, **steps)


def _build_samples(
    estimator: AdvantageEstimator,
    config: PolicyConfig,
    steps: PolicySteps,
    rewards: Array,
    trajectory: Trajectory,
) -> Samples:
    advantages = estimate_advantages(estimator, config, steps, rewards, trajectory)
    per_action = steps.action_index[..., None], advantages[..., None]
    samples = Samples(
        steps.inputs, steps.prediction, *per_action, advantages + steps.prediction.value
    )
    return _merge_steps(samples._replace(active_mask=trajectory.active_mask))


def _merge_steps(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)
