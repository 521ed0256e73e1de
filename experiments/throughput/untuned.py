"""An iteration on work that no setting was tuned to. Run it on a quiet machine.

python experiments/throughput/untuned.py
"""

import itertools
from typing import Any

import tyro
from jax import Array

import envs_jax
from bilevel_jax import Config
from bilevel_jax.benchmarks import build_trainer, measure_peak_flops, time_training

SIZES: dict[str, Any] = {"num_envs": 16, "rollout_steps": 16, "iterations": 2}
CASES: dict[str, dict[str, Any]] = {
    "frozen-lake": {},
    "history": {"history": 3},
    "minibatches": {"minibatch_size": 64},
    "four-room": {"env": "four-room"},
    "overcooked-large": {"env": "overcooked-large"},
    "base": {"model": "google/flan-t5-base"},
    "candidates": {"env": f"{__file__}:build_verbose_lake"},
}


def build_verbose_lake() -> envs_jax.Environment:
    """Frozen Lake with 60 actions of three words: 15 ways to say each move."""
    lake = envs_jax.make("frozen-lake")

    class VerboseLake(envs_jax.Wrapper):
        def transition(self, key: Array, world: Array, action: Array) -> envs_jax.Outcome:
            return lake.transition(key, world, action % len(lake.actions))

        valid_actions = envs_jax.Environment.valid_actions

    env = VerboseLake(lake)
    words = ["go", "walk", "run", "step", "slide"], ["slowly", "quickly", "straight"], lake.actions
    env.actions = tuple(map(" ".join, itertools.product(*words)))
    return env


def main(cases: tuple[str, ...] = tuple(CASES)) -> None:
    for name in cases:
        trainer = build_trainer(Config(**SIZES | CASES[name]))
        (rollout, _, iteration), counts = time_training(trainer)
        utilization = (
            iteration.flops
            / iteration.timing.seconds
            / measure_peak_flops(trainer.experiment.model.backbone.compute)
        )
        print(
            f"{name}: {iteration.timing.seconds:.1f} s (rollout {rollout.timing.seconds:.1f} s), "
            f"{utilization:.0%} of the peak FLOP/s; distinct inputs in a gradient step: "
            "{action_distinct_inputs:.0f} of {action_input_tokens:.0f} tokens, and "
            "{prompt_distinct_inputs:.0f} of {prompt_input_tokens:.0f}".format_map(counts),
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
