import json
import sys

import pytest

import rpo
from rpo import cli

DOMAIN_NAMES = "academia", "movie", "weather"


def format_task_line(goal="Which?", subgoals=(1,), tool="movie", **config):
    info = {"answer": 1, "tool": tool, "goal_type": 0, "init_config": config or None}
    return json.dumps({"id": 0, "goal": goal, "subgoals": subgoals, "additional_info": info})


@pytest.mark.parametrize("use_real_data", [False, True])
@pytest.mark.parametrize("name", DOMAIN_NAMES)
def test_reference_solution_scores_1_and_no_answer_0(
    name, use_real_data, find_real_data, run_actions
):
    benchmark = rpo.load(
        name, tasks=250, **({"data": find_real_data(name)} if use_real_data else {})
    )
    assert benchmark.name == f"{name} ({'local' if use_real_data else 'generated'})"
    for task in benchmark.tasks:
        solution = task.answer.solution
        observations, reward = run_actions(benchmark, task, *(step.action for step in solution))
        assert (observations, reward) == ([step.observation for step in solution], 1)
        assert run_actions(benchmark, task, "finish(None)")[1] == 0
    assert {len(task.answer.solution) - 1 for task in benchmark.tasks} == {2, 3, 4}
    assert len(benchmark.split("test")) == 50
    assert benchmark.examples[0].goal not in {task.goal for task in benchmark.tasks}


@pytest.mark.parametrize("name", [*DOMAIN_NAMES, "webshop"])
def test_no_model_sees_the_ground_truth(name, serve):
    """With other answers, self-reflection sends identical requests."""
    benchmark = rpo.load(name, tasks=10)
    first_action = benchmark.actions[0].name
    actions = [step.action for step in benchmark.examples[0].steps]

    def script(request):
        if request["messages"][0]["content"] == "You coach an agent.":
            return f"{first_action}: Think first."
        return actions[len(request["messages"]) // 2 % len(actions)]

    def collect_requests(tasks):
        server = serve(script)
        modified = rpo.Benchmark(**vars(benchmark) | {"tasks": tasks})
        rpo.optimize(modified, server.llm(), reflector="self", rounds=1, batch_size=2, quiet=True)
        return sorted(json.dumps(request["messages"]) for request in server.requests)

    shifted = zip(benchmark.tasks, [*benchmark.tasks[1:], benchmark.tasks[0]], strict=True)
    assert collect_requests(benchmark.tasks) == collect_requests(
        [a._replace(answer=b.answer) for a, b in shifted]
    )


@pytest.mark.parametrize("name", [*DOMAIN_NAMES, "webshop"])
def test_cli_runs_each_benchmark(name, serve, tmp_path, capsys):
    server = serve(lambda request: "Action: nothing()")
    arguments = ["--model", "m", "--base-url", server.url, "--out", str(tmp_path / "run")]
    cli.main(["eval", name, "--tasks", "5", *arguments, "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["benchmark"], summary["mean_reward"]) == (f"{name} (generated)", 0)
    principles, system_message = (
        rpo.load(name, tasks=5).principles,
        server.requests[0]["messages"][0],
    )
    assert principles and all(text in system_message["content"] for text in principles.values())


def test_task_file_with_bom_and_crlf(tmp_path, run_actions):
    (tmp_path / "films.jsonl").write_text('{"title": "Café", "year": 2001}')
    subgoals = [[{"id": 1000, "title": "Café"}], [1, 2]]
    lines = [
        format_task_line("Ça?", subgoals, "Movie"),
        "",
        format_task_line(tool="weather"),
        " ",
        "",
    ]
    (tmp_path / "t.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    benchmark = rpo.load("movie", data=tmp_path / "films.jsonl", task_file=tmp_path / "t.jsonl")
    (task,) = benchmark.tasks
    assert task.goal == "Ça?"
    assert run_actions(benchmark, task, 'get_search_movie("café")', "finish([2, 1])")[1] == 1
    assert "get_movie_keywords" not in run_actions(benchmark, task, "check_valid_actions()")[0][0]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("movie", f"{format_task_line()}\n\n{{oops", "line 3 is not JSON"),
        (
            "movie",
            f"\n{format_task_line(subgoals=[])}",
            "line 2, subgoals: List should have at least 1",
        ),
        (
            "movie",
            f"{format_task_line()}\n{format_task_line(tool='movies')}",
            "line 2, .*tool: Input should be 'weather'",
        ),
        ("movie", "[" * 100_000, "line 1 is not JSON: it is nested more than 100"),
        ("movie", "[" * 200 + "]" * 200, "line 1 is not JSON: it is nested more than 100"),
        ("movie", "9" * 9000, "line 1 is not JSON"),
        ("movie", "[1]", "line 1, the record"),
        ("movie", format_task_line(tool="weather"), "no task whose additional_info.tool is movie"),
        ("weather", format_task_line(tool="weather"), "needs a current_date"),
        ("academia", format_task_line(tool="academia"), "needs the --data"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_task_file_error_names_the_cause(name, text, message, tmp_path, monkeypatch):
    monkeypatch.setenv("TMDB_TOKEN", "mock-token")
    (tmp_path / "t.jsonl").write_text(text)
    options = {} if name == "academia" else {"service_url": "http://127.0.0.1:1"}
    with pytest.raises(rpo.RpoError, match=message):
        rpo.load(name, task_file=tmp_path / "t.jsonl", **options)


def test_graph_must_be_loaded_in_each_episode(run_actions):
    benchmark = rpo.load("academia", tasks=1)
    load, check, _ = (step.action for step in benchmark.tasks[0].answer.solution)
    assert "year" in run_actions(benchmark, benchmark.tasks[0], load, check)[0][1]
    observations, _ = run_actions(
        benchmark, benchmark.tasks[0], check, load, check.replace("Theory", "theory")
    )
    assert observations[0] == "Error: Load PaperNet first." and "has no node" in observations[2]


def test_missing_extra_and_unknown_name_errors(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("rpo.benchmarks.webshop")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "tantivy", None)
    with pytest.raises(rpo.RpoError, match="Install the extra `benchmarks`"):
        rpo.load("webshop")
    with pytest.raises(rpo.RpoError, match="Did you mean 'movie'"):
        rpo.load("movies")
