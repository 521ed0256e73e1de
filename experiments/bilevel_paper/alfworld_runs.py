"""ALFWorld: a warm start on 10 tasks, PPO on 50, and success on the unseen games."""

from pathlib import Path
from typing import Any

import tyro
from study import compute_config_key, train_or_resume

import bilevel_jax
from bilevel_jax.config import DEFAULT_MODEL
from bilevel_jax.reports import format_markdown_table

# GFlan's run also gives the warm start alone: it is that run's first evaluation.
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {"warm_start": 0},
    "all-feedback": {},
    "gflan": {"method": "gflan"},
    "no-answer": {"answer": False},
}


def main(
    data: Path,
    model: str = DEFAULT_MODEL,
    seeds: tuple[int, ...] = (0,),
    iterations: int = 24,
    variants: tuple[str, ...] = tuple(VARIANTS),
    runs: Path = Path("runs/alfworld"),
) -> None:
    """Runs what `runs` lacks, and prints a table. The paper's model is google/flan-t5-large."""
    rows = [["Run", "Seed", "Alone, before PPO", "Alone", "With thoughts", "Seconds"]]
    for variant in variants:
        for seed in seeds:
            options = VARIANTS[variant]
            config = bilevel_jax.Config(
                env="alfworld",
                env_options={"data": data, "answer": options.get("answer", True)},
                method=options.get("method", "bilevel"),
                model=model,
                seed=seed,
                iterations=iterations,
                warm_start=options.get("warm_start", 10),
                eval_interval=iterations,  # The unseen games decide nothing.
                eval_episodes=48,  # Each of them twice.
            )
            directory = runs / Path(model).name / f"{variant}-{seed}-{compute_config_key(config)}"
            summary = train_or_resume(config, directory)
            rates = "untrained_success_rate", "success_rate", "success_rate_with_thoughts"
            cells = ["" if summary[rate] is None else f"{summary[rate]:.1%}" for rate in rates]
            rows.append([variant, str(seed), *cells, f"{summary['wall_seconds']:.0f}"])
    print(format_markdown_table(rows))


if __name__ == "__main__":
    tyro.cli(main)
