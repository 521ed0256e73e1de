"""Figure 5: (a) other prompt policies, (b) Direct-Prompt-LLM, (c) an MLP as the action policy."""

import tyro
from study import Job, Study

from bilevel_jax.reports import format_results_table, plot_curves

ENVS = "frozen-lake", "chain-world", "hanoi"
PANELS = {
    "a": [(method, "expert") for method in ("bilevel", "bilevel-paper", "random", "ucb")],
    "b": [("bilevel", "llm"), ("direct-prompt", "llm-direct")],
    "c": [("bilevel", "expert"), ("symbolic", "expert"), ("vanilla-ppo", "none")],
}

if __name__ == "__main__":
    study = tyro.cli(Study, description=__doc__)
    for panel, methods in PANELS.items():
        groups = study.train_groups(
            Job(env, *each) for env in ENVS for each in [*methods, ("gflan", "none")]
        )
        plot_curves(groups, "returns", study.get_path(f"figure5{panel}.png"))
        study.write_table(f"figure5{panel}.md", format_results_table(groups))
