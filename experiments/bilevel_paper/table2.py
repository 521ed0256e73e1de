"""Table 2: the episodes, time and memory that each method needs for 95% on Frozen Lake."""

import numpy as np
import tyro
from study import Job, Study

from bilevel_jax.reports import format_estimate, format_markdown_table

METHODS = [("gflan", "none"), *(("bilevel", source) for source in ("expert", "guide", "llm"))]
METHODS += [("direct-prompt", "llm-direct")]

if __name__ == "__main__":
    study = tyro.cli(Study, description=__doc__)
    rows = [["Method", "Seeds", "Episodes, median", "Seconds, median", "Peak memory, GB"]]
    for label, runs in study.train_groups(Job("frozen-lake", *m) for m in METHODS)[
        "frozen-lake"
    ].items():
        medians = [
            format_estimate([run.summary[name] or np.inf for run in runs], ".0f", np.median)
            for name in ("episodes_to_95", "seconds_to_95")
        ]
        memory = max(run.summary["peak_memory_bytes"] for run in runs) / 1e9
        rows.append([label, str(len(runs)), *medians, f"{memory:.1f}"])
    study.write_table("table2.md", format_markdown_table(rows))
