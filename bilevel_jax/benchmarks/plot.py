"""The plot of a benchmark's scaling."""

import os
from typing import Any

from matplotlib.figure import Figure

from bilevel_jax.errors import BilevelError
from bilevel_jax.execution.processes import run_on_primary_process


@run_on_primary_process
def plot_scaling(result: dict[str, Any], file: str | os.PathLike[str]) -> None:
    """Draws the whole iteration's speed against the number of environments."""
    counts, rates = ([point[key] for point in result["scaling"]] for key in ("num_envs", "rate"))
    config, figure = result["config"], Figure(figsize=(6, 3.6), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.loglog(counts, rates, marker="o")
    for count, rate in zip(counts, rates, strict=True):
        axes.annotate(
            f"{rate:,.0f}", (count, rate), (0, 7), textcoords="offset points", ha="center"
        )
    axes.margins(0.1, 0.15)
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.set_xticks([], minor=True)
    axes.set_xlabel(f"environments, {config['rollout_steps']} steps each")
    axes.set_ylabel("steps a second, updates included")
    model = config["model"] + " (random weights)" * result["random_weights"]
    hardware = "{devices} x {device}, {precision}".format_map(result)
    axes.set_title(f"{config['env']}, {model}, {hardware}", size="medium", parse_math=False)
    axes.grid(alpha=0.3)
    try:
        figure.savefig(file)
    except (OSError, ValueError) as error:
        raise BilevelError(f"Can't write the plot {file}: {error}") from error
