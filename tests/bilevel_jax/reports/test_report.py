import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from matplotlib.figure import Figure

import bilevel_jax
from bilevel_jax.cli.main import main
from bilevel_jax.reports import Record, compute_standard_error, format_estimate, read_records
from bilevel_jax.reports.curves import get_curve, get_metric_label
from bilevel_jax.reports.statistics import compute_band, compute_final_return, compute_interval
from bilevel_jax.reports.tables import escape_markdown

STORED_RUN = Path(__file__).parents[2] / "stored" / "1" / "runs" / "language"  # Two iterations.


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def add_run(tmp_path):
    def add_run(name, **options):
        ignore = shutil.ignore_patterns("checkpoints")
        directory = shutil.copytree(STORED_RUN, tmp_path / "runs" / name, ignore=ignore)
        edit_json(directory / "config.json", **{"seed": 0, "epochs": 4} | options)
        return directory

    return add_run


def get_label_suffixes(directory):
    return [record.label.partition(")")[2] for record in read_records([directory])[0]]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {"iterations": 50, "executor": "dense", "max_input_tokens": 900}, ["", ""]),
        ({}, {"model_revision": "abc", "env_fingerprint": {"actions": 1}}, ["", ""]),
        ({}, {"epochs": 9}, [", epochs=4", ", epochs=9"]),
        ({}, {"own_parts": ["loss"]}, [", own_parts=None", ", own_parts=loss"]),
        ({"env_version": 1}, {"env_version": 2}, [", env_version=1", ", env_version=2"]),
        (
            {"model_revision": "abc"},
            {"model_revision": "def"},
            [", model_revision=abc", ", model_revision=def"],
        ),
        (
            {"action": {"learning_rate": 0.1}},
            {"action": {"learning_rate": 0.2}},
            [", action.learning_rate=0.1", ", action.learning_rate=0.2"],
        ),
    ],
)
def test_only_options_that_change_results_split_a_group(add_run, first, second, expected):
    add_run("a", **first)
    assert get_label_suffixes(add_run("b", seed=1, **second).parent) == expected


def test_different_tables_split_a_group(add_run):
    add_run("a")
    table = add_run("b") / "thoughts.toml"
    table.write_text(table.read_text().replace("row 0", "row 5"))
    assert len(set(get_label_suffixes(table.parent.parent))) == 2


def test_only_the_longest_copy_counts(add_run):
    shorter, longest = add_run("a", iterations=1), add_run("b")
    copy, _ = add_run("c", executor="dense", model_revision="abc"), add_run("d", seed=1)
    first_line = (shorter / "metrics.jsonl").read_text().splitlines()[0]
    (shorter / "metrics.jsonl").write_text(first_line + "\n")
    edit_json(shorter / "summary.json", iterations=1, env_steps=json.loads(first_line)["env_steps"])
    records, excluded = read_records([longest.parent, longest])
    assert [record.summary["iterations"] for record in records] == [2, 2]
    reason = f"has the same options and seed as {longest}"
    assert excluded == {str(shorter): reason, str(copy): reason}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: None,
        lambda text: "",
        lambda text: text[:-20],
        lambda text: text.splitlines(keepends=True)[0],
        lambda text: text.splitlines(keepends=True)[0] * 2,
        lambda text: "[1]\n[2]\n",
        lambda text: text.replace('"action_entropy"', '"other"'),
        lambda text: text.replace('"action_entropy":', '"action_entropy": NaN, "other":'),
    ],
)
def test_damaged_metrics_are_refused_by_name(add_run, tmp_path, damage):
    add_run("a")
    file = add_run("b", seed=1) / "metrics.jsonl"
    text = damage(file.read_text())
    file.unlink() if text is None else file.write_text(text)
    with pytest.raises(bilevel_jax.BilevelError, match=r"b/metrics\.jsonl is damaged"):
        bilevel_jax.report(tmp_path / "runs", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({"iterations": 1}, "stale"), ({"env_steps": 5}, "stale"), ({"success_rate": "1"}, "damaged")],
)
def test_a_stale_or_damaged_summary_is_refused_by_name(add_run, changes, expected):
    edit_json((run := add_run("a")) / "summary.json", **changes)
    with pytest.raises(bilevel_jax.BilevelError, match=rf"a/summary\.json is {expected}"):
        read_records([run])


def test_the_command_writes_tables_and_figures(add_run, tmp_path, capsys):
    for seed, rate in enumerate((0.2, 0.4)):
        counts = {"At <b>home</b> | \x1b": [1, 3]}
        summary = add_run(f"seed{seed}", seed=seed) / "summary.json"
        edit_json(summary, success_rate=rate, questions_by_situation=counts)
    edit_json(add_run("other") / "summary.json", thoughts="$^$")
    (model := tmp_path / "runs" / "model").mkdir()
    (model / "config.json").write_text('{"model_type": "t5"}')
    main(["report", str(tmp_path / "runs"), "--out", str(tmp_path / "out")])
    assert "30.0% [20.0%, 40.0%]" in capsys.readouterr().out
    page = " ".join((tmp_path / "out" / "report.md").read_text().split())
    assert r"| At \<b\>home\</b\> \| | 8 | 25% | 75% |" in page
    assert "| You are at row 0, column 0. |" in page
    for name in ("curves", "bars", "entropy"):
        with PIL.Image.open(tmp_path / "out" / f"{name}.png") as image:
            assert len(image.getcolors(10**6)) > 20


