"""PRAct's Figure 3: the test reward after each round of RPO-Batch. It selects no round."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from experiment import Experiment, get_paper_options
from matplotlib.figure import Figure

import rpo
from bilevel_jax.reports import compute_standard_error


def measure_curve(benchmark: rpo.Benchmark, llm: rpo.LLM, **options: Any) -> rpo.Result:
    with tempfile.TemporaryDirectory() as directory:
        result = rpo.optimize(benchmark, llm, out=directory, **options)
        lines = Path(directory, "rounds.jsonl").read_text().splitlines()
    call_options = {name: options[name] for name in ("seed", "concurrency")}
    evaluations = (
        rpo.evaluate(benchmark, llm, principles=json.loads(line)["principles"], **call_options)
        for line in lines
    )
    curve = [evaluation.summary["mean_reward"] for evaluation in evaluations]
    return result._replace(summary=result.summary | {"curve": curve})


if __name__ == "__main__":
    experiment = tyro.cli(Experiment, description=__doc__)
    names = [name for name in ("webshop", "academia") if name in experiment.benchmarks]
    figure = Figure(figsize=(4.5 * len(names), 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        benchmark = experiment.load_benchmark(name)
        options = get_paper_options(name) | {"patience": experiment.rounds}
        records = experiment.run_optimizer(benchmark, measure_curve, **options)
        curves = [record["curve"] for record in records]
        rounds = range(experiment.rounds + 1)
        axes.errorbar(rounds, np.mean(curves, axis=0), compute_standard_error(curves), capsize=3)
        note = "\nself-reflecting on the test tasks" * ("reflect_on_test" in options)
        axes.set(title=benchmark.name + note, xlabel="round", ylabel="test reward", xticks=rounds)
    figure.savefig(experiment.results / "figure3.png")
