"""Draws the README's two pictures from the recorded results.

python experiments/pictures.py
"""

import json
from pathlib import Path

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DIRECTORY = Path(__file__).parent
OUTPUT_DIRECTORY = DIRECTORY.parent / "docs" / "pictures"
OUR_COLOR, PEER_COLOR = "#2563c9", "#a3abb5"
# Each job's label, and the best published success on text with such training.
HELD_OUT_JOBS = {
    "frozen-lake-random/rewards": ("Random lakes, rewards alone", 0.85),
    "sokoban/thoughts": ("Sokoban, a solver's hints", 0.746),
    "sokoban/rewards": ("Sokoban, rewards alone", 0.598),
}
SPEED_ROWS = {
    "frozen-lake": "Frozen Lake, steps",
    "hanoi": "Hanoi, steps",
    "overcooked-salad": "Overcooked, steps",
    "one-length": "Inputs that never repeat",
}


def draw_pairs(title: str, names: tuple[str, str], rows: dict[str, list[tuple]]) -> Axes:
    """Draws two bars for each row, ours first. A bar is its value and its label."""
    axes = Figure((5.2, 2.9), dpi=110, layout="constrained").add_subplot()
    for index, color in enumerate((OUR_COLOR, PEER_COLOR)):
        values, labels = zip(*(pair[index] for pair in rows.values()), strict=True)
        positions = [row + 0.4 * index - 0.2 for row in range(len(rows))]
        bars = axes.barh(positions, values, 0.38, color=color, label=names[index])
        axes.bar_label(bars, labels, padding=3, size=9)
    axes.set_yticks(range(len(rows)), list(rows), size=9)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.suptitle(title, size=11)
    axes.figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)
    return axes


def draw_held_out() -> Axes:
    lines = map(json.loads, (DIRECTORY / "levels" / "results.jsonl").read_text().splitlines())
    rates = {line["name"]: line["test_success_rate"] for line in lines}
    rows = {
        label: [(rate, f"{rate:.1%}") for rate in (rates[name], published)]
        for name, (label, published) in HELD_OUT_JOBS.items()
    }
    names = "Flan-T5-small, relative wording", "Best published, in a harder setting"
    axes = draw_pairs("Success on unseen levels, with no hints", names, rows)
    axes.set(xlim=(0, 1.12), xticks=(0, 0.5, 1))
    axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    return axes


def draw_speed() -> Axes:
    results = json.loads((DIRECTORY / "throughput" / "results" / "cpu.json").read_text())["rows"]
    rows = {}
    for name, label in SPEED_ROWS.items():
        row = results[name]
        ours, peer = row["tuned"], max(row["eager"], row.get("compiled", 0))
        rows[label] = [(ours, f"{ours:.3g} ({ours / peer:.2g}x)"), (peer, f"{peer:.1f}")]
    axes = draw_pairs(
        "Trained per second, on two CPU cores", ("bilevel-jax", "PyTorch + PEFT"), rows
    )
    axes.set(xlim=(0, 1.35 * max(pair[0][0] for pair in rows.values())))
    return axes


if __name__ == "__main__":
    for file_name, draw in (("held-out.png", draw_held_out), ("speed.png", draw_speed)):
        draw().figure.savefig(OUTPUT_DIRECTORY / file_name)  # type: ignore[union-attr]
