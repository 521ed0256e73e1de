"""Notices that a run's environment behaves differently. A changed comment is no change."""

import json
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bilevel_jax.builder import Experiment, is_built_in
from bilevel_jax.errors import BilevelError
from bilevel_jax.presets import METHODS
from bilevel_jax.runs.directory import RunSetup
from envs_jax import Environment, ThoughtSource
from envs_jax.host.pool import HostEpisode, WorkerPool
from envs_jax.host.workers import EpisodeStart

DEVICE_EPISODES, HOST_EPISODES, MAX_STEPS = 128, 8, 64


def compute_env_fingerprint(experiment: Experiment) -> dict[str, int]:
    """Returns checksums of the texts and of seeded random play. A built-in one has its version."""
    if is_built_in(experiment.config):
        return {}
    env, reasoner = experiment.env, experiment.reasoner
    questions = sorted(env.questions)  # They are matched by text, so their order may change.
    parts = {"action_request": env.action_request, "time_limit": int(env.time_limit)}
    parts |= {"questions": questions, "reward_scale": float(env.reward_scale)}
    if isinstance(env, Environment):
        reads_symbolic = METHODS[experiment.config.method].action_policy == "mlp"
        source = env.thought_sources().get(reasoner.name)
        parts |= _play_on_device(env, source, questions, reads_symbolic)
    else:
        pool = experiment.algorithm.collector.pool  # type: ignore[attr-defined]
        first, second = (_play_on_host(pool, reasoner.worker_source, questions) for _ in range(2))
        parts |= {name: part for name, part in first.items() if part == second[name]}  # If seeded.
    if "thoughts" in parts:
        parts[f"thoughts ({reasoner.name})"] = parts.pop("thoughts")
    return {name: zlib.crc32(json.dumps(part).encode()) for name, part in parts.items()}


def check_environment(experiment: Experiment, setup: RunSetup, advice: str) -> None:
    """Refuses an environment whose version or behaviour differs from that of the stored run."""
    env, name = experiment.env, experiment.config.env_name
    if setup.env_version not in (env.version, *env.compatible_versions):
        raise BilevelError(
            f"The run used version {setup.env_version} of {name}, which is now at version "
            f"{env.version}. {advice}"
        )
    stored = setup.env_fingerprint if env.version == setup.env_version else {}
    current = compute_env_fingerprint(experiment) if stored else {}
    if changes := [part for part, value in current.items() if stored.get(part, value) != value]:
        raise BilevelError(
            f"{name} has changed since the run was trained, in its {', '.join(changes)}. {advice}"
        )


def _play_on_device(
    env: Environment, source: ThoughtSource | None, questions: Sequence[str], reads_symbolic: bool
) -> dict[str, Any]:
    indices = jnp.array([env.questions.index(question) for question in questions], jnp.int32)

    def step(state: Any, key: Array) -> tuple[Any, dict[str, Any]]:
        world, valid = state.world, env.valid_actions(state.world)
        action = jnp.argmax(valid * (1 + jax.random.bits(key, valid.shape, jnp.uint16).astype(int)))
        state, timestep = env.step_and_reset(jax.random.fold_in(key, 1), state, action)
        outputs = {"observations": [timestep.observation], "rules": [valid, *timestep[1:5]]}
        outputs |= {"symbolic observations": [env.symbolic(world)]} if reads_symbolic else {}
        if source:
            outputs["thoughts"] = [
                jax.vmap(lambda q: source.think(key, world, q, jnp.float32(0)))(indices)
            ]
        return state, outputs

    def play(key: Array) -> dict[str, Any]:
        keys = jax.random.split(key, MAX_STEPS + 1)
        return jax.lax.scan(step, env.reset(keys[0])[0], keys[1:])[1]

    outputs = jax.jit(jax.vmap(play))(jax.random.split(jax.random.key(0), DEVICE_EPISODES))
    # Rounding hides the last bits of floats, which differ between devices.
    parts = jax.tree.map(
        lambda x: zlib.crc32(np.asarray(x, np.float32).astype(jnp.bfloat16).tobytes()), outputs
    )
    if source:
        parts["thoughts"].append(list(map(list, source.phrases)))
    return parts | {"actions": list(env.actions), "phrases": list(map(list, env.phrases))}


def _play_on_host(pool: WorkerPool, source: str | None, questions: Sequence[str]) -> dict[str, Any]:
    generator, results = np.random.default_rng(0), []
    starts = {
        -1 - n: EpisodeStart(n, False, source, tuple(questions)) for n in range(HOST_EPISODES)
    }
    episodes: dict[int, HostEpisode] = pool.reset(starts)
    for _ in range(MAX_STEPS):
        results += [episode.latest for episode in episodes.values()]
        counts = {slot: len(e.latest.actions) for slot, e in episodes.items() if not e.latest.done}
        episodes = pool.step(episodes, {s: int(generator.integers(n)) for s, n in counts.items()})
    return {
        # Only the distinct words count: a text may repeat a log that grows outside the episode.
        "observations": [list(dict.fromkeys(result.observation.split())) for result in results],
        "actions": [result.actions for result in results],
        "rules": [(f"{result.reward:.3g}", *result[2:5]) for result in results],
        "thoughts": [result.thoughts for result in results],
    }
