"""Figure 6: (a) entropy against the environment's reward, (b) questions that an LLM wrote."""

import tyro
from figure5 import ENVS
from study import Job, Study

from bilevel_jax.reports import format_results_table, plot_curves

if __name__ == "__main__":
    study = tyro.cli(Study, description=__doc__)
    groups = study.train_groups(
        Job(env, m, "expert") for env in ENVS for m in ("bilevel", "env-reward")
    )
    plot_curves(groups, "returns", study.get_path("figure6a.png"))
    plot_curves(groups, "entropies", study.get_path("figure6a-entropy.png"))
    study.write_table("figure6a.md", format_results_table(groups))

    env = "overcooked-salad" if study.budget == "paper" else "frozen-lake"
    groups = study.train_groups(Job(env, thoughts=kind) for kind in ("llm", "llm-auto"))
    if len(groups.get(env, ())) == 2:
        plot_curves(groups, "returns", study.get_path("figure6b.png"))
        study.write_table("figure6b.md", format_results_table(groups))
