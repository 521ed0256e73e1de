"""PRAct's experiments, against a model that follows the reference once a principle says SOLVE."""

import dataclasses
import json
import re
import runpy
import sys
from pathlib import Path

import pytest

import rpo
from rpo.benchmarks import academia

SCRIPTS = Path(__file__).parents[2] / "experiments" / "pract_paper"


@pytest.fixture
def run_script(serve, monkeypatch, tmp_path):
    tasks = {task.goal: task for task in rpo.load("academia", tasks=10).tasks}

    def script(request):
        system, *turns = (message["content"] for message in request["messages"])
        if not turns:  # GEPA's reflection, or a paraphrase.
            return "Other words." if "other words" in system else "```\nSOLVE it.\n```"
        if system == "You coach an agent.":
            return "think: SOLVE it."
        start = max(index for index, text in enumerate(turns) if "Task: " in text)
        task = tasks.get(turns[start].split("Task: ")[1])
        if task and "SOLVE" in system:
            return task.answer.solution[(len(turns) - start) // 2].action
        return "finish(None)"

    monkeypatch.setenv("OPENAI_BASE_URL", serve(script).url)
    monkeypatch.syspath_prepend(SCRIPTS)

    def run_script(name, *arguments):
        defaults = ["--model", "m", "--tasks", "10", "--seeds", "0", "--results", str(tmp_path)]
        monkeypatch.setattr(sys, "argv", [name, *defaults, "--benchmarks", "academia", *arguments])
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")

    return run_script


def run_race(run_script, tmp_path, *agents):
    budgets = "--budget", "30000", "--small-budget", "15000"
    run_script("race.py", "--test-tasks", "2", *budgets, "--only", *agents)
    lines = (tmp_path / "race-academia.md").read_text().replace(",", "").splitlines()[2:]
    return {name: cells for name, *cells in (re.split(r" *\| *", line)[1:-1] for line in lines)}


def test_race_baselines(run_script, tmp_path):
    agents = "ReAct", "Act", "Paraphrase control", "Written principles", "Reflexion", "ExpeL"
    rows = run_race(run_script, tmp_path, *agents)
    assert [rows[name][0][:5] for name in agents[:4]] == ["0.000"] * 4
    assert tuple(rows) == agents and rows["ReAct"][3] == "0"


@pytest.mark.parametrize("agent", ["GEPA", "PRAct-B", "PRAct-T"])
def test_race_optimizers_learn_within_the_budget(run_script, tmp_path, agent):
    if agent == "GEPA":
        pytest.importorskip("gepa")
    *scores, training_tokens, test_tokens = run_race(run_script, tmp_path, agent)[agent]
    assert [score[:5] for score in scores] == ["1.000", "+1.00", "100%"]
    assert int(test_tokens) > 0 and 20_000 < int(training_tokens) + int(test_tokens) < 35_000


def test_race_without_gepa(run_script, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gepa", None)
    with pytest.raises(SystemExit, match="--group experiments"):
        run_script("race.py")
    assert list(run_race(run_script, tmp_path, "PRAct-B, small budget")) == ["PRAct-B small budget"]


def test_results_are_keyed_by_the_resolved_config(run_script, tmp_path, monkeypatch):
    def count_records(*arguments):
        run_script("race.py", "--test-tasks", "2", "--only", "ReAct", *arguments)
        return len((tmp_path / "runs.jsonl").read_text().splitlines())

    assert [count_records(), count_records("--concurrency", "2")] == [1, 1]
    assert [count_records("--max-tokens", "99"), count_records("--temperature", "1")] == [2, 3]

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class ChangedDefault(rpo.options.EvaluationOptions):
        repeats: int = 2

    monkeypatch.setattr(sys.modules["experiment"], "EvaluationOptions", ChangedDefault)
    assert count_records() == 4
    assert json.loads((tmp_path / "runs.jsonl").read_text().splitlines()[-1])["episodes"] == 4
    monkeypatch.setitem(academia.PRINCIPLES, "finish", "A changed principle.")
    assert count_records() == 5


def test_paper_tables_and_figure(run_script, tmp_path):
    for name in ("agents.py", "reflectors.py", "curves.py"):
        run_script(name, "--rounds", "1", "--concurrency", "4")
    assert re.search(
        r"ReAct +\| 0.000.*PRAct-B +\| 1.000", (tmp_path / "table1.md").read_text(), re.S
    )
    assert (tmp_path / "table2.md").read_text().count("| 0.000") == 4
    assert '"curve":[0.0,1.0]' in (tmp_path / "runs.jsonl").read_text()
