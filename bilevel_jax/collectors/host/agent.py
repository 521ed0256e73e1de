"""One step of Bilevel-LLM in worker processes: ask, think, act."""

import itertools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bilevel_jax.collectors.agent import SAMPLING
from bilevel_jax.collectors.collector import ActingMode, Agent
from bilevel_jax.collectors.host.views import TextViews
from bilevel_jax.errors import NonFiniteError
from bilevel_jax.policies.policy import View
from bilevel_jax.types import Params, Prediction, PyTree, TrainState
from envs_jax.host.pool import HostEpisode


class Output(NamedTuple):
    """What a policy read and predicted for one view."""

    inputs: PyTree
    token_count: int
    prediction: Prediction
    was_computed: bool


class HostDecision(NamedTuple):
    """One step of one episode.

    Attributes:
      prompt: the prompt policy's output.
      question: the question that it sampled.
      view: what the action policy could read, with that question's thought.
      action: its output.
      candidate_index: the candidate that it sampled.
      action_index: the same action's index among the valid ones.
      tried: its output under each question tried: the sampled one, or all.
    """

    prompt: Output
    question: int
    view: View
    action: Output
    candidate_index: int
    action_index: int
    tried: list[Output]


class HostAgent:
    """An agent with fixed params, which caches its predictions.

    Attributes:
      scored_count: how many inputs the policies have computed.
      model_seconds: the time that this took.
    """

    def __init__(
        self,
        agent: Agent,
        views: TextViews,
        base_params: Params,
        state: TrainState,
        generator: np.random.Generator,
        mode: ActingMode = SAMPLING,
        caches: dict[str, dict[Any, Prediction]] | None = None,
    ) -> None:
        self._agent, self._views, self._generator = agent, views, generator
        self._base_params, self._state, self._progress = base_params, state, float(state.progress)
        self._thoughts_disabled, self._greedy = bool(mode.thoughts_disabled), bool(mode.greedy)
        self._caches = {} if caches is None else caches
        self._choice_noise: dict[tuple[int, int], np.ndarray] = {}  # By seed and slot.
        self.scored_count, self.model_seconds = 0, 0.0

    def decide(
        self,
        episodes: Sequence[HostEpisode],
        try_all: bool = False,
        withhold_probability: float = 0,
        slots: Sequence[int] | None = None,
    ) -> list[HostDecision]:
        """Lines 4 to 6 of Algorithm 1. `slots` tell episodes with the same seed apart."""
        generator, question_count = self._generator, self._agent.choice_count
        no_thought_choice = question_count - 1 if self._agent.offers_no_thought else None
        views = list(map(self._views.build_view, episodes))
        if not self._thoughts_disabled:
            prompts = self.predict("prompt", views)
        else:
            uniform: Any = np.zeros(question_count, np.float32), np.float32(0)
            prompts = [Output(np.int32(0), 0, Prediction(*uniform), False)] * len(views)
        questions = []
        names = list(
            zip((e.start.seed for e in episodes), slots or itertools.repeat(0), strict=False)
        )
        for name, prompt in zip(names, prompts, strict=True):
            logits = prompt.prediction.logits[:question_count]
            if no_thought_choice is None:
                questions.append(sample_index(generator, logits, self._greedy))
            elif generator.random() < withhold_probability:
                questions.append(no_thought_choice)
            else:
                if name not in self._choice_noise:
                    self._choice_noise[name] = generator.gumbel(size=question_count)
                noise = 0 if self._greedy else self._choice_noise[name]
                questions.append(sample_index(generator, logits + noise, greedy=True))

        try_count = question_count if try_all else 1
        rows = np.repeat(range(len(episodes)), try_count).tolist()
        tried = itertools.cycle(range(try_count)) if try_all else questions
        requests = list(zip([episodes[row] for row in rows], tried, strict=False))
        blank = self._views.blank_thought
        thoughts = [blank] * len(rows)
        if self._agent.reasoner.uses_thoughts and not self._thoughts_disabled:
            thoughts = self._views.think_or_skip(requests, self._progress, no_thought_choice)
        if no_thought_choice is None:  # Otherwise the thoughts that are tried stay, as teachers.
            thoughts = [
                t if generator.random() >= withhold_probability else blank for t in thoughts
            ]
        views = [views[row]._replace(thought=t) for row, t in zip(rows, thoughts, strict=True)]
        actions = self.predict("action", views)

        decisions = []
        for row, (episode, question) in enumerate(zip(episodes, questions, strict=True)):
            first, candidates = row * try_count, self._views.list_candidates(episode)
            sampled = first + question * try_all
            index = sample_index(
                generator, actions[sampled].prediction.logits[candidates], self._greedy
            )
            if names[row] in self._choice_noise:
                scores = np.asarray(actions[sampled].prediction.logits)
                if generator.random() * np.exp(scores - scores.max()).sum() > 1:
                    del self._choice_noise[names[row]]
            choice = actions[sampled], int(candidates[index]), index
            outputs = actions[first : first + try_count]
            decisions.append(HostDecision(prompts[row], question, views[sampled], *choice, outputs))
        return decisions

    def predict(self, name: str, views: Sequence[View]) -> list[Output]:
        """Returns the outputs of the policy `name`, which is `prompt` or `action`."""
        start_time, state = time.perf_counter(), self._state
        cache = self._caches.setdefault(name, {})
        policy = getattr(self._agent, f"{name}_policy")
        reads = list(map(policy.read, views))
        keys = [tuple(np.asarray(x).tobytes() for x in jax.tree.leaves(r[0])) for r in reads]
        missing = {key: row for row, key in enumerate(keys) if key not in cache}
        arguments = getattr(state.hyperparameters, name), self._base_params, getattr(state, name)
        predictions = policy.predict_rows(*arguments, [reads[row][0] for row in missing.values()])
        cache.update(zip(missing, predictions, strict=True))
        self.scored_count += len(missing)
        self.model_seconds += time.perf_counter() - start_time
        return [
            Output(reads[row][0], reads[row][1], cache[key], missing.get(key) == row)
            for row, key in enumerate(keys)
        ]


def sample_index(generator: np.random.Generator, logits: Any, greedy: bool = False) -> int:
    noisy_logits = logits if greedy else logits + generator.gumbel(size=np.shape(logits))
    if np.isnan(noisy_logits).any():
        raise NonFiniteError("A policy's scores are not finite.")
    return int(noisy_logits.argmax())
