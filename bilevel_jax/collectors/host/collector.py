"""The collector for environments in worker processes. See `Collector` for its methods."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bilevel_jax.collectors.collector import (
    ActingMode,
    Agent,
    Demonstrations,
    EpisodeTotals,
    RolloutConfig,
    Step,
)
from bilevel_jax.collectors.host.agent import HostAgent, HostDecision
from bilevel_jax.collectors.host.histories import (
    NO_ACTION,
    ActionHistories,
    get_action_histories,
    replay_episodes,
)
from bilevel_jax.collectors.host.trajectory import Transition, build_trajectory, count_scored
from bilevel_jax.collectors.host.views import TextViews
from bilevel_jax.execution.bucketing import stack_rows
from bilevel_jax.types import Metrics, Params, PyTree, TrainState, Trajectory
from envs_jax import Environment
from envs_jax.environment import ALL, SPLITS
from envs_jax.host.pool import EpisodesBySlot, HostEpisode, TextEnvSpec, WorkerPool
from envs_jax.host.workers import EpisodeStart

SEED_COUNT = 2**31
REFERENCE_EPISODES = 200


class HostCollector:
    """Its episodes are `ActionHistories`, which it replays if the workers' episodes differ."""

    jittable = False
    situations: Sequence[str] = ()

    def __init__(
        self,
        agent: Agent,
        spec: Environment | TextEnvSpec,
        config: RolloutConfig,
        pool: WorkerPool,
        views: TextViews,
        count_reasoner_tokens: Callable[[], int],
    ) -> None:
        """The policies of `agent` must be `HostPolicy`s."""
        self.agent, self._spec, self.config, self.pool = agent, spec, config, pool
        self._views, self._count_reasoner_tokens = views, count_reasoner_tokens
        self._bind = functools.partial(HostAgent, agent, views)
        self._action_policy: Any = agent.action_policy
        self._episodes: EpisodesBySlot = {}
        self._metrics: dict[str, Any] = {}

    def init_episodes(self, key: Array) -> ActionHistories:
        count = self.config.num_envs
        seeds = jax.random.randint(key, [count], 0, SEED_COUNT - 1)
        action_indices = jnp.full((count, self._spec.time_limit), NO_ACTION, jnp.int32)
        return ActionHistories(seeds, action_indices, jnp.zeros(count))

    def collect(
        self, key: Array, base_params: Params, state: TrainState
    ) -> tuple[Trajectory, PyTree]:
        histories, time_limit = jax.device_get(state.episodes), self._spec.time_limit
        episodes, self._episodes = self._episodes, {}  # They are invalid after an error.
        current = get_action_histories(episodes, time_limit, histories.prompt_return)
        generator, group_size = _build_generator(key), self.config.group_size
        if group_size:
            seeds = generator.integers(SEED_COUNT, size=self.config.num_envs // group_size)
            starts = [self._build_start(seed) for seed in seeds.repeat(group_size).tolist()]
            episodes = self.pool.reset(dict(enumerate(starts)))
        elif not all(map(np.array_equal, current, histories)):
            starts = [self._build_start(int(seed)) for seed in histories.seeds]
            episodes = replay_episodes(self.pool, starts, histories.action_indices)

        agent, before = self._bind(base_params, state, generator), self._read_counters()
        weaning_iterations = state.hyperparameters.weaning_iterations
        probability = float(state.iteration / weaning_iterations) if self.config.weaning else 0.0
        transitions, self._episodes = self._run_steps(agent, generator, episodes, probability)
        ragged = self.agent.prompt_policy.ragged, self._action_policy.ragged  # type: ignore[attr-defined]
        options = self._spec.reward_scale, self.agent.choice_count, ragged, bool(group_size)
        trajectory = build_trajectory(transitions, histories.prompt_return, *options)
        self._metrics = {name: n - before[name] for name, n in self._read_counters().items()}
        self._metrics["model_seconds"] = agent.model_seconds
        if group_size:  # No episode continues.
            return trajectory, state.episodes
        prompt_return = trajectory.prompt_return * ~(trajectory.terminated | trajectory.truncated)
        return trajectory, get_action_histories(self._episodes, time_limit, prompt_return[-1])

    def get_host_metrics(self) -> Metrics:
        return jax.tree.map(np.asarray, self._metrics)

    def init_caches(self, base_params: Params, state: TrainState) -> PyTree:
        return {}

    def run_episodes(
        self,
        key: Array,
        base_params: Params,
        state: TrainState,
        count: Any,
        mode: ActingMode,
        caches: PyTree,
    ) -> tuple[EpisodeTotals, PyTree]:
        generator = _build_generator(key)
        agent = self._bind(base_params, state, generator, mode, caches)
        question_counts = np.zeros((1, self.agent.choice_count), int)

        def choose(episodes: list[HostEpisode]) -> list[int]:
            decisions = agent.decide(episodes)
            np.add.at(question_counts[0], [decision.question for decision in decisions], 1)
            return [decision.action_index for decision in decisions]

        # Consecutive seeds let an environment with a list of tasks play each equally often.
        first = int(generator.integers(SEED_COUNT - int(count)))
        starts = [self._build_start(first + number, mode) for number in range(count)]
        episodes = self.pool.run_complete_episodes(starts, choose)
        success_count, reward_sum = np.sum([(e.success, e.episode_return) for e in episodes], 0)
        totals = EpisodeTotals(
            success_count, reward_sum, question_counts, agent.scored_count, False
        )
        return totals, caches

    def play_episodes(
        self, keys: Iterable[Array], base_params: Params, state: TrainState, mode: ActingMode
    ) -> Iterator[tuple[list[Step], list[Any]]]:
        questions = dict(enumerate(() if mode.thoughts_disabled else self.agent.reasoner.questions))
        for key in keys:
            seed, steps = int(jax.random.key_data(key)[-1]) % SEED_COUNT, list[Step]()
            agent = self._bind(base_params, state, np.random.default_rng(seed), mode)
            episodes = self.pool.reset({-1: self._build_start(seed, mode)})
            while not (before := episodes[-1].latest).done:
                (decision,) = agent.decide([episodes[-1]])
                episodes = self.pool.step(episodes, {-1: decision.action_index})
                probabilities = jax.nn.softmax(decision.action.prediction.logits)
                after = episodes[-1].latest
                steps.append(
                    Step(
                        grid="",
                        observation=before.observation,
                        question=questions.get(decision.question, ""),
                        thought=self._views.format_thought(decision.view.thought),
                        action=before.actions[decision.action_index],
                        probability=float(probabilities[decision.candidate_index]),
                        reward=after.reward,
                        terminated=after.terminated,
                        success=after.success,
                    )
                )
            yield steps, [[]] * (len(steps) + 1)

    def compute_reference_returns(self) -> tuple[float, float]:
        def compute_mean_return(use_expert: bool) -> float:
            seeds = range(REFERENCE_EPISODES)
            split = ALL if self._spec.get_splits() else None
            starts = [EpisodeStart(s, True, report_expert=use_expert, split=split) for s in seeds]
            choose = functools.partial(follow_expert, np.random.default_rng(0))
            episodes = self.pool.run_complete_episodes(starts, choose)
            return float(np.mean([episode.episode_return for episode in episodes]))

        if not self._spec.expert_action:
            return 0.0, 0.0
        return compute_mean_return(False), compute_mean_return(True)

    def collect_demonstrations(
        self, key: Array, base_params: Params, state: TrainState, count: int
    ) -> Demonstrations:
        generator, views = _build_generator(key), self._views
        question_count = len(self.agent.reasoner.questions) or 1
        questions = range(self.agent.choice_count)
        requests: list[tuple[HostEpisode, int]] = []

        def choose(episodes: list[HostEpisode]) -> list[int]:
            labelled = [e for e in episodes if e.latest.expert_action is not None]
            requests.extend((episode, question) for episode in labelled for question in questions)
            return follow_expert(generator, episodes)

        starts = [self._build_start(seed)._replace(report_expert=True) for seed in range(count)]
        list(self.pool.run_complete_episodes(starts, choose))
        if not requests:
            return Demonstrations(None, np.zeros(0), 0)
        episodes = [episode for episode, _ in requests]
        inputs = list(
            map(views.build_view, episodes, views.think_or_skip(requests, 0.0, question_count))
        )
        pairs = zip(episodes, follow_expert(generator, episodes), strict=True)
        indices = np.array([views.list_candidates(episode)[index] for episode, index in pairs])
        widest = max(inputs, key=lambda view: len(view.actions))
        (output,) = self._bind(base_params, state, generator).predict("action", [widest])
        rows = [self._action_policy.read(view)[0] for view in inputs]
        batch = stack_rows(rows, self._action_policy.ragged)
        return Demonstrations(batch, indices, len(output.prediction.logits))

    def close(self) -> None:
        self.pool.close()

    def _run_steps(
        self,
        agent: HostAgent,
        generator: np.random.Generator,
        episodes: EpisodesBySlot,
        withhold_probability: float,
    ) -> tuple[list[Transition], EpisodesBySlot]:
        def decide(episodes: EpisodesBySlot) -> dict[int, HostDecision]:
            try_all = self.config.try_all_questions
            decisions = agent.decide(
                [*episodes.values()], try_all, withhold_probability, [*episodes]
            )
            return dict(zip(episodes, decisions, strict=True))

        config, latest = self.config, dict[int, Transition]()
        transitions, decisions = list[Transition](), decide(episodes)
        for step in range(config.step_count):
            before = episodes
            stepped = self.pool.step(episodes, {s: d.action_index for s, d in decisions.items()})
            ended = {slot: episode for slot, episode in stepped.items() if episode.latest.done}
            if config.group_size:
                episodes = {slot: stepped[slot] for slot in stepped if slot not in ended}
            else:
                starts = {s: self._build_start(int(generator.integers(SEED_COUNT))) for s in ended}
                episodes = stepped | self.pool.reset(starts)
            final = decide({s: episode for s, episode in ended.items() if episode.latest.truncated})
            following = decide(episodes)
            padding: Any = {"observation": None, "scored_counts": count_scored()}
            latest = {slot: transition._replace(**padding) for slot, transition in latest.items()}
            for slot, decision in decisions.items():
                successors = [*filter(None, [final.get(slot), following.get(slot)])]
                view = decision.view._replace(thought=self._views.blank_thought)
                latest[slot] = Transition(
                    decision,
                    stepped[slot],
                    successors[0] if successors else decision,
                    count_scored(*successors, *[decision] * (step == 0)),
                    bool(self._views.format_thought(decision.view.thought)),
                    self._action_policy.read(view)[0]
                    if config.records_thoughtless_inputs
                    else None,
                    before[slot].latest.observation,
                )
            transitions += latest.values()
            decisions = following
        return transitions, episodes

    def _build_start(self, seed: int, mode: ActingMode | None = None) -> EpisodeStart:
        """Only episodes apart from training have a `mode`."""
        reasoner = self.agent.reasoner
        source = None if mode and mode.thoughts_disabled else reasoner.worker_source
        split = SPLITS[mode.split_index] if mode and self._spec.get_splits() else None
        return EpisodeStart(seed, mode is not None, source, reasoner.questions, split=split)

    def _read_counters(self) -> dict[str, float]:
        return {
            "reasoner_tokens": self._count_reasoner_tokens(),
            "env_seconds": self.pool.wait_seconds,
            "rollout_seconds": time.perf_counter(),
        }


def follow_expert(generator: np.random.Generator, episodes: list[HostEpisode]) -> list[int]:
    """Returns the expert's action indices. Where it reports none, they are random."""
    return [
        int(generator.integers(len(result.actions)))
        if result.expert_action is None
        else result.actions.index(result.expert_action)
        for result in (episode.latest for episode in episodes)
    ]


def _build_generator(key: Array) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
