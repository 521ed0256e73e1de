"""Where the time of an ALFWorld rollout goes, once its games and plans are cached."""

import contextlib
from pathlib import Path

import jax
import tyro

from bilevel_jax import Config, build_algorithm


def main(data: Path, rollouts: int = 3) -> None:
    """Plays an untrained agent's first rollouts twice, and times the second pass."""
    algorithm, base_params = build_algorithm(Config(env="alfworld", env_options={"data": data}))
    with contextlib.closing(algorithm):
        for _ in range(2):
            state, seconds = algorithm.init_state(jax.random.key(0), base_params), []
            for _ in range(rollouts):
                state, _ = algorithm.collect_rollout(base_params, state)
                metrics = algorithm.collector.get_host_metrics()
                seconds.append([metrics[f"{n}_seconds"] for n in ("rollout", "model", "env")])
    total, model, env = (sum(column) for column in zip(*seconds, strict=True))
    print(
        f"{total / rollouts:.1f} s a rollout: model {model / total:.1%}, workers {env / total:.1%}"
    )


if __name__ == "__main__":
    tyro.cli(main)
