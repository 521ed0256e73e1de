"""One step of Bilevel-LLM in many jitted environments: ask, think, act.

Training, evaluation and play all step through here.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bilevel_jax.collectors.collector import ActingMode, Agent, RolloutConfig
from bilevel_jax.execution.deduplication import take_rows
from bilevel_jax.execution.executors import Executor
from bilevel_jax.policies.policy import Policy, View, compute_entropy, get_chunk_plan
from bilevel_jax.types import Params, Prediction, PyTree, TrainState
from envs_jax import BLANK, Environment, State, TimeStep
from envs_jax.environment import SPLITS

# A large cache takes time to clear, so only an environment with many observations gets one.
SMALL_CACHE_SLOTS, LARGE_CACHE_SLOTS, MANY_OBSERVATIONS = 2**14, 2**17, 2**12
SAMPLING = ActingMode()


class Episodes(NamedTuple):
    """N episodes in progress.

    Attributes:
      state: each environment's state.
      observation_history: `[N, history + 1, slots]` the latest ones, `BLANK` before the first.
      prompt_return: `[N]` minus the sum of the action policy's entropies.
      action_history: `[N, history or 0]` the actions between those observations.
      choice_noise: `[N, choices or 0]` the Gumbel noise that samples the next question.
    """

    state: State
    observation_history: Array
    prompt_return: Array
    action_history: Array
    choice_noise: Array

    def build_view(self, thought: Array | None) -> View:
        return View(self.state, self.observation_history, thought, (), self.action_history)


class Choice(NamedTuple):
    """One policy's `inputs`, `prediction`, sampled `candidate` and number of computed inputs."""

    inputs: PyTree
    prediction: Prediction
    candidate: Array
    scored_count: Array


class Decision(NamedTuple):
    """One step of N episodes, having tried J questions: the sampled one, or all.

    Attributes:
      prompt: the prompt policy's choice.
      thought: `[N, slots]` the answer to its question.
      action: the action policy's choice, given that thought.
      tried_logits: `[N, J, C]` the action policy's under each question tried.
      expected_value: `[N]` its value, averaged over those by the prompt policy's probabilities.
    """

    prompt: Choice
    thought: Array
    action: Choice
    tried_logits: Array
    expected_value: Array


def has_few_observations(env: Environment, history: int) -> bool:
    """Returns whether the phrases allow so few histories of observations that most will repeat."""
    log_count = sum(math.log(len(slot)) for slot in env.phrases) * (history + 1)
    return log_count <= math.log(MANY_OBSERVATIONS)


def select_levels(env: Environment, key: Array, mode: ActingMode, numbers: Array) -> Array | None:
    """Returns a level for each episode number: the split's in turn, from one that `key` selects."""
    if not (splits := env.get_splits()):
        return None
    first, count = jnp.array([(splits[s].start, len(splits[s])) for s in SPLITS])[mode.split_index]
    return first + (jax.random.randint(key, (), 0, count) + numbers) % count


