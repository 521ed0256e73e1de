"""The tasks with levels: steps a second beside their references, and their share of a rollout.

python experiments/throughput/levels.py

Run it on a quiet machine. It needs the group `dev`, and prints the table of docs/speed.md.
"""

import functools
import sys
import time
import types
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import tyro

import bilevel_jax
import envs_jax
from bilevel_jax.benchmarks import build_random_play, build_stepper, build_trainer, time_call
from bilevel_jax.reports import format_markdown_table

PEER_STEPS = 3000


def build_sokoban_peer() -> tuple[Callable[[], Any], Callable[[int], bool]]:
    """Returns `reset` and `step` of gym-sokoban, with its cheapest observation."""
    sys.modules["pkg_resources"] = types.SimpleNamespace(  # type: ignore[assignment]
        resource_filename=lambda name, path: f"{sys.modules[name].__path__[0]}/{path}"
    )  # setuptools no longer has it.
    from gym_sokoban.envs.sokoban_env import SokobanEnv

    env, mode = SokobanEnv((6, 6), 10, 1, reset=False), "tiny_rgb_array"
    render = env.render
    env.render = lambda *_, **__: render(mode)  # A reset that retries would lose the mode.
    return env.reset, lambda action: env.step(action + 1, mode)[2]


def build_babyai_peer() -> tuple[Callable[[], Any], Callable[[int], bool]]:
    """Returns `reset` and `step` of minigrid, which builds no text."""
    env = gymnasium.make("minigrid:BabyAI-GoToLocal-v0").unwrapped
    return env.reset, lambda action: any(env.step(action)[2:4])


PEERS = {"sokoban": build_sokoban_peer, "babyai-goto": build_babyai_peer}


def measure_peer_rate(name: str, action_count: int) -> float:
    reset, step = PEERS[name]()
    actions = np.random.default_rng(0).integers(action_count, size=PEER_STEPS).tolist()

    def play() -> None:
        reset()
        for action in actions:
            if step(action):
                reset()

    return PEER_STEPS / time_call(play).seconds


def measure_rollout_share(trainer: Any) -> float:
    """Returns the time of a rollout's resets, steps and thoughts, over that of the whole."""
    env, config = trainer.experiment.env, trainer.config
    think = jax.vmap(trainer.experiment.reasoner.source.think, (None, 0, 0, None))
    copies = 2 * (len(env.questions) + 1)  # A rollout tries each choice, and looks one step ahead.

    def step(state: Any, key: jax.Array) -> Any:
        worlds = jax.tree.map(lambda leaf: jnp.stack([leaf] * copies), state.world)
        questions = jnp.arange(copies) % len(env.questions)
        thoughts = think(key, jax.lax.optimization_barrier(worlds), questions, 0.0)
        action = jax.random.randint(key, (), 0, len(env.actions))
        state, timestep = env.step_and_reset(key, state, action)
        return state, (timestep, thoughts)

    def play(key: jax.Array) -> Any:
        keys = jax.random.split(key, config.rollout_steps + 1)
        return jax.lax.scan(step, env.reset(key)[0], keys)

    keys = jax.random.split(jax.random.key(0), config.num_envs)
    seconds = time_call(functools.partial(jax.jit(jax.vmap(play)), keys)).seconds
    trainer.programs.collect_rollout.precompile(trainer.base_params, state := trainer.init_state())
    trainer.wait_for_compilation()
    start_time = time.perf_counter()
    jax.block_until_ready(trainer.programs.collect_rollout(trainer.base_params, state))
    return seconds / (time.perf_counter() - start_time)


def main(
    names: tuple[str, ...] = ("frozen-lake-random", "sokoban", "babyai-goto"),
    env_count: int = 2048,
    num_envs: int = 8,
) -> None:
    """Steps `env_count` environments at once. The rollout has `num_envs`."""
    rows = [["Task", "Generating", "Steps/s", "With tokens", "Peer", "Ratio", "Of a rollout"]]
    for name in names:
        start_time = time.perf_counter()
        (env := envs_jax.make(name)).get_splits()
        cells = [name, f"{time.perf_counter() - start_time:.1f} s"]
        trainer = build_trainer(bilevel_jax.Config(env=name, num_envs=num_envs))
        for tokenizer in (None, trainer.experiment.model.tokenizer):
            play = build_random_play(build_stepper(env, tokenizer), env_count, 128)
            cells.append(f"{(rate := env_count * 128 / time_call(play).seconds):,.0f}")
        peer_rate = measure_peer_rate(name, len(env.actions)) if name in PEERS else None
        cells += [f"{peer_rate:,.0f}", f"{rate / peer_rate:,.0f}x"] if peer_rate else ["", ""]
        rows.append([*cells, f"{measure_rollout_share(trainer):.1%}"])
    print(format_markdown_table(rows))


if __name__ == "__main__":
    tyro.cli(main)
