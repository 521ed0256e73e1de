"""Bilevel against GFlan with an LLM as the reasoner, and Figure 6b: the LLM's own questions.

python experiments/bilevel_paper/real_reasoner.py [--model NAME]

It resumes. `--model`, at $OPENAI_BASE_URL or as local:MODEL, is needed only for missing tables.
"""

import dataclasses
from pathlib import Path

import tyro

import bilevel_jax
import rpo
from bilevel_jax.reports import format_results_table, group_records, plot_curves, read_records

DIRECTORY = Path(__file__).parent
ENV = f"{DIRECTORY / 'parcels.py'}:Parcels"
WRITTEN_TABLE, AUTO_TABLE = (DIRECTORY / "tables" / f"parcels{x}.toml" for x in ("", "-auto"))
JOBS = {
    "GFlan": ("gflan", None),
    "Bilevel, written questions": ("bilevel", str(WRITTEN_TABLE)),
    "Bilevel, the LLM's questions": ("bilevel", str(AUTO_TABLE)),
}


def write_tables(model: str) -> None:
    llm = rpo.LLM(model, temperature=0, max_tokens=100)
    if not (questions := AUTO_TABLE.with_suffix(".txt")).exists():
        bilevel_jax.write_questions(ENV, llm, questions, count=3)
    for table, source in ((WRITTEN_TABLE, None), (AUTO_TABLE, questions)):
        bilevel_jax.write_thoughts(ENV, llm, table, questions=source, concurrency=1)
        table.write_text(table.read_text().replace(f"{DIRECTORY}/", ""))


def main(
    model: str | None = None,
    seeds: tuple[int, ...] = (0, 1, 2),
    iterations: int = 20,
    runs: Path = Path("runs/real-reasoner"),
    results: Path = DIRECTORY / "results",
) -> None:
    """Trains each job until it wins 95% with no thoughts, or for `iterations`."""
    if model:
        write_tables(model)
    base = bilevel_jax.Config(env=ENV, num_envs=8, iterations=iterations, stop_at_success=0.95)
    records = []
    for index, (label, (method, thoughts)) in enumerate(JOBS.items()):
        config = dataclasses.replace(base, method=method, thoughts=thoughts)  # type: ignore[arg-type]
        bilevel_jax.sweep(config, directory := runs / str(index), seeds=seeds)
        records += [dataclasses.replace(r, label=label) for r in read_records([directory])[0]]
    groups = group_records(records)
    plot_curves(groups, "success_rate", results / "real_reasoner.png", "episodes")
    (results / "real_reasoner.md").write_text((table := format_results_table(groups)) + "\n")
    print(table)


if __name__ == "__main__":
    tyro.cli(main)
