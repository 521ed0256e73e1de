"""Trains on the tasks with levels, and measures each final policy alone on the `test` levels.

python experiments/levels/held_out.py [--only NAME ...] [--seeds 1]

It runs what the results lack, resumes an interrupted run, and prints their table.
"""

import fnmatch
import json
from pathlib import Path
from typing import Any

import jax
import tyro

import bilevel_jax
from bilevel_jax.config import update_config
from bilevel_jax.reports import format_markdown_table

RESULTS = Path(__file__).parent / "results.jsonl"
NUM_ENVS, LENGTH_OPTIONS = 32, ("iterations", "warm_start", "warm_start_batches")
TEST_EPISODES = {"babyai-goto": 400, "babyai-mixed": 200}  # Their episodes are long.
GFLAN, GRID = {"method": "gflan"}, {"env_options": {"observation": "grid"}}
EXPLORING = {"action.entropy_bonus": 0.1, "action.discount": 0.85, "action.gae_lambda": 0.8}
EXPLORING |= {"eval_interval": 15, "eval_episodes": 100}
MLP = {"method": "vanilla-ppo", "epochs": 1, "minibatch_size": 32, "action.advantage_floor": 0.05}
MLP |= {"action.entropy_bonus": 0.05, "action.discount": 0.8, "action.gae_lambda": 0.6}
SUPERVISED = GFLAN | {"iterations": 0, "warm_start": 2000, "warm_start_batches": 30}
MEMORYLESS = {"action_history": 0, "eval_episodes": 20}
# An iteration or a batch has 256 steps. These lengths take up to about two hours on one core.
JOBS: dict[str, dict[str, Any]] = {
    "frozen-lake-random/rewards": GFLAN | {"iterations": 54, "stop_at_success": 0.96},
    "sokoban/rewards": GFLAN | EXPLORING | {"iterations": 150},
    "sokoban/rewards-grid": GFLAN | EXPLORING | GRID | {"iterations": 30},
    "sokoban/thoughts": {"iterations": 16},
    "sokoban/mlp": MLP | {"iterations": 480, "eval_interval": 20},
    "babyai-goto/supervised": SUPERVISED | MEMORYLESS,
    "babyai-mixed/supervised": SUPERVISED | MEMORYLESS,
}


def run_job(name: str, seed: int, scale: int, directory: Path) -> dict[str, Any]:
    config = bilevel_jax.Config(env=name.partition("/")[0], seed=seed, num_envs=NUM_ENVS)
    if (directory / "config.json").exists():
        summary = bilevel_jax.resume(directory)
    else:
        lengths = {k: scale * v for k, v in JOBS[name].items() if k in LENGTH_OPTIONS}
        summary = bilevel_jax.train(update_config(config, **JOBS[name] | lengths), directory)
    episode_count = TEST_EPISODES.get(config.env, 1000)
    test = bilevel_jax.evaluate(directory, split="test", episodes=episode_count)
    lines = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
    curve = {0: summary["untrained_success_rate"]}
    curve |= {line["episodes"]: line["success_rate"] for line in lines if "success_rate" in line}
    curve[summary["episodes"]] = summary["success_rate"]
    return {
        "name": name,
        "seed": seed,
        "device": jax.devices()[0].device_kind,
        **{key: summary[key] for key in ("episodes", "env_steps", "wall_seconds", "precision")},
        "test_success_rate": test["success_rate"],
        "test_interval": test["success_interval"],
        "validation_curve": list(curve.items()),
    }


def main(
    only: tuple[str, ...] = ("*",),
    seeds: tuple[int, ...] = (1,),
    scale: int = 1,
    results: Path = RESULTS,
    runs: Path = Path("runs/held-out"),
) -> None:
    """Runs the jobs, and prints all results.

    Args:
      only: patterns of the jobs' names, such as `sokoban/*`. `none` runs nothing.
      seeds: the seeds of each job.
      scale: multiplies each job's length. Give it other `results` and `runs`.
      results: the file of results. Delete a line to run it again.
      runs: the directory for the runs.
    """
    lines = list(map(json.loads, results.read_text().splitlines() if results.exists() else ()))
    for name in (name for pattern in only for name in fnmatch.filter(JOBS, pattern)):
        for seed in sorted({*seeds} - {line["seed"] for line in lines if line["name"] == name}):
            lines.append(run_job(name, seed, scale, runs / name / f"seed={seed}"))
            with results.open("a") as file:
                file.write(json.dumps(lines[-1], separators=(",", ":")) + "\n")
    rows = [["Job", "Seed", "Success on test", "Episodes", "Steps", "Seconds", "Device"]]
    for line in lines:
        rate = "{:.1%} [{:.1%}, {:.1%}]".format(line["test_success_rate"], *line["test_interval"])
        counts = (f"{line[key]:,.0f}" for key in ("episodes", "env_steps", "wall_seconds"))
        rows.append([line["name"], str(line["seed"]), rate, *counts, line["device"]])
    print(format_markdown_table(rows))


if __name__ == "__main__":
    tyro.cli(main)
