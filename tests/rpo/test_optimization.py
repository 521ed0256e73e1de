import dataclasses
import json
import re

import pytest

import rpo
from rpo.replies import parse_edits
from rpo.revision import MAX_INPUT_LENGTH
from rpo.testing import RawResponse, completion


def get_prompts(server, model=None):
    requests = [r for r in server.requests if model in (None, r["model"])]
    return ["\n".join(message["content"] for message in r["messages"]) for r in requests]


def run_optimization(benchmark, server, **options):
    roles = {f"{role}_llm": server.llm(role) for role in ("reflector", "optimizer")}
    options = {"rounds": 1, "batch_size": 3, "quiet": True} | options
    return rpo.optimize(benchmark, server.llm("executor"), **roles, **options)


def read_records(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.parametrize("reflector", ["reward", "self"])
@pytest.mark.parametrize(("method", "calls"), [("traj", 3 + 1), ("batch", 1)])
def test_calls_follow_the_equations(serve, doubling, build_model, method, calls, reflector):
    server = serve(build_model())
    initial_principles = {"double": "Call it first."}
    result = run_optimization(
        doubling, server, method=method, reflector=reflector, principles=initial_principles
    )
    reflections, optimisations = get_prompts(server, "reflector"), get_prompts(server, "optimizer")
    assert (len(reflections), len(optimisations)) == (3, calls)
    assert all("Call it first." in text for text in get_prompts(server))  # P is in Eqs. 1 to 4.
    assert [text.count("Task: Double") for text in reflections] == [1, 1, 1]
    reflection_counts = [text.count("it guessed") for text in optimisations]
    assert reflection_counts == ([1, 1, 1, 0] if method == "traj" else [3])
    assert optimisations[-1].count("TRUST") == (3 if method == "traj" else 0)
    assert all(("Reward" in text) == (reflector == "reward") for text in reflections)
    assert result.principles == initial_principles | {"finish": "TRUST the tool.", "think": ""}
    assert result.summary["mean_reward"] == 1
    for role, usage in result.summary["tokens"].items():
        assert usage["prompt_tokens"] == sum(
            len(text.split()) for text in get_prompts(server, role)
        )


def test_splits_are_disjoint_and_the_test_runs_once(serve, doubling, build_model, tmp_path):
    run_optimization(doubling, serve(build_model()), rounds=3, batch_size=4, out=tmp_path / "run")
    episodes = read_records(tmp_path / "run" / "episodes.jsonl")
    stages = {
        stage: [line["task"] for line in episodes if line["stage"].startswith(stage)]
        for stage in ("round", "validation", "test")
    }
    assert [len(set(tasks)) for tasks in stages.values()] == [12, 4, 4]
    assert len(set().union(*stages.values())) == 20
    assert len(stages["test"]) == 4 and {line["stage"] for line in episodes[-4:]} == {"test"}


def test_equal_tasks_are_in_the_same_split(doubling):
    duplicated = dataclasses.replace(doubling, tasks=[*doubling.tasks, *doubling.tasks])
    goals = [
        {duplicated.tasks[n].goal for n in duplicated.split(s)}
        for s in ("train", "validation", "test")
    ]
    assert sum(map(len, goals)) == 20


def test_self_reflection_is_independent_of_rewards(serve, doubling, build_model):
    def run_with_reward(reward):
        server = serve(build_model("finish: TRUST it.", "finish: GUESS.", "double: Again."))
        benchmark = rpo.with_tools([len], doubling.tasks, reward)
        result = run_optimization(benchmark, server, reflector="self", rounds=3, patience=1)
        return sorted(get_prompts(server)), result.principles

    assert run_with_reward(lambda *_: 0.0) == run_with_reward(
        lambda task, answer, _: float(answer != 0) + task.answer
    )


def test_worse_edit_is_reverted_and_early_stopping_ends_the_search(
    serve, doubling, build_model, tmp_path, capsys
):
    server = serve(build_model("finish: TRUST it.", "double: GUESS.", "think: Briefly."))
    result = run_optimization(
        doubling, server, rounds=9, patience=2, out=tmp_path / "run", quiet=False
    )
    rounds = read_records(tmp_path / "run" / "rounds.jsonl")
    assert [line["verdict"] for line in rounds] == ["start", "kept", "undone", "kept"]
    assert result.summary["validation_rewards"] == [0, 1, 0, 1]
    assert result.summary["stopped_by"] == "patience"
    assert result.principles == {"double": "", "finish": "TRUST it.", "think": "Briefly."}
    assert rpo.read_principles(tmp_path / "run" / "principles.md") == result.principles
    assert " ## double\n+GUESS." in capsys.readouterr().err


def test_copied_principles_cause_a_request_for_the_remaining_actions(serve, doubling, build_model):
    model = build_model("double: Once.", "double: Twice.\nfinish: TRUST it.")
    server = serve(lambda request: model(request).replace("it guessed", "finish was early"))
    result = run_optimization(doubling, server, principles={"double": "Once."})
    first, second = get_prompts(server, "optimizer")
    assert "Once." in first and "Once." not in second and "Doubles a number" not in second
    assert result.principles == {"double": "Once.", "finish": "TRUST it.", "think": ""}


def test_plain_mode_rewrites_all_principles_and_accepts_a_worse_edit(serve, doubling, build_model):
    server = serve(build_model("finish: TRUST it.", "double: Erased the rest.", "No change."))
    result = run_optimization(doubling, server, rounds=3, plain=True)
    last = get_prompts(server, "optimizer")[-1]
    assert "Erased the rest." in last and "TRUST" not in last
    assert (result.summary["best_round"], result.summary["mean_reward"]) == (1, 1)


@pytest.mark.parametrize("plain", [False, True])
def test_reflection_input_is_bounded(serve, doubling, build_model, plain):
    def double(number: int) -> str:
        return "word " * 20_000

    server = serve(build_model())
    run_optimization(rpo.with_tools([double], doubling.tasks), server, plain=plain)
    max_length = max(map(len, get_prompts(server, "reflector")))
    assert (
        max_length > 100_000 if plain else MAX_INPUT_LENGTH < max_length < MAX_INPUT_LENGTH + 3000
    )


@pytest.mark.parametrize(
    "failure",
    [
        RawResponse(500, "down"),
        completion(""),
        completion("finish: TRUST", "length"),
        "I have no idea.",
    ],
)
def test_run_without_a_successful_round_is_an_error(
    serve, doubling, build_model, failure, tmp_path
):
    model = build_model()
    server = serve(lambda request: failure if request["model"] == "optimizer" else model(request))
    with pytest.raises(rpo.RpoError, match="No round produced principles"):
        run_optimization(doubling, server, rounds=2, out=tmp_path / "run")
    assert not (tmp_path / "run" / "summary.json").exists()


def test_failed_round_is_counted(serve, doubling, build_model):
    summary = run_optimization(
        doubling, serve(build_model("Hm.", "finish: TRUST it.")), rounds=2
    ).summary
    assert (summary["failed_rounds"], summary["best_round"], summary["mean_reward"]) == (1, 2, 1)


def test_budget_stops_with_the_best_principles_and_a_test_score(
    serve, doubling, build_model, tmp_path
):
    server = serve(build_model("finish: TRUST it.", *(f"think: Idea {n}." for n in range(50))))
    options = {"rounds": 50, "patience": 50, "concurrency": 1, "out": tmp_path / "run"}
    summary = run_optimization(doubling, server, budget=6000, **options).summary
    assert summary["stopped_by"] == "budget" and 0 < summary["rounds"] < 10
    assert 5000 < summary["total_tokens"] <= 6000 and summary["mean_reward"] == 1
    resumed = run_optimization(doubling, server, budget=12_000, **options).summary
    assert resumed["rounds"] > summary["rounds"] and resumed["cached_tokens"] > 4000
    assert json.loads((tmp_path / "run/earlier-1/summary.json").read_text()) == summary


def test_insufficient_budget_gives_no_score(serve, doubling, build_model):
    summary = run_optimization(doubling, serve(build_model()), budget=10).summary
    assert (summary["stopped_by"], summary["rounds"], summary["mean_reward"]) == ("budget", 0, None)


def test_tasks_without_answers_use_the_self_reflector(serve, doubling, build_model):
    benchmark = rpo.with_tools([len], [task.goal for task in doubling.tasks[:2]])
    result = run_optimization(benchmark, serve(build_model()))
    assert result.principles["finish"] and result.summary["mean_reward"] is None
    with pytest.raises(rpo.RpoError, match="needs rewards"):
        run_optimization(benchmark, serve(build_model()), reflector="reward")


def test_reflect_on_test_uses_the_test_tasks(serve, doubling, build_model):
    server = serve(build_model())
    run_optimization(doubling, server, reflector="self", reflect_on_test=True)
    goals = {re.search(r"Double \d+\.", text)[0] for text in get_prompts(server, "executor")}
    assert goals == {doubling.tasks[number].goal for number in doubling.split("test")}


@pytest.mark.parametrize(
    "reply",
    [
        "search: Be brief.",
        "Here you go:\n\n1. **Search**: Be brief.\n\nI hope that this helps!",
        "- `search(query: str)`: Be brief.\n- fly: Flap.\n- search_all: No change.",
        "1. search: Be brief.\n2. fly: Flap.",
        "## search\nBe brief.",
        "- search(query: str): Finds things.\n  Principle: Be brief.",
        '{\n  "search": "Be brief.",\n}',
        "Principle for search: Be\n  brief.",
        f"search: Be brief.\nsearch_all: {'long ' * 300}",
    ],
)
def test_parse_edits(reply):
    assert parse_edits(reply, ["search", "search_all"]) == {"search": "Be brief."}
