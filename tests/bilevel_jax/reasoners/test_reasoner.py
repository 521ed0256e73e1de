import random
import re
import threading

import jax.numpy as jnp
import pytest

import bilevel_jax
import envs_jax
from bilevel_jax import BilevelError
from bilevel_jax.cli.main import main
from bilevel_jax.reasoners.cleaning import clean_text
from bilevel_jax.reasoners.table import read_table
from bilevel_jax.selection import select_reasoner
from rpo.testing import RawResponse, completion

LAKE = envs_jax.make("frozen-lake")


def echo_request(request):
    situation, question, *_ = request["messages"][-1]["content"].split("\n")
    return (
        f"Why {situation[11:-1]}?"
        if "Write the one" in question
        else f"{situation[11:]} {question}"
    )


@pytest.fixture
def write_table(serve, tiny_model_directory, tmp_path):
    def write_table(script=echo_request, env="frozen-lake", **options):
        write_table.server = serve(script)
        options = {"policy_model": str(tiny_model_directory), "quiet": True} | options
        return bilevel_jax.write_thoughts(
            env, write_table.server.llm(), write_table.file, **options
        )

    write_table.file = tmp_path / "t.toml"
    return write_table


def load_reasoner(file, method="bilevel", env="frozen-lake", **env_options):
    return select_reasoner(envs_jax.make(env, **env_options), env, method, str(file), None)[1]


def get_thought(reasoner, cell, question):
    indices = reasoner.source.think(None, jnp.int32(cell), question, 0)
    return envs_jax.join_phrases(reasoner.source.phrases, indices)


def read_thought(file, cell, question, **options):
    return get_thought(load_reasoner(file, **options), cell, question)