def test_a_run_that_diverged_is_listed(add_run, tmp_path):
    ((diverged := add_run("a")) / "summary.json").unlink()
    assert "runs/a has no summary yet" in bilevel_jax.report(diverged, tmp_path / "out")
    (diverged / "failure.txt").write_text("action_loss is not finite.\n")
    assert "runs/a diverged." in bilevel_jax.report(diverged, tmp_path / "out")
    add_run("b", seed=1)
    results = bilevel_jax.report(diverged.parent, tmp_path / "out")
    assert "runs/a diverged." in results
    assert " 0 of 1 " in results
    assert results in (tmp_path / "out" / "report.md").read_text()


def test_wrong_directories_are_refused(add_run, tmp_path):
    (tmp_path / "report.md").write_text("Mine.")
    with pytest.raises(bilevel_jax.BilevelError, match="would replace"):
        bilevel_jax.report(add_run("a"), tmp_path)
    assert (tmp_path / "report.md").read_text() == "Mine."
    with pytest.raises(bilevel_jax.BilevelError, match="is not a run"):
        bilevel_jax.report(tmp_path / "none", tmp_path / "out")


@pytest.mark.parametrize(("stopped", "expected"), [(False, 0.5), (True, 0.6)])
def test_the_final_return_is_the_mean_of_the_last_third(stopped, expected):
    record = Record("", "", {"env_steps": 60}, [(0, 0), (60, 0.6)], [], stopped)
    assert compute_final_return(record, 600) == pytest.approx(expected)


def test_the_interval_agrees_with_the_standard_error():
    values = np.random.default_rng(1).normal(3, 2, 400)
    assert compute_standard_error([1, 3]) == 1
    expected = values.mean() + 1.96 * compute_standard_error(values) * np.array([-1, 1])
    assert compute_interval(values) == pytest.approx(expected, abs=0.01)
    assert compute_band(values[:, None]).ravel() == pytest.approx(expected, abs=0.03)
    assert format_estimate([5, np.inf, np.inf], "g", np.median) == "never [5, never]"


def test_escaped_text_makes_no_link_or_image():
    assert escape_markdown("![a](http://b) _c_ d_e") == r"\![a]\(http\://b) \_c\_ d_e"


def test_each_x_axis_has_its_own_totals(add_run):
    lines = list(map(json.loads, (STORED_RUN / "metrics.jsonl").read_text().splitlines()))
    (record,), _ = read_records([add_run("a")])
    expected = {
        "steps": [line["env_steps"] for line in lines],
        "episodes": [line["episodes"] for line in lines],
        "seconds": np.cumsum([line["iteration_seconds"] for line in lines]),
    }
    for x, positions in expected.items():
        curve = get_curve(record, "action_loss", x)
        np.testing.assert_allclose(curve.positions, positions)
        assert curve.values.tolist() == [line["action_loss"] for line in lines]


def test_without_an_expert_the_return_is_raw(add_run):
    run = add_run("a", env="/home/ada/worlds.py:Maze", env_options={})
    edit_json(run / "summary.json", normalized_return=None, mean_return=70.0)
    (record,), _ = read_records([run])
    assert (record.environment, get_metric_label(record, "returns")) == ("Maze", "return")
    assert record.returns[-1][1] == 70
    # A run of format version 1 has no raw return, and a panel shows one metric.
    other = add_run("b", env="/home/ben/worlds.py:Maze", env_options={})
    edit_json(other / "summary.json", normalized_return=None)
    records, _ = read_records([run.parent])
    assert {get_metric_label(record, "returns") for record in records} == {"success rate"}
    assert len({record.label for record in records}) == 2


@pytest.mark.parametrize(("suffix", "expected"), [("pdf", b"%PDF"), ("svg", b"<?xml")])
def test_the_command_takes_a_metric_an_axis_and_a_format(add_run, tmp_path, suffix, expected):
    flags = ["--metric", "action_kl", "--x", "episodes", "--format", suffix]
    main(["report", str(add_run("a")), "--out", str(tmp_path / "out"), *flags])
    data = (tmp_path / "out" / f"curves.{suffix}").read_bytes()
    assert data.startswith(expected)
    assert suffix == "pdf" or (b"action kl" in data and b"episodes" in data)
    assert f"(curves.{suffix})" in (tmp_path / "out" / "report.md").read_text()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"metric": "sucess_rate"}, "success_rate"),
        ({"x": "time"}, "seconds"),
        ({"format": "x"}, "pdf"),
    ],
)
def test_an_unknown_choice_is_refused(add_run, tmp_path, options, expected):
    with pytest.raises(bilevel_jax.BilevelError, match=expected):
        bilevel_jax.report(add_run("a"), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_many_long_labels_do_not_overlap(add_run, tmp_path, monkeypatch):
    for index in range(20):
        add_run(str(index), model=f"/models/{'long-name-' * 9}{index}")
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, file: figures.append(figure))
    bilevel_jax.report(tmp_path / "runs", tmp_path / "out")
    assert len(figures) == 3
    for figure in figures:
        figure.draw_without_rendering()
        (axes,) = figure.axes
        texts = [*axes.get_xticklabels(), *axes.get_yticklabels(), *figure.subfigs[0].legends]
        boxes = [text.get_window_extent() for text in texts]
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
        assert min(axes.bbox.size) > 150
