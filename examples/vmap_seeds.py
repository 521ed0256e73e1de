"""Trains eight seeds as one compiled program: `python examples/vmap_seeds.py [METHOD]`."""

import sys
from typing import Any

import jax
import jax.numpy as jnp

import bilevel_jax


def train_seeds(config: bilevel_jax.Config, seeds: jax.Array) -> dict[str, jax.Array]:
    """Returns each metric as `[seeds, iterations]`."""
    algorithm, base_params = bilevel_jax.build_algorithm(config)

    def train_seed(base_params: Any, seed: jax.Array) -> dict[str, jax.Array]:
        state = algorithm.init_state(jax.random.key(seed), base_params)
        _, metrics = jax.lax.scan(
            lambda state, _: algorithm.run_iteration(base_params, state),
            state,
            length=config.total_iterations,
        )
        return metrics

    # All seeds share one copy of the frozen model.
    return jax.jit(jax.vmap(train_seed, in_axes=(None, 0)))(base_params, seeds)


if __name__ == "__main__":
    method: Any = sys.argv[1] if sys.argv[1:] else "vanilla-ppo"
    metrics = train_seeds(bilevel_jax.Config(env="frozen-lake", method=method), jnp.arange(8))
    for seed, returns in enumerate(metrics["action_return"]):
        first, last = jnp.nanmean(returns[:4]), jnp.nanmean(returns[-4:])
        print(f"Seed {seed}: the mean return went from {first:.2f} to {last:.2f}.")
