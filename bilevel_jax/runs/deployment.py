"""`load_agent`: a run's action policy as an object that takes text and returns an action."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bilevel_jax.collectors.host.agent import sample_index
from bilevel_jax.errors import BilevelError
from bilevel_jax.execution.bucketing import stack_rows
from bilevel_jax.parts import NO_PARTS, Parts
from bilevel_jax.policies import language, mlp
from bilevel_jax.policies.policy import View
from bilevel_jax.policy_builder import build_scorer, get_action_template
from bilevel_jax.presets import METHODS
from bilevel_jax.runs.trained import TrainedRun, open_trained_run
from envs_jax import Environment
from envs_jax.common.files import PathLike

CACHE_SIZE = 2**14


class TextAgent:
    """Acts in one episode at a time, and remembers as much of it as the run's policy read.

    Attributes:
      actions: the environment's actions, or None if they change from step to step.
      needs_thoughts: whether the run was evaluated with thoughts, so that `act` needs one.
    """

    def __init__(self, trained: TrainedRun, greedy: bool, seed: int) -> None:
        config, parts, env, model, *_ = experiment = trained.trainer.experiment
        self.actions = tuple(env.actions) if isinstance(env, Environment) else None
        self.needs_thoughts = experiment.reasoner.uses_thoughts and not trained.thoughts_disabled
        is_language = METHODS[config.method].action_policy == "language"
        if parts.action_policy or not (is_language or self.actions is None):
            raise BilevelError(f"The action policy of this run of {config.method} reads no text.")
        template = get_action_template(config, env, None)
        if is_language:
            scorer = build_scorer(config, config.action, model)
            network = language.build_text_network(scorer, template)(config.action)
        else:
            network = mlp.build_embedding_network(model, template)(config.action)
        predict, params = jax.jit(network.predict), trained.state.action.params

        @functools.lru_cache(CACHE_SIZE)
        def compute_logits(view: View) -> np.ndarray:
            prediction = predict(model.base_params, params, stack_rows([network.read(view)]))
            return np.asarray(prediction.logits)[0, : len(view.actions)]

        self._compute_logits, self._greedy = compute_logits, greedy
        self._generator = np.random.default_rng(seed)
        self._history = collections.deque[tuple[str, str]](maxlen=template.action_count)

    def reset(self) -> None:
        """Begins an episode: forgets the earlier observations and actions."""
        self._history.clear()

    def act(
        self, observation: str, actions: Sequence[str] | None = None, *, thought: str | None = None
    ) -> str:
        """Returns one of `actions`, by default the environment's, and adds it to the history."""
        logits = self._score_actions(observation, actions, thought)
        action = list(logits)[
            sample_index(self._generator, np.array([*logits.values()]), self._greedy)
        ]
        self._history.append((observation, action))
        return action

    def compute_probabilities(
        self, observation: str, actions: Sequence[str] | None = None, *, thought: str | None = None
    ) -> dict[str, float]:
        """Returns the probability that `act` samples each action with. The history is unchanged."""
        logits = self._score_actions(observation, actions, thought)
        probabilities = jax.nn.softmax(np.array([*logits.values()]))
        return dict(zip(logits, probabilities.tolist(), strict=True))

    def _score_actions(
        self, observation: str, actions: Sequence[str] | None, thought: str | None
    ) -> dict[str, Any]:
        actions = self.actions if actions is None else actions
        if not isinstance(observation, str):
            raise BilevelError(f"observation must be text, not {observation!r:.200}.")
        actions = actions if isinstance(actions, str | None) else list(actions)
        is_list = isinstance(actions, list) and actions
        if not (is_list and all(isinstance(action, str) for action in actions or ())):
            raise BilevelError(f"actions must list the valid actions' texts, not {actions!r:.200}.")
        if self.needs_thoughts and thought is None:
            raise BilevelError(
                "This run was trained to act on thoughts, so pass `thought`. Pass thought='' to "
                "act without one, or train bilevel without keep_thoughts."
            )
        # Training scores all of a jitted environment's actions together, and masks the invalid.
        candidates = tuple(dict.fromkeys([*(self.actions or ()), *(actions or ())]))
        observations = (*(text for text, _ in self._history), observation)
        past_actions = tuple(action for _, action in self._history)
        view = View(None, observations, thought or "", candidates, past_actions)
        logits = dict(zip(candidates, self._compute_logits(view), strict=True))
        return {action: logits[action] for action in actions or ()}


def load_agent(
    run: PathLike,
    *,
    checkpoint: str | int = "latest",
    greedy: bool = False,
    seed: int = 0,
    env: Any = None,
    parts: Parts = NO_PARTS,
    trust_code: bool = False,
) -> TextAgent:
    """Returns a run's action policy. The arguments are those of `evaluate`."""
    with open_trained_run(run, parts, trust_code, env, seed=seed, checkpoint=checkpoint) as trained:
        return TextAgent(trained, greedy, seed)
