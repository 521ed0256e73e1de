"""PRAct's Table 1: all agents on the four benchmarks, by the paper's protocol."""

import tyro
from experiment import Experiment, format_score, get_paper_options

from bilevel_jax.reports import format_markdown_table

NOTE = (
    "Outside WebShop, PRAct has self-reflected on the test tasks, with no rewards, as in the paper."
)

if __name__ == "__main__":
    experiment = tyro.cli(Experiment, description=__doc__)
    columns = [["Agent", "Act", "ReAct", "Reflexion", "ExpeL", "PRAct-T", "PRAct-B"]]
    for name in experiment.benchmarks:
        benchmark = experiment.load_benchmark(name)
        agents, options = ("act", "react", "reflexion", "expel"), get_paper_options(name)
        runs = [experiment.run_baseline(benchmark, agent) for agent in agents]
        for method in ("traj", "batch"):
            runs.append(experiment.run_optimizer(benchmark, method=method, **options))
        columns.append([benchmark.name, *map(format_score, runs)])
    table = format_markdown_table(list(zip(*columns, strict=True)))
    experiment.write_table("table1.md", f"{table}\n\n{NOTE}")
