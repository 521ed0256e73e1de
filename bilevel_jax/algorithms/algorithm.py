"""Algorithm 1 of Bilevel-LLM (Yan et al.): roll out, then update each policy in turn."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bilevel_jax.algorithms import trust
from bilevel_jax.algorithms.advantages import AdvantageEstimator, estimate_gae
from bilevel_jax.algorithms.metrics import compute_rollout_metrics
from bilevel_jax.algorithms.rewards import init_reward_range, normalize_rewards
from bilevel_jax.algorithms.samples import (
    build_action_samples,
    build_prompt_samples,
    drop_inputs,
    estimate_advantages,
)
from bilevel_jax.collectors.collector import Collector
from bilevel_jax.config import PolicyConfig
from bilevel_jax.types import Hyperparameters, Metrics, Params, Samples, TrainState, Trajectory


@dataclasses.dataclass(frozen=True, eq=False)
class Algorithm:
    """With a jitted environment, every method is pure, and works under `jit`, `scan` and `vmap`.

    `base_params` are the frozen model's weights: one copy, with no gradient or optimiser state.
    """

    collector: Collector
    hyperparameters: Hyperparameters
    advantage_estimator: AdvantageEstimator = estimate_gae
    normalizes_rewards: bool = False

    def init_state(
        self, key: Array, base_params: Params, hyperparameters: Hyperparameters | None = None
    ) -> TrainState:
        """Returns the state before the first iteration; by default with the config's values."""
        hyperparameters = jax.tree.map(jnp.float32, hyperparameters or self.hyperparameters)
        prompt_key, action_key, episodes_key, key = jax.random.split(key, 4)
        agent, key_data = self.collector.agent, jax.random.key_data(key)
        sizes = self.collector.config.num_envs, agent.choice_count
        return TrainState(
            prompt=agent.prompt_policy(hyperparameters.prompt).init(prompt_key, base_params),
            action=agent.action_policy(hyperparameters.action).init(action_key, base_params),
            episodes=self.collector.init_episodes(episodes_key),
            key=key_data,
            reward_range=init_reward_range() if self.normalizes_rewards else None,
            trust=trust.init_trust(*sizes) if agent.offers_no_thought else None,
            update_keys=jnp.stack([key_data, key_data]),
            iteration=jnp.int32(0),
            hyperparameters=hyperparameters,
        )

    def run_iteration(self, base_params: Params, state: TrainState) -> tuple[TrainState, Metrics]:
        """Runs one iteration of Algorithm 1."""
        state, trajectory = self.collect_rollout(base_params, state)
        return self.update_policies(base_params, state, trajectory)

    def collect_rollout(
        self, base_params: Params, state: TrainState
    ) -> tuple[TrainState, Trajectory]:
        """Lines 3 to 9: at each step ask, think, act, and record the action policy's logits."""
        keys = jax.random.split(jax.random.wrap_key_data(state.key), 4)
        trajectory, episodes = self.collector.collect(keys[1], base_params, state)
        key_data = jax.random.key_data(keys)
        state = state._replace(episodes=episodes, key=key_data[0], update_keys=key_data[2:])
        if state.reward_range is not None:
            ends = trajectory.terminated, trajectory.active_mask
            reward_range, reward = normalize_rewards(state.reward_range, trajectory.reward, *ends)
            state = state._replace(reward_range=reward_range)
            trajectory = trajectory._replace(reward=reward)
        if state.trust is not None:
            rate = state.hyperparameters.prompt.trust_rate
            state = state._replace(
                trust=trust.update_trust(rate, state.trust, drop_inputs(trajectory))
            )
        return state, trajectory

    def update_policies(
        self, base_params: Params, state: TrainState, trajectory: Trajectory
    ) -> tuple[TrainState, Metrics]:
        """Updates the action policy and then the prompt policy, and counts the iteration."""
        state, action_metrics = self.update_action_policy(base_params, state, trajectory)
        state, prompt_metrics = self.update_prompt_policy(base_params, state, trajectory)
        return state, action_metrics | prompt_metrics

    def update_action_policy(
        self, base_params: Params, state: TrainState, trajectory: Trajectory
    ) -> tuple[TrainState, Metrics]:
        """Eq. 2: PPO on the environment's reward. The metrics include the rollout's."""
        config, key = state.hyperparameters.action, jax.random.wrap_key_data(state.update_keys[0])
        teacher, rate_factor = None, jnp.float32(1)
        if state.trust is not None:
            prompt_config = state.hyperparameters.prompt
            teacher = trust.select_teacher(prompt_config, state.trust, drop_inputs(trajectory))
            if self.collector.config.weaning:  # Rewards alone teach what follows the weaning.
                is_weaning = state.iteration < state.hyperparameters.weaning_iterations
                teacher = teacher._replace(mask=teacher.mask & is_weaning)
            distilled_share = teacher.mask.mean(where=trajectory.active_mask)
            rate_factor += (prompt_config.distillation_speedup - 1) * distilled_share
        samples = build_action_samples(self.advantage_estimator, config, trajectory, teacher)
        state, metrics = self.fit_action_policy(key, base_params, state, samples, rate_factor)
        rollout_metrics = compute_rollout_metrics(trajectory) | self.collector.get_host_metrics()
        return state, rollout_metrics | metrics

    def update_prompt_policy(
        self, base_params: Params, state: TrainState, trajectory: Trajectory
    ) -> tuple[TrainState, Metrics]:
        """Eq. 1, or the objective `trust`. This completes the iteration."""
        config, key = state.hyperparameters.prompt, jax.random.wrap_key_data(state.update_keys[1])
        prompt, teacher, metrics = state.prompt, None, {}
        if state.trust is not None:
            action_config, steps = state.hyperparameters.action, drop_inputs(trajectory)
            advantages = estimate_advantages(
                self.advantage_estimator, action_config, steps.action, steps.reward, steps
            )
            target_logits = trust.compute_target_logits(
                config, state.trust, steps, advantages, action_config.advantage_floor
            )
            change, teacher = trust.fit_bias(target_logits, steps)
            bias = prompt.params.bias + change
            prompt = prompt._replace(params=prompt.params._replace(bias=bias))
            config = scale_learning_rate(config, config.distillation_speedup)
            metrics["trust"] = state.trust.logits[:-1]
        samples = build_prompt_samples(config, trajectory, teacher)
        policy = self.collector.agent.prompt_policy(apply_schedule(config, state.progress))
        prompt, update_metrics = policy.update(key, base_params, prompt, samples)
        state = state._replace(prompt=prompt, iteration=state.iteration + 1)
        metrics |= update_metrics
        return state, {f"prompt_{name}": value for name, value in metrics.items()}

    def fit_action_policy(
        self,
        key: Array,
        base_params: Params,
        state: TrainState,
        samples: Samples,
        rate_factor: ArrayLike = 1.0,
    ) -> tuple[TrainState, Metrics]:
        """Updates the action policy on any samples, with its learning rate times `rate_factor`."""
        config = apply_schedule(state.hyperparameters.action, state.progress)
        policy = self.collector.agent.action_policy(scale_learning_rate(config, rate_factor))
        action, metrics = policy.update(key, base_params, state.action, samples)
        metrics = {f"action_{name}": value for name, value in metrics.items()}
        return state._replace(action=action), metrics

    def close(self) -> None:
        """Terminates the worker processes of an environment on the host."""
        self.collector.close()


def apply_schedule[Config: PolicyConfig](config: Config, progress: Array) -> Config:
    """Returns `config` with the learning rate of the completed fraction `progress` of the run."""
    if config.schedule == "constant":
        return config
    remaining = jnp.clip(1 - progress, 0, 1)
    factor = remaining if config.schedule == "linear" else (1 - jnp.cos(jnp.pi * remaining)) / 2
    return scale_learning_rate(config, factor)


def scale_learning_rate[Config: PolicyConfig](config: Config, factor: ArrayLike) -> Config:
    return dataclasses.replace(config, learning_rate=config.learning_rate * factor)  # type: ignore[arg-type]
