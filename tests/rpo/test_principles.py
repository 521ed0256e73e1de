import random

import pytest

import rpo
from rpo.principles import diff_principles, resolve_principles, serialize_principles

CLEAN = "## search\nUse café's names.\nBe brief.\n\n## A to B\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "  \r").encode(),
        (
            "# Mine\n\n" + CLEAN.replace("## search", "##Search\n").replace("A to B\n", "a TO b")
        ).encode(),
    ],
)
def test_file_variants_give_the_same_principles(tmp_path, content):
    (tmp_path / "p.md").write_bytes(content)
    expected = {"search": "Use café's names.\nBe brief.", "A to B": ""}
    assert resolve_principles(tmp_path / "p.md", ["search", "A to B"]) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"## serch\nx", "Did you mean 'search'"),
        (b"## search\nx\n## SEARCH\ny", "line 3: a second heading"),
        (b"## search\nx\n### thinkk\ny", "no such action"),
        (b"search: x", "line 1: text before"),
        (b"", "no `## action` heading"),
        (CLEAN.encode("utf-16"), "as UTF-8"),
        (b"#" * 1_000_001, "limit of 1 MB"),
    ],
    ids=range(7),
)
def test_invalid_file_names_the_cause(tmp_path, content, message):
    (tmp_path / "p.md").write_bytes(content)
    with pytest.raises(rpo.RpoError, match=message):
        resolve_principles(tmp_path / "p.md", ["search"])


@pytest.mark.parametrize(
    "heading",
    [
        "### finish",
        "# Finish",
        "#### `finish`:",
        "###finish",
        "### finish(answer)",
        "**finish**",
        "finish\n---",
    ],
)
def test_heading_of_another_style_starts_a_principle(tmp_path, heading):
    (tmp_path / "p.md").write_text(f"## search\nOnce.\n### Example\nAda.\n\n{heading}\nLast.")
    expected = {"search": "Once.\n### Example\nAda.", "finish": "Last."}
    assert resolve_principles(tmp_path / "p.md", ["search", "finish"]) == expected


def test_third_level_heading_without_action_names(tmp_path):
    (tmp_path / "p.md").write_text("# Mine\n## search\nOnce.\n### finish\nLast.")
    assert rpo.read_principles(tmp_path / "p.md") == {"search": "Once.", "finish": "Last."}


def test_serialization_round_trip(tmp_path):
    generator = random.Random(0)
    for _ in range(300):
        parts = generator.choices(["## b", "#", "\\", "x\n", "\n", " y", "\\## b", " ## b"], k=6)
        principles = {"a": "".join(parts).strip(), "b": "Own."}
        (tmp_path / "p.md").write_text(serialize_principles(principles))
        assert rpo.read_principles(tmp_path / "p.md") == principles


def test_diff_shows_only_changed_principles():
    assert (
        diff_principles({"a": "Same.", "b": "Old."}, {"a": "Same.", "b": "New."})
        == " ## b\n-Old.\n+New."
    )
