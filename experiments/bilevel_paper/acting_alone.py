"""The episodes and seconds to 95% success, of the defaults and of their baselines.

python experiments/bilevel_paper/acting_alone.py [--only NAME ...] [--seeds 0 1 2]

It runs what the results lack, resumes an interrupted run, and prints their table.
"""

import fnmatch
import json
import statistics
from pathlib import Path
from typing import Any

import tyro
from study import DIRECTORY, compute_config_key, summarize_run

import bilevel_jax
from bilevel_jax.config import update_config
from bilevel_jax.reports import Record, format_markdown_table, group_records, plot_curves

WORLDS = DIRECTORY / "worlds.py"
KEY_DOOR, WRONG_LAKE, TRAIL, CORRIDOR = (
    f"{WORLDS}:{name}"
    for name in ("MisleadingKeyDoor", "MisleadingLake", "Trail", "MemoryCorridor")
)
LAKE: dict[str, Any] = {"env": "frozen-lake"}
SMALL_ENVS = "frozen-lake", "frozen-lake-8x8", "chain-world", "hanoi"
LARGE_ENVS = "four-room", "overcooked-tomato", "overcooked-salad"
QUESTION_ENVS = "frozen-lake", "chain-world", "hanoi", "trail", *LARGE_ENVS, "overcooked-large"
ALGORITHMS = "ppo", "grpo", "rloo", "gigpo"

# Each job stops at a confirmed 95%, or after `iterations`, by default 60.
JOBS: dict[str, dict[str, Any]] = {
    **{f"alone/{env}": {"env": env} for env in (*SMALL_ENVS, *LARGE_ENVS)},
    "alone/chain-world-partial": {"env": "chain-world-partial", "action_history": 2},
    "alone/key-door": {"env": KEY_DOOR},
    "alone/wrong-advisers": {"env": WRONG_LAKE},
    "alone/smollm2-table": LAKE | {"thoughts": str(DIRECTORY / "tables" / "frozen-lake.toml")},
    "alone/guide": LAKE | {"thoughts": "guide"},
    "alone/bluffing-trail": {"env": TRAIL, "thoughts": "bluffing"},
    **{
        f"thoughts/{env}/{method}": {
            "env": TRAIL if env == "trail" else env,
            "method": method,
            "keep_thoughts": True,
        }
        for env in QUESTION_ENVS
        for method in ("bilevel", "ucb")
    },
    "gflan/frozen-lake": LAKE | {"method": "gflan"},
    "gflan/trail": {"env": TRAIL, "method": "gflan"},
    "gflan/corridor": {"env": CORRIDOR, "method": "gflan", "action_history": 2},
    **{
        f"{method}/{env}": {"env": env, "method": method, "num_envs": 256, "rollout_steps": 32}
        for method in ("gflan", "vanilla-ppo")
        for env in ("hanoi", "frozen-lake-8x8")
    },
    "vanilla-ppo/frozen-lake": LAKE | {"method": "vanilla-ppo"},
    **{
        f"algorithm/{name}": LAKE | {"method": "gflan", "algorithm": name, "num_envs": 64}
        for name in ALGORITHMS
    },
}


def build_config(name: str) -> bilevel_jax.Config:
    config = update_config(bilevel_jax.Config(iterations=60, stop_at_success=0.95), **JOBS[name])
    if config.env.startswith(("four-room", "overcooked")):  # Their evaluations cost minutes.
        config = update_config(config, eval_episodes=20, eval_interval=5)
    return update_config(config, num_envs=int(config.num_envs))  # The same on every device.


def train_seeds(name: str, seeds: tuple[int, ...], results: Path, runs: Path) -> None:
    """Trains the seeds that `results` lacks, which share one compiled program."""
    key = compute_config_key(config := build_config(name))
    stored = {line["seed"] for line in read_results(results, name) if line["key"] == key}
    if missing := [seed for seed in seeds if seed not in stored]:
        for seed, summary in zip(
            missing, bilevel_jax.sweep(config, runs / name / key, seeds=missing), strict=True
        ):
            line = {"name": name, "key": key, "seed": seed} | summarize_run(summary["folder"])
            with results.open("a") as file:
                file.write(json.dumps(line, separators=(",", ":")) + "\n")


def read_results(results: Path, name: str) -> list[dict[str, Any]]:
    """Returns the newest result of each seed of a job."""
    lines = map(json.loads, results.read_text().splitlines() if results.exists() else ())
    by_seed = {line["seed"]: line for line in lines if line["name"] == name}
    return [by_seed[seed] for seed in sorted(by_seed)]


def format_row(name: str, summaries: list[dict[str, Any]]) -> list[str]:
    def format_range(key: str) -> str:
        rates = sorted(s[key] for s in summaries if s[key] is not None)
        return " to ".join(dict.fromkeys(f"{rate:.0%}" for rate in rates[:1] + rates[-1:]))

    def format_median(key: str, decimals: int) -> str:
        median = statistics.median(float("inf") if s[key] is None else s[key] for s in summaries)
        return f"{median:,.{decimals}f}".removesuffix(".0").replace("inf", "never")

    episodes = (
        f">{s['episodes']}" if s["episodes_to_95"] is None else str(s["episodes_to_95"])
        for s in summaries
    )
    medians = format_median("episodes_to_95", 1), format_median("seconds_to_95", 0)
    rates = map(format_range, ("success_rate_without_thoughts", "success_rate_with_thoughts"))
    return [name, ", ".join(episodes), *medians, *rates]


def main(
    only: tuple[str, ...] = ("*",),
    seeds: tuple[int, ...] = (0, 1, 2),
    results: Path = DIRECTORY / "results" / "acting_alone.jsonl",
    runs: Path = Path("runs/acting-alone"),
) -> None:
    """Runs the jobs, and writes their table and the algorithms' figure beside `results`.

    Args:
      only: patterns of the jobs' names, such as `alone/*`. `none` runs nothing.
      seeds: the seeds of each job.
      results: the file of results.
      runs: the directory for the runs.
    """
    for name in (name for pattern in only for name in fnmatch.filter(JOBS, pattern)):
        train_seeds(name, seeds, results, runs)
    rows = [["Job", "Episodes to 95%, by seed", "Median", "Seconds", "No thoughts", "Thoughts"]]
    records = []
    for name in JOBS:
        if lines := read_results(results, name):
            rows.append(format_row(name, [line["summary"] for line in lines]))
        if name.startswith("algorithm/"):
            label = name.removeprefix("algorithm/").upper().replace("GIGPO", "GiGPO")
            fields = (
                (line["summary"], line["returns"], line["entropies"], line["stopped"])
                for line in lines
            )
            records += [Record("frozen-lake, no thoughts", label, *each) for each in fields]
    results.with_suffix(".md").write_text((table := format_markdown_table(rows)) + "\n")
    if records:
        plot_curves(group_records(records), "returns", results.with_name("algorithms.png"))
    print(table)


if __name__ == "__main__":
    tyro.cli(main)
