"""Figure 4: the training curves of Bilevel-LLM, GFlan and Vanilla PPO."""

import tyro
from study import ITERATIONS, Job, Study

from bilevel_jax.reports import format_results_table, plot_curves

METHODS = [("bilevel", "expert"), ("vanilla-ppo", "none"), ("gflan", "none"), ("bilevel", "guide")]
JOBS = [Job(env, method, thoughts) for method, thoughts in METHODS for env in ITERATIONS]

if __name__ == "__main__":
    study = tyro.cli(Study, description=__doc__)
    groups = study.train_groups(JOBS)
    plot_curves(groups, "returns", study.get_path("figure4.png"))
    study.write_table("figure4.md", format_results_table(groups))
