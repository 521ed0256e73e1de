import json

import pytest

import rpo
from rpo.benchmarks import academia, movie, weather
from rpo.benchmarks.subgoals import GroundTruth, compute_reward

GET_LOCATION, GET_DATE = "get_user_current_location()", "get_user_current_date()"
GEOCODE = 'get_latitude_longitude("Aville")'
GEOCODE_RESULT = {"results": [{"name": "Aville", "latitude": 1, "longitude": 1}]}


@pytest.fixture
def score_actions(tmp_path, run_actions):
    table_path, task_path = tmp_path / "weather.csv", tmp_path / "tasks.jsonl"
    table_path.write_text("location,date,latitude,longitude,temp_max\nAville,2020-01-01,1,1,18.5")

    def score_actions(subgoals, actions, answer=None):
        config = {"current_date": "2020-01-02", "current_location": "Aville"}
        info = {"tool": "weather", "init_config": config, "answer": answer}
        task = {"goal": "Which?", "subgoals": subgoals, "additional_info": info}
        task_path.write_text(json.dumps(task))
        benchmark = rpo.load("weather", data=table_path, task_file=task_path)
        return run_actions(benchmark, benchmark.tasks[0], *actions)[1]

    return score_actions


@pytest.mark.parametrize(
    ("expected", "correct_actions", "wrong_actions"),
    [
        (18.5, ["(18.5)", "[18.5]", '("18.5")', '(" 18.50 ")'], ['("18")', "([18.5, 1])"]),
        ("18.5", ["(18.5)", '("18.5")'], ["(185)"]),
        (1, ["(1.0)", '("1.0")', "[1]"], ["(True)", "(None)", f'("{"9" * 9000}")']),
        (True, ["(true)", "[true]", '("True")'], ["(1)", "(False)"]),
        ("1917", ["(1917)", "[1917]"], ["(1918)"]),
        ("Zu\u0308rich", ['("Zürich")', "[Zürich]"], ['("Zurich")']),
        ([10, 2], ["([2, 10])", '(["10", 2.0])', '("[2, 10]")', "[2, 10]"], ["([2, 2, 10])"]),
        (["b", "a"], ['(["a", "b"])', "[a, b]", '["a", "b"]', '[["b", "a"]]'], ['("a")']),
        (["a, b"], ['(["a, b"])'], ['(["a", "b"])']),
    ],
)
def test_answer_equality(score_actions, expected, correct_actions, wrong_actions):
    actions = correct_actions + wrong_actions
    rewards = [score_actions([expected], [f"finish{action}"]) for action in actions]
    assert rewards == [1] * len(correct_actions) + [0] * len(wrong_actions)


@pytest.mark.parametrize(
    ("subgoals", "answer", "actions", "expected"),
    [
        (["Aville"], None, [GET_LOCATION, 'finish("Btown")'], 0),
        (["Aville"], None, [GET_LOCATION] * 20, 0),
        (["Aville"], None, [GET_LOCATION, 'finish("Aville")'], 1),
        (["Aville", "Aville"], None, [GET_LOCATION, GET_LOCATION, 'finish("Btown")'], 0.5),
        (["Aville", "Aville"], None, ['finish("Aville")'], 0.5),
        (["Aville", "Btown"], None, ['finish("Aville")'], 0),
        (["Aville", "2020-01-02"], "Aville", [GET_DATE, 'finish("Aville")'], 1),
        (["Aville", "2020-01-02"], "Aville", [GET_LOCATION, 'finish("2020-01-02")'], 0),
        ([GEOCODE_RESULT], None, [GEOCODE, "finish(0)"], 1),
        ([GEOCODE_RESULT], 1, [GEOCODE, "finish(0)"], 0.5),
        ([GEOCODE_RESULT], 1, [GEOCODE, "finish(1)"], 1),
    ],
)
def test_only_finish_meets_the_answer(score_actions, subgoals, answer, actions, expected):
    assert score_actions(subgoals, actions, answer) == expected


def test_tool_results_meet_subgoals():
    def score_results(module, subgoals, results):
        task = rpo.Task("", GroundTruth(subgoals, has_answer=False))
        return compute_reward(module.DOMAIN.match_subgoal, task, None, results)

    assert score_results(academia, ["a", "a", ["b"], 3], [3, "a", "c", ["b"]]) == 3 / 4
    results = [[{"id": 1, "overview": "New."}], {"id": 3}]
    assert score_results(movie, [[{"id": 1}], {"id": 2}], results) == 0.5
    day = {"latitude": 50, "longitude": 8, "daily": {"time": ["2020-01-01"]}}
    warm = day | {"daily": day["daily"] | {"temperature_2m_max": [9]}}
    wet = day | {"daily": day["daily"] | {"rain_sum": [9]}}
    results = warm | {"latitude": 50.4}, warm | {"latitude": 50.5}, wet, day | {"latitude": "x"}
    assert [score_results(weather, [day], [result]) for result in results] == [1, 0, 0, 0]
