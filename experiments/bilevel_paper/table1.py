"""Table 1: the LLM tokens of training Bilevel-LLM on Hanoi, and of 20 episodes of ReAct."""

import json

import tyro
from study import Job, Study

from bilevel_jax.reports import format_estimate, format_markdown_table

if __name__ == "__main__":
    study = tyro.cli(Study, description=__doc__)
    rows = [["Method", "Normalised return", "Tokens"]]
    for runs in (
        study.train_jobs([Job("hanoi", thoughts="llm")]),
        study.run_baseline("hanoi", "react"),
    ):
        if runs:
            counts = runs[0].summary
            if "total_tokens" not in counts and (table := study.get_thought_table("hanoi", "llm")):
                counts = json.loads(table.with_suffix(".json").read_text())
            returns = format_estimate([run.returns[-1][1] for run in runs], ".2f")
            rows.append([runs[0].label, returns, f"{counts['total_tokens']:,}"])
    study.write_table("table1.md", format_markdown_table(rows))
