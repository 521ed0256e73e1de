"""Stacks the host's steps into a `Trajectory`."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from bilevel_jax.collectors.host.agent import HostDecision, Output
from bilevel_jax.execution.bucketing import resize_logits, stack_rows
from bilevel_jax.policies.policy import compute_entropy
from bilevel_jax.types import PolicySteps, Prediction, PyTree, Trajectory
from envs_jax.host.pool import HostEpisode


class Transition(NamedTuple):
    """One step of one episode.

    Attributes:
      decision: what the agent chose.
      episode: the episode after the step, before any reset.
      next_decision: the decision at the next observation. Unused at a termination.
      scored_counts: how many inputs the prompt and the action policy computed for the step.
      has_thought: whether the action policy had a thought.
      thoughtless_inputs: if it learns to act alone, its inputs without the thought.
      observation: the observation that the agent acted on; None in a group's padding.
    """

    decision: HostDecision
    episode: HostEpisode
    next_decision: HostDecision
    scored_counts: np.ndarray
    has_thought: bool
    thoughtless_inputs: PyTree
    observation: str | None


def count_scored(*decisions: HostDecision) -> np.ndarray:
    """Returns `[2]` the inputs that the prompt and the action policy computed for `decisions`."""
    counts = [(d.prompt.was_computed, sum(o.was_computed for o in d.tried)) for d in decisions]
    return np.sum([(0, 0), *counts], axis=0)


def build_trajectory(
    transitions: Sequence[Transition],
    prompt_return: np.ndarray,
    reward_scale: float,
    question_count: int,
    ragged: tuple[bool, bool],
    is_grouped: bool,
) -> Trajectory:
    """`prompt_return` `[N]` is that before the first step. `ragged` is of each policy."""
    decisions, episodes, next_decisions, scored_counts, has_thought, thoughtless, texts = zip(
        *transitions, strict=True
    )

    def stack(rows: Sequence[PyTree], is_ragged: bool = False) -> PyTree:
        batch = stack_rows(rows, is_ragged)
        shape = len(rows) // len(prompt_return), len(prompt_return)
        return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), batch)

    def build_steps(
        outputs: list[Output], policy_index: int, width: int, indices: list[int], next_values: list
    ) -> PolicySteps:
        logits = [resize_logits(output.prediction.logits, width) for output in outputs]
        return PolicySteps(
            stack([output.inputs for output in outputs], ragged[policy_index]),
            Prediction(stack(logits), stack([output.prediction.value for output in outputs])),
            stack(indices),
            stack(next_values),
            stack(scored_counts)[..., policy_index],
            stack([output.token_count for output in outputs]),
        )

    def compute_expected_value(decision: HostDecision) -> np.float32:
        values = np.array([output.prediction.value for output in decision.tried])
        logits = np.asarray(decision.prompt.prediction.logits[: len(values)])
        return np.float32(np.average(values, weights=np.exp(logits - logits.max())))

    width = max(len(decision.action.prediction.logits) for decision in decisions)
    prompt = build_steps(
        [decision.prompt for decision in decisions],
        0,
        question_count,
        [decision.question for decision in decisions],
        [decision.prompt.prediction.value for decision in next_decisions],
    )
    action = build_steps(
        [decision.action for decision in decisions],
        1,
        width,
        [decision.candidate_index for decision in decisions],
        list(map(compute_expected_value, next_decisions)),
    )
    tried = [
        np.stack([resize_logits(o.prediction.logits, width) for o in d.tried]) for d in decisions
    ]
    get_outcome = operator.attrgetter("reward", "success", "terminated", "truncated")
    active_mask = stack([text is not None for text in texts])
    outcomes = stack([get_outcome(episode.latest) for episode in episodes])
    reward, success, terminated, truncated = (field * active_mask for field in outcomes)
    text_indices = {text: index for index, text in enumerate(texts)}
    prompt_returns = []
    entropies = np.asarray(compute_entropy(action.prediction.logits))
    for entropy, done in zip(entropies, terminated | truncated, strict=True):
        prompt_returns.append(prompt_return - entropy)
        prompt_return = prompt_returns[-1] * ~done
    return Trajectory(
        prompt=prompt,
        action=action,
        tried_logits=stack(tried),
        reward=reward / reward_scale,
        success=success,
        terminated=terminated,
        truncated=truncated,
        episode_length=stack([len(episode.action_indices) for episode in episodes]),
        episode_return=stack([episode.episode_return for episode in episodes]),
        prompt_return=np.stack(prompt_returns),  # type: ignore[arg-type]
        has_thought=stack(has_thought),
        thoughtless_inputs=None if thoughtless[0] is None else stack(thoughtless, ragged[1]),
        active_mask=active_mask if is_grouped else None,
        observations=stack([text_indices[text] for text in texts])[..., None]
        if is_grouped
        else None,
    )