def start_episodes(
    agent: Agent,
    env: Environment,
    config: RolloutConfig,
    key: Array,
    count: int,
    copies: int = 1,
    levels: Array | None = None,
) -> Episodes:
    """Returns `count` new episodes, by default on training levels, or else on `levels` `[count]`.

    Each initial state has `copies` consecutive episodes.
    """

    def reset(key: Array, level: Array | None) -> tuple[State, TimeStep]:
        return (env if level is None else env.with_levels(level)).reset(key)

    keys = jnp.repeat(jax.random.split(key, count // copies), copies)
    state, timestep = jax.vmap(reset)(keys, levels)
    padding = ((0, 0), (config.history, 0), (0, 0))
    observations = jnp.pad(timestep.observation[:, None], padding, constant_values=BLANK)
    actions = jnp.full((count, config.history * config.records_actions), BLANK, jnp.int32)
    noise = jnp.zeros((count, 0))
    if agent.offers_no_thought:  # No reset has the key of the index `count`.
        noise = jax.random.gumbel(jax.random.fold_in(key, count), (count, agent.choice_count))
    return Episodes(state, observations, jnp.zeros(count), actions, noise)


def step_episodes(
    env: Environment, key: Array, episodes: Episodes, action: Choice
) -> tuple[Episodes, TimeStep]:
    """Line 7 of Algorithm 1. Episodes that end are not restarted."""
    keys = jax.random.split(key, len(action.candidate))
    state, timestep = jax.vmap(env.step)(keys, episodes.state, action.candidate)

    def append_to_history(history: Array, latest: Array) -> Array:
        return jnp.concatenate([history, latest[:, None]], axis=1)[:, 1:]

    noise = episodes.choice_noise
    if noise.size:  # No step has the key of the index `len(keys)`.
        keep_key, noise_key = jax.random.split(jax.random.fold_in(key, len(keys)))
        is_kept = jax.random.bernoulli(keep_key, jax.nn.softmax(action.prediction.logits).max(1))
        noise = jnp.where(is_kept[:, None], noise, jax.random.gumbel(noise_key, noise.shape))
    stepped = episodes._replace(
        choice_noise=noise,
        state=state,
        observation_history=append_to_history(episodes.observation_history, timestep.observation),
        prompt_return=episodes.prompt_return - compute_entropy(action.prediction.logits),
        action_history=append_to_history(episodes.action_history, action.candidate),
    )
    return stepped, timestep


class DeviceAgent:
    """An agent with fixed params, for the length of one trace."""

    def __init__(
        self,
        agent: Agent,
        env: Environment,
        config: RolloutConfig,
        executor: Executor,
        base_params: Params,
        state: TrainState,
    ) -> None:
        self._agent, self._reasoner, self._env, self._config = agent, agent.reasoner, env, config
        self._executor, self._base_params, self._state = executor, base_params, state
        self.prompt_policy = agent.prompt_policy(state.hyperparameters.prompt)
        self.action_policy = agent.action_policy(state.hyperparameters.action)

    def init_caches(self) -> tuple[PyTree, PyTree]:
        """Returns each policy's empty cache, which is valid until the params change."""
        env, episodes = self._env, self._state.episodes
        has_few = has_few_observations(env, self._config.history)
        slots = SMALL_CACHE_SLOTS if has_few else LARGE_CACHE_SLOTS

        def init_cache(policy: Policy, thought: Array | None, candidate_count: int) -> PyTree:
            view = episodes.build_view(thought)
            outputs = Prediction(jnp.zeros((1, candidate_count)), jnp.zeros(1))
            inputs = jax.eval_shape(jax.vmap(policy.read), view)
            return self._executor.init_cache(inputs, outputs, slots)

        thought = jnp.zeros((self._config.num_envs, len(self._reasoner.source.phrases)), jnp.int32)
        return (
            init_cache(self.prompt_policy, None, self._agent.choice_count),
            init_cache(self.action_policy, thought, len(env.actions)),
        )

    def decide(
        self,
        key: Array,
        caches: tuple[PyTree, PyTree],
        episodes: Episodes,
        active_mask: Array,
        mode: ActingMode = SAMPLING,
        try_all: bool = False,
        withhold_probability: Array | None = None,
    ) -> tuple[Decision, tuple[PyTree, PyTree]]:
        """Lines 4 to 6 of Algorithm 1, in the episodes of `active_mask` `[N]`."""
        question_key, thought_key, action_key = jax.random.split(key, 3)
        view, state = episodes.build_view(None), self._state
        prompt_mask = active_mask & ~jnp.asarray(mode.thoughts_disabled)
        prompt_inputs, prompt, prompt_cache, prompt_computed = self._predict(
            self.prompt_policy, state.prompt, view, prompt_mask, caches[0]
        )
        if self._agent.offers_no_thought:
            question = _select_candidate(prompt.logits, episodes.choice_noise, mode.greedy)
            if withhold_probability is not None:  # The thoughts that are tried stay, as teachers.
                is_withheld = (
                    jax.random.uniform(question_key, question.shape) < withhold_probability
                )
                question = jnp.where(is_withheld, self._agent.choice_count - 1, question)
                withhold_probability = None
        else:
            noise = jax.random.gumbel(question_key, prompt.logits.shape)
            question = _select_candidate(prompt.logits, noise, mode.greedy)

        count, try_count = prompt.logits.shape if try_all else (len(question), 1)
        questions = jnp.tile(jnp.arange(try_count), count) if try_all else question
        view = jax.tree.map(lambda leaf: jnp.repeat(leaf, try_count, axis=0), view)
        keys = jax.random.split(thought_key, len(questions))
        think = functools.partial(self._think, withhold_probability)
        thoughts = jax.vmap(think)(keys, view.state.world, questions)
        view = view._replace(thought=jnp.where(mode.thoughts_disabled, BLANK, thoughts))

        inputs, predictions, action_cache, computed = self._predict(
            self.action_policy, state.action, view, active_mask.repeat(try_count), caches[1]
        )
        sampled_rows = jnp.arange(count) * try_count + (question if try_all else 0)
        thought, inputs, action = take_rows((view.thought, inputs, predictions), sampled_rows)
        noise = jax.random.gumbel(action_key, action.logits.shape)
        action_index = _select_candidate(action.logits, noise, mode.greedy)
        weights = jax.nn.softmax(prompt.logits) if try_all else 1.0
        decision = Decision(
            prompt=Choice(prompt_inputs, prompt, question, prompt_computed.astype(jnp.int32)),
            thought=thought,
            action=Choice(inputs, action, action_index, computed.reshape(count, -1).sum(axis=1)),
            tried_logits=predictions.logits.reshape(count, try_count, -1),
            expected_value=jnp.sum(weights * predictions.value.reshape(count, try_count), axis=1),
        )
        return decision, (prompt_cache, action_cache)

    def _think(
        self, withhold_probability: Array | None, key: Array, world: PyTree, question: Array
    ) -> Array:
        last_question = self._agent.choice_count - 1 - self._agent.offers_no_thought
        is_blank = question > last_question
        if withhold_probability is not None:
            mask_key, key = jax.random.split(key)
            is_blank |= jax.random.uniform(mask_key) < withhold_probability
        question = jnp.minimum(question, last_question)
        thought = self._reasoner.source.think(key, world, question, self._state.progress)
        return jnp.where(is_blank, BLANK, thought)

    def _predict(
        self, policy: Policy, state: PyTree, view: View, active_mask: Array, cache: PyTree
    ) -> tuple[PyTree, Prediction, PyTree, Array]:
        inputs = jax.vmap(policy.read)(view)
        predict = functools.partial(policy.predict, self._base_params, state)
        plan = get_chunk_plan(policy, inputs)
        return inputs, *self._executor.apply(predict, inputs, active_mask, cache, plan)


def _select_candidate(logits: Array, gumbel_noise: Array, greedy: Any) -> Array:
    return jnp.argmax(logits + jnp.where(greedy, 0, gumbel_noise), axis=-1)
