"""Steps a second of each environment, beside gymnax and Gymnasium. Run it on a quiet machine.

pip install --no-deps gymnax seaborn pandas  # Its pins would downgrade Gymnasium.
python experiments/throughput/environments.py
"""

import itertools
import json
from pathlib import Path
from typing import Any

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import tyro

import envs_jax
from bilevel_jax import Config
from bilevel_jax.benchmarks import (
    Stepper,
    build_random_play,
    build_stepper,
    build_trainer,
    time_call,
)
from envs_jax.tasks.four_room import SIDE, FourRoomState

RESULTS = Path(__file__).parent / "results" / "environments.json"


def measure_jax_rate(env: Stepper, count: int) -> float:
    steps = int(np.clip(2**20 // count, 32, 2**14))
    return count * steps / time_call(build_random_play(env, count, steps), 0.4).seconds


def build_gymnax_stepper() -> Stepper:
    """gymnax's FourRooms on our rules, once it has agreed with ours in every state and action."""
    reference, params = gymnax.make("FourRooms-misc")
    params = params.replace(
        fail_prob=0.0, resample_init_pos=True, resample_goal_pos=True, max_steps_in_episode=60
    )
    ours, key = envs_jax.make("four-room"), jax.random.key(0)

    def check_step(position: jax.Array, goal: jax.Array, action: jax.Array) -> jax.Array:
        state = reference.reset(key, params)[1].replace(pos=position, goal=goal)
        observation, _, reward, done, _ = reference.step_env(key, state, action, params)
        world = FourRoomState(position[0] * SIDE + position[1], goal[0] * SIDE + goal[1])
        _, step = ours.step(key, envs_jax.State(world), action)
        return (
            (observation == step.observation).all() & (reward == step.reward) & (done == step.done)
        )

    cases = itertools.product(reference.coords.tolist(), reference.coords.tolist(), range(4))
    agreed = jax.jit(jax.vmap(check_step))(*map(jnp.array, zip(*cases, strict=True)))
    if not agreed.all():
        raise SystemExit("four-room differs from gymnax.")
    print(
        f"four-room agrees with gymnax in all {len(agreed):,} cases of position, goal and action."
    )

    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any]:
        observation, state, *ending, _ = reference.step(key, state, action, params)
        return state, (observation, *ending)

    return Stepper(lambda key: reference.reset(key, params)[1], step, 4)


def measure_gymnasium_rate(count: int) -> float:
    lake = gymnasium.make_vec("FrozenLake-v1", count, is_slippery=False, max_episode_steps=30)
    lake.reset(seed=0)
    actions = np.random.default_rng(0).integers(4, size=(max(2**13 // count, 16), count))
    return actions.size / time_call(lambda: [lake.step(row)[1] for row in actions]).seconds


def main(
    names: tuple[str, ...] = tuple(envs_jax.names()),
    counts: tuple[int, ...] = (1, 32, 2048, 65_536),
    results: Path = RESULTS,
) -> None:
    """Prints a table in millions of steps a second, and the ratios to the peers."""
    tokenizer, rooms, table = (
        build_trainer(Config()).experiment.model.tokenizer,
        build_gymnax_stepper(),
        {},
    )

    def record_rates(label: str, rates: dict[int, float]) -> None:
        table[label] = {count: round(rate) for count, rate in rates.items()}
        print(f"{label:34}", *(f"{rate / 1e6:8.3f}" for rate in rates.values()), flush=True)

    print(f"{'environments':34}", *(f"{count:8}" for count in counts))
    for name in names:
        for label, tokens in ((name, None), (f"{name} with tokens", tokenizer)):
            env = build_stepper(envs_jax.make(name), tokens)
            record_rates(label, {count: measure_jax_rate(env, count) for count in counts})
        if name == "four-room":
            record_rates("gymnax", {count: measure_jax_rate(rooms, count) for count in counts})
        if name == "frozen-lake":
            record_rates(
                "gymnasium",
                {count: measure_gymnasium_rate(count) for count in counts if count < 10**4},
            )
    for name, peer in (("four-room", "gymnax"), ("frozen-lake", "gymnasium")):
        if peer in table:
            ratios = (f"{table[name][n] / rate:.1f}x at {n}" for n, rate in table[peer].items())
            print(f"{name} against {peer}: {', '.join(ratios)}")
    results.parent.mkdir(exist_ok=True)
    results.write_text(json.dumps(table, indent=1) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
