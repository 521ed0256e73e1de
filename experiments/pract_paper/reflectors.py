"""PRAct's Table 2: the self and the reward reflector on WebShop."""

import tyro
from experiment import Experiment, format_score, get_paper_options

import rpo
from bilevel_jax.reports import format_markdown_table

if __name__ == "__main__":
    experiment = tyro.cli(Experiment, description=__doc__)
    benchmark = experiment.load_benchmark("webshop")
    rows = [["Reflector", "Method", benchmark.name]]
    for reflector in ("self", "reward"):
        for method in ("traj", "batch"):
            options = get_paper_options("webshop") | {"reflector": reflector}
            records = experiment.run_optimizer(benchmark, rpo.optimize, method=method, **options)
            rows.append([reflector, method, format_score(records)])
    experiment.write_table("table2.md", format_markdown_table(rows))