def test_the_commands_write_questions_and_then_their_table(
    serve, tiny_model_directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    question_list = "Sure:\n1. **Is it {safe}?**\n2. is it (safe)?\n- Where to?\n3. And more?"
    server = serve(
        lambda request: question_list if "different" in str(request) else echo_request(request)
    )
    llm = ["--model", "m", "--base-url", server.url, "--policy-model", str(tiny_model_directory)]
    main(["questions", "frozen-lake", *llm, "--count", "2"])
    assert (tmp_path / "questions.txt").read_text() == "Is it (safe)?\nWhere to?\n"
    (tmp_path / "questions.txt").write_bytes("Is it (safe)?\r\n\r\nWhere to?".encode("utf-8-sig"))
    main(["thoughts", "frozen-lake", *llm, "--questions", "questions.txt", "--concurrency", "4"])
    out, err = capsys.readouterr()
    assert "32 thoughts to write, in 32 calls" in err and "reasoner: 32 calls" in out
    assert LAKE.task in server.requests[-1]["messages"][0]["content"]
    assert read_thought("thoughts.toml", 6, 1) == "row 1, column 2. Where to?"
    assert load_reasoner("thoughts.toml").questions == (
        "Is it (safe)?",
        "Where to?",
    )


def test_a_direct_table_has_a_question_for_each_situation(write_table):
    write_table(direct=True)
    assert (
        read_thought(write_table.file, 6, 0, method="direct-prompt")
        == "row 1, column 2. Why row 1, column 2?"
    )
    for thoughts, method in ((write_table.file, "bilevel"), ("expert", "direct-prompt")):
        with pytest.raises(BilevelError, match="--direct"):
            load_reasoner(thoughts, method)


def test_a_reply_cut_by_the_token_cap_gives_its_first_sentence(write_table):
    write_table(lambda request: completion("Go down. Then go right" + ", down" * 100, "length"))
    assert read_thought(write_table.file, 0, 0) == "Go down."


def test_missing_thoughts_are_refused_and_filled_without_touching_edits(write_table):
    def fail_twice(request):
        if "row 1, column 2.\nHow far" in request["messages"][-1]["content"]:
            return completion("It is very", "length")
        return (
            RawResponse(500, "")
            if "row 3, column 3.\nIs" in str(request["messages"][-1]["content"])
            else echo_request(request)
        )

    expected = "lacks 2 of its thoughts, first that for 'You are at row 1, column 2.' and 'How far"
    with pytest.raises(BilevelError, match=expected):
        write_table(fail_twice)
    with pytest.raises(BilevelError, match=expected):
        read_thought(write_table.file, 0, 0)
    write_table.file.write_text(
        write_table.file.read_text().replace("row 0, column 0. Where is the goal?", "Mine.")
    )
    assert write_table()["written"] == len(write_table.server.requests) == 2
    assert read_thought(write_table.file, 0, 0) == "Mine."
    with pytest.raises(BilevelError, match="other questions"):
        write_table(questions=["New?"])


def test_a_budget_keeps_what_it_paid_for(write_table):
    with pytest.raises(BilevelError, match="lacks"):
        write_table(budget=1000, concurrency=1)
    paid_count = len(write_table.server.requests)
    assert 0 < paid_count < 64 and write_table()["written"] == 64 - paid_count


def test_what_flan_t5_cannot_read_is_changed_visibly(write_table):
    reply = "Go {left} ~\n as 1 < 2 \N{SNOWMAN}. " + "And on " * 40
    assert write_table(lambda request: reply)["changed"] == 64
    assert read_thought(write_table.file, 0, 0) == "Go (left) as 1 is less than 2 ."
    assert (
        read_table(write_table.file).originals[LAKE.situations[0]][LAKE.questions[0]]
        == reply.strip()
    )


def test_any_cleaned_text_is_a_phrase_that_fits(tiny_model):
    generator = random.Random(0)
    pieces = [
        "</s>",
        "<pad>",
        "<extra_id_0>",
        "word",
        ". ",
        " ",
        "\n",
        *map(chr, range(0, 9000, 7)),
    ]
    for _ in range(300):
        text = "".join(generator.choices(pieces, [60] * 7 + [1] * (len(pieces) - 7), k=20))
        assert (
            len(
                tiny_model.tokenizer.encode_phrases([clean_text(text, tiny_model.tokenizer, 12)])[0]
            )
            <= 12
        )


def test_a_table_as_editors_save_it(write_table):
    write_table()
    text = (
        write_table.file.read_text().replace("\n", "\r\n\r\n").replace("You are at", "you  ARE at")
    )
    write_table.file.write_bytes(
        re.sub(r'"Where is the goal\?" = "r', '"where is the goal?" = "r', text).encode("utf-8-sig")
    )
    assert read_thought(write_table.file, 6, 0) == "row 1, column 2. Where is the goal?"


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("", "", {"env": "hanoi"}, "made for frozen-lake at version 1, but this is hanoi"),
        ("", "", {"map": "8x8"}, "made for frozen-lake with other options"),
        (
            "env_version = 1",
            "env_version = 0",
            {},
            "at version 0, but this is frozen-lake at version 1",
        ),
        ("format_version = 1", "format_version = 2", {}, "Upgrade"),
        (
            'row 3, column 3."]',
            'row 9."]',
            {},
            "a situation that doesn't belong in it: 'You are at row 9.'",
        ),
        ('"row 0, column 0. How far is it?"', '" "', {}, "lacks 1 of its thoughts"),
        (
            '"row 0, column 0. How far is it?"',
            "3",
            {},
            "How far is it.: Input should be a valid string",
        ),
        ("[principles]", "[principles", {}, "line 7"),
        ("[principles]", f"a = {'[' * 5000}{']' * 5000}\n[principles]", {}, "nested more than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_table_is_refused_by_name(write_table, old, new, options, message):
    write_table()
    write_table.file.write_text(write_table.file.read_text().replace(old, new))
    with pytest.raises(BilevelError, match=message):
        load_reasoner(write_table.file, **options)


def test_questions_are_matched_by_text_after_their_lines_are_swapped(write_table):
    write_table()
    first, second = (f'"{question}" = ""\n' for question in LAKE.questions[:2])
    write_table.file.write_text(
        write_table.file.read_text().replace(first + second, second + first)
    )
    swapped = load_reasoner(write_table.file)
    assert swapped.questions[0] == LAKE.questions[1]
    reasoner = swapped.reorder_questions(LAKE.questions)
    for index, question in enumerate(LAKE.questions):
        assert get_thought(reasoner, 6, index) == f"row 1, column 2. {question}"
    assert write_table(questions=LAKE.questions)["written"] == 0


@pytest.mark.parametrize(
    ("command", "expected_count"),
    [("thoughts --out t.toml", 64), ("questions --out q.txt --count 3", 3)],
)
def test_a_killed_command_repeats_only_the_request_in_flight(
    serve, start_python, tiny_model_directory, tmp_path, monkeypatch, command, expected_count
):
    killed = threading.Event()

    def kill_at_third_request(request):
        if len(server.requests) == 3:
            process.kill()
            process.wait()
            killed.set()
        return f"Is it {len(server.requests)}?"

    server = serve(kill_at_third_request)  # It reports no identity.
    (directory := tmp_path / "work").mkdir()
    monkeypatch.chdir(directory)
    arguments = [*command.split(), "frozen-lake", "--model", "m", "--base-url", server.url]
    arguments += ["--policy-model", str(tiny_model_directory), "--concurrency", "1"]
    process = start_python("-m", "bilevel_jax", *arguments)
    output = process.communicate()[0]
    assert killed.wait(10), output
    main(arguments)
    assert len(server.requests) == expected_count + 1
    (file,) = directory.iterdir()
    assert "Is it 1?" in file.read_text()
