"""Figure 3: the final return of Bilevel-LLM, the trained baselines and the inference baselines."""

import tyro
from figure4 import JOBS
from study import ITERATIONS, Study

from bilevel_jax.reports import group_records, plot_bars

if __name__ == "__main__":
    study = tyro.cli(Study, description=__doc__)
    records = study.train_jobs(JOBS)
    for env in ITERATIONS:
        for agent in ("act", "cot", "react"):  # The first is the paper's zero-shot baseline.
            records += study.run_baseline(env, agent)
    plot_bars(group_records(records), study.get_path("figure3.png"))
