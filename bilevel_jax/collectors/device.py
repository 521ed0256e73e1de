"""The collector for jitted environments. See `Collector` for its methods."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bilevel_jax.collectors import expert
from bilevel_jax.collectors.agent import (
    Choice,
    DeviceAgent,
    Episodes,
    select_levels,
    start_episodes,
    step_episodes,
)
from bilevel_jax.collectors.collector import (
    ActingMode,
    Agent,
    Demonstrations,
    EpisodeTotals,
    RolloutConfig,
    Step,
)
from bilevel_jax.collectors.playback import EpisodePlayer
from bilevel_jax.execution.executors import Executor
from bilevel_jax.policies.policy import Policy
from bilevel_jax.types import Metrics, Params, PolicySteps, PyTree, TrainState, Trajectory
from envs_jax import BLANK, Environment

EVALUATION_BATCH_SIZE = 200


class DeviceCollector:
    jittable = True

    def __init__(
        self, agent: Agent, env: Environment, config: RolloutConfig, executor: Executor
    ) -> None:
        self.agent, self.situations, self._env, self.config = agent, env.situations, env, config
        self._bind = functools.partial(DeviceAgent, agent, env, config, executor)
        self._start = functools.partial(start_episodes, agent, env, config)
        self._player = EpisodePlayer(self._bind, self._start, env, agent.reasoner)

    def init_episodes(self, key: Array) -> Episodes:
        return self._start(key, self.config.num_envs)

    def collect(
        self, key: Array, base_params: Params, state: TrainState
    ) -> tuple[Trajectory, PyTree]:
        agent, config = self._bind(base_params, state), self.config
        count, pass_count = config.num_envs, config.step_count + 1
        weaned_share = state.iteration / state.hyperparameters.weaning_iterations
        options = config.try_all_questions, weaned_share if config.weaning else None

        # A step needs the next observation's value, and at a time limit that observation is never
        # acted on. So each pass also decides for those, and there is one more pass than steps.
        # The model is then traced once, which halves the compile time.
        def step(carry: PyTree, key: Array) -> tuple[PyTree, PyTree]:
            episodes, active, previous, was_truncated, caches = carry
            decide_key, step_key, reset_key = jax.random.split(key, 3)
            both = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), episodes, previous)
            mask = jnp.concatenate([active, was_truncated])
            decisions, caches = agent.decide(decide_key, caches, both, mask, ActingMode(), *options)
            decision = jax.tree.map(lambda leaf: leaf[:count], decisions)
            next_value_indices = jnp.arange(count) + count * was_truncated
            lookahead = (
                (values[next_value_indices], choice.scored_count.reshape(2, count).sum(axis=0))
                for values, choice in (
                    (decisions.prompt.prediction.value, decisions.prompt),
                    (decisions.expected_value, decisions.action),
                )
            )
            stepped, timestep = step_episodes(self._env, step_key, episodes, decision.action)
            events = ("reward", "terminated", "truncated", "success")
            timestep = timestep._replace(**{k: getattr(timestep, k) * active for k in events})
            select = functools.partial(jax.vmap(jnp.where), timestep.done)
            restarted = jax.tree.map(select, self._start(reset_key, count), stepped)
            outputs = episodes, active, decision, timestep, stepped.prompt_return
            active = active & ~timestep.done if config.group_size else active
            carry = restarted, active, stepped, timestep.truncated, caches
            return carry, (outputs, tuple(lookahead))

        first, active = state.episodes, jnp.ones(count, bool)
        if config.group_size:
            start_key, key = jax.random.split(key)
            first = self._start(start_key, count, config.group_size)
        carry = first, active, first, ~active, agent.init_caches()
        _, (passes, lookahead) = jax.lax.scan(step, carry, jax.random.split(key, pass_count))
        episodes, active, decision, timestep, prompt_return = jax.tree.map(lambda x: x[:-1], passes)
        blank = jnp.full_like(decision.thought, BLANK)
        view = episodes.build_view(blank)
        read_steps = jax.vmap(jax.vmap(agent.action_policy.read))
        trajectory = Trajectory(
            prompt=_build_steps(agent.prompt_policy, decision.prompt, *lookahead[0]),
            action=_build_steps(agent.action_policy, decision.action, *lookahead[1]),
            tried_logits=decision.tried_logits,
            reward=timestep.reward / self._env.reward_scale,
            success=timestep.success,
            terminated=timestep.terminated,
            truncated=timestep.truncated,
            episode_length=timestep.episode_length,
            episode_return=timestep.episode_return,
            prompt_return=prompt_return,
            has_thought=jnp.any(decision.thought != blank, axis=-1),
            thoughtless_inputs=read_steps(view) if config.records_thoughtless_inputs else None,
            active_mask=active if config.group_size else None,
            observations=episodes.observation_history[:, :, -1] if config.group_size else None,
        )
        return trajectory, jax.tree.map(lambda leaf: leaf[-1], passes[0])

    def get_host_metrics(self) -> Metrics:
        return {}

    def init_caches(self, base_params: Params, state: TrainState) -> PyTree:
        return self._bind(base_params, state).init_caches()

    def run_episodes(
        self,
        key: Array,
        base_params: Params,
        state: TrainState,
        count: Any,
        mode: ActingMode,
        caches: PyTree,
    ) -> tuple[EpisodeTotals, PyTree]:
        agent, env, size = self._bind(base_params, state), self._env, EVALUATION_BATCH_SIZE

        def step(carry: PyTree) -> PyTree:
            key, episodes, active, solved, (caches, totals) = carry
            key, decide_key, step_key = jax.random.split(key, 3)
            decision, caches = agent.decide(decide_key, caches, episodes, active, mode)
            prompt, action = decision.prompt, decision.action
            situation = jax.vmap(env.situation)(episodes.state.world) if env.situations else 0
            episodes, timestep = step_episodes(env, step_key, episodes, action)
            checksum = prompt.prediction.logits.sum(axis=1) + action.prediction.logits.sum(axis=1)
            totals = EpisodeTotals(
                totals.success_count + jnp.sum(active & timestep.success & ~solved),
                totals.reward_sum + jnp.sum(timestep.reward, where=active),
                totals.question_counts.at[situation, prompt.candidate].add(active),
                totals.scored_count + jnp.sum(prompt.scored_count + action.scored_count),
                totals.has_nan | jnp.any(active & jnp.isnan(checksum + timestep.reward)),
            )
            active, solved = active & ~timestep.done, solved | timestep.success
            return key, episodes, active, solved, (caches, totals)

        def run_batch(index: Array, accumulators: PyTree) -> PyTree:
            start_key, play_key = jax.random.split(jax.random.fold_in(key, index))
            numbers = index * size + jnp.arange(size)
            episodes = self._start(start_key, size, levels=select_levels(env, key, mode, numbers))
            carry = play_key, episodes, numbers < count, jnp.zeros(size, bool), accumulators
            return jax.lax.while_loop(lambda carry: carry[2].any(), step, carry)[-1]

        shape = len(env.situations) or 1, self.agent.choice_count
        zero = jnp.int32(0)
        totals = EpisodeTotals(zero, jnp.float32(0), jnp.zeros(shape, jnp.int32), zero, jnp.bool(0))
        caches, totals = jax.lax.fori_loop(0, -(-count // size), run_batch, (caches, totals))
        return totals, caches

    def play_episodes(
        self, keys: Iterable[Array], base_params: Params, state: TrainState, mode: ActingMode
    ) -> Iterator[tuple[list[Step], list[Any]]]:
        return self._player.play(keys, base_params, state, mode)

    def compute_reference_returns(self) -> tuple[float, float]:
        return expert.compute_reference_returns(self._env)

    def collect_demonstrations(
        self, key: Array, base_params: Params, state: TrainState, count: int
    ) -> Demonstrations:
        read = self.agent.action_policy(state.hyperparameters.action).read
        return expert.collect_demonstrations(self._env, self.agent, self.config, read, key, count)

    def close(self) -> None:
        pass


def _build_steps(policy: Policy, choice: Choice, values: Array, scored_count: Array) -> PolicySteps:
    """`values` and `scored_count` are `[T + 1, N]`. The extra pass counts for the last step."""
    token_count = jax.vmap(jax.vmap(policy.count_tokens))(choice.inputs)
    scored_count = scored_count[:-1].at[-1].add(scored_count[-1])
    return PolicySteps(*choice[:3], values[1:], scored_count, token_count)
