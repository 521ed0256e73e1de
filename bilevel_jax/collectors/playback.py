"""Plays single episodes of a jitted environment, and converts their steps to text."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bilevel_jax.collectors.agent import DeviceAgent, Episodes, select_levels, step_episodes
from bilevel_jax.collectors.collector import ActingMode, Step
from bilevel_jax.execution.parallel import ReplicatedFunction
from bilevel_jax.reasoners.reasoner import Reasoner
from bilevel_jax.types import Params, PyTree, TrainState
from envs_jax import Environment, join_phrases

STEPS_PER_CALL = 32  # Those past the episode's end score nothing.


class EpisodePlayer:
    def __init__(
        self,
        bind_agent: Callable[[Params, TrainState], DeviceAgent],
        start_episodes: Callable[..., Episodes],
        env: Environment,
        reasoner: Reasoner,
    ) -> None:
        self._bind_agent, self._env, self._reasoner = bind_agent, env, reasoner
        self._start = ReplicatedFunction(
            lambda key, mode: start_episodes(
                key, 1, levels=select_levels(env, key, mode, jnp.arange(1))
            )
        )
        self._init_caches = ReplicatedFunction(lambda *params: bind_agent(*params).init_caches())
        self._advance = ReplicatedFunction(self._run_steps)

    def play(
        self, keys: Iterable[Array], base_params: Params, state: TrainState, mode: ActingMode
    ) -> Iterator[tuple[list[Step], list[Any]]]:
        """See `Collector.play_episodes`."""
        env, params = self._env, (base_params, state)
        caches = self._init_caches(*params)
        questions = dict(enumerate(() if mode.thoughts_disabled else self._reasoner.questions))
        for start_key, key in map(jax.random.split, keys):
            episodes = self._start(start_key, mode.to_arrays())
            steps, grids, done = list[Step](), [], False
            while not done:
                if not (row := len(steps) % STEPS_PER_CALL):
                    arguments = np.int32(len(steps)), mode.to_arrays(), (caches, episodes)
                    (caches, episodes), outputs = self._advance(key, params, *arguments)
                    outputs = jax.device_get(outputs)
                before, after, decision, probabilities, timestep = jax.tree.map(
                    operator.itemgetter((row, 0)), outputs
                )
                grids.append(env.draw(before.state.world))
                steps.append(
                    Step(
                        grid=env.render(before.state),
                        observation=join_phrases(env.phrases, before.observation_history[-1]),
                        question=questions.get(int(decision.prompt.candidate), ""),
                        thought=join_phrases(self._reasoner.source.phrases, decision.thought),
                        action=env.actions[decision.action.candidate],
                        probability=float(probabilities[decision.action.candidate]),
                        reward=float(timestep.reward),
                        terminated=bool(timestep.terminated),
                        success=bool(timestep.success),
                    )
                )
                done = timestep.done
            yield steps, [*grids, env.draw(after.state.world)]

    def _run_steps(
        self, key: Array, params: PyTree, first_step: Array, mode: ActingMode, carry: PyTree
    ) -> PyTree:
        agent = self._bind_agent(*params)

        def step(carry: PyTree, index: Array) -> PyTree:
            (caches, episodes), active = carry
            decide_key, step_key = jax.random.split(jax.random.fold_in(key, index))
            decision, caches = agent.decide(decide_key, caches, episodes, active, mode)
            stepped, timestep = step_episodes(self._env, step_key, episodes, decision.action)
            probabilities = jax.nn.softmax(decision.action.prediction.logits)
            outputs = episodes, stepped, decision, probabilities, timestep
            return ((caches, stepped), active & ~timestep.done), outputs

        indices = first_step + jnp.arange(STEPS_PER_CALL)
        (carry, _), outputs = jax.lax.scan(step, (carry, jnp.ones(1, bool)), indices)
        return carry, outputs
