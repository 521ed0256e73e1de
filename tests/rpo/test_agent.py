import random
import re
import string

import pytest

import rpo
from rpo.baselines import edit_insights
from rpo.llm.responses import Reply
from rpo.replies import parse_action
from rpo.testing import RawResponse, completion


def book(city: str, nights: int = 1, pets: bool = False) -> dict:
    """Books a room."""
    return {"city": city, "price": 90 // nights, "pets": pets}


def note(text: str) -> str:
    return text


def get_observation(action):
    benchmark = rpo.with_tools([book, note], ["Any."])
    return benchmark.start(benchmark.tasks[0]).step(action)[0]


@pytest.mark.parametrize(
    ("reply", "thought", "action"),
    [
        ('Action: note("a")', "", 'note("a")'),
        ('note("a")\nObservation: made up\n', "", 'note("a")'),
        ('note("the action: film")', "", 'note("the action: film")'),
        ("Thought: One,\ntwo.\nAction: left\nAction: up", "One, two.", "left"),
        ("**Thought:** So.\n**Action:** `left`", "So.", "left"),
        ('Action:\n```python\nbook(\n  "Oslo",\n  2)\n```', "", 'book( "Oslo", 2)'),
        ('Action: think("It is (very) near.")', "It is (very) near.", ""),
        ("think[Go on]", "Go on", ""),
        ("Thought: Only this.", "Only this.", ""),
        ('note("finish it")\r\n', "", 'note("finish it")'),
        ('think("One,\n  two.")', "One, two.", ""),
        ("note(Bob's hat)\nObservation: it's (red)", "", "note(Bob's hat)"),
        ('note("open)\nObservation: "x"', "", 'note("open)'),
    ],
)
def test_parse_action(reply, thought, action):
    assert parse_action(Reply(reply, False, 0, 0, False)) == (thought, action)


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ('book("Köln", nights="2", pets=true)', '{"city": "Köln", "price": 45, "pets": true}'),
        ("Note[red hat]", "red hat"),
        ("note(text=Bob's hat)", "Bob's hat"),
        ("note(1984)", "1984"),
        ("note(open('x', 'w'))", "open('x', 'w')"),
        ('book("Oslo", 0)', "Error: ZeroDivisionError: "),
        ('book("Oslo", "many")', "Error: Bad nights: Input should be a valid integer"),
        ("book()", "Error: missing a required argument: 'city'. Write book(city: str, nights"),
        ('book(print("x"))', "Error: The arguments must be plain values"),
        ("bok(1)", "Error: There is no action 'bok'. Did you mean book?"),
    ],
)
def test_tool_results_and_errors_are_observations(action, expected):
    assert get_observation(action).startswith(expected)


def test_random_replies_raise_no_exception():
    generator = random.Random(0)
    pieces = [*string.punctuation, "book(", "note(", "Action:", "think(", "\n", "\0", "9" * 5000]
    pieces += ["(" * 300, "\ud800", "**", "1", " "]
    for _ in range(2000):
        text = "".join(generator.choices(pieces, k=generator.randrange(8)))
        _, action = parse_action(Reply(text, generator.random() < 0.2, 0, 0, False))
        assert isinstance(get_observation(action), str)


@pytest.mark.parametrize(
    ("agent", "turns"),
    [
        ("act", ['Action: note("x")']),
        ("cot", ['Thought: Hm.\nAction: note("x")']),
        ("react", ['Action: think("Hm.")', 'Action: note("x")']),
        ("pract", ['Action: think("Hm.")', 'Action: note("x")']),
    ],
)
def test_prompt_of_each_agent(serve, agent, turns):
    example = rpo.Episode("Shown.", [rpo.Step('note("x")', "x", "Hm.")])
    benchmark = rpo.with_tools(
        [note], [("Asked.", "secret")], examples=[example], principles={"note": "Rarely."}
    )
    server = serve(lambda request: "finish(1)")
    rpo.evaluate(benchmark, server.llm(), agent=agent, quiet=True)
    system, task = messages = server.requests[0]["messages"]
    example = "\nObservation: OK.\n".join(turns)
    assert f"Task: Shown.\n{example}\nObservation: x\n" in system["content"]
    assert task == {"role": "user", "content": "Task: Asked."}
    assert ("think(" in system["content"]) == (agent in ("react", "pract"))
    assert ("Rarely." in system["content"]) == (agent == "pract")
    assert "secret" not in str(messages)


def test_consecutive_thoughts_reach_the_step_limit(serve):
    replies = iter(['think("a")', 'note("x")'])
    server = serve(lambda request: next(replies, 'think("b")'))
    benchmark = rpo.with_tools([note], ["Any."], lambda *call: len(call[2]) / 2, max_steps=3)
    (episode,) = rpo.evaluate(benchmark, server.llm(), quiet=True).episodes
    assert [step.observation for step in episode.steps] == ["", "x", *["", "Now act."] * 2]
    assert (episode.reward, episode.success) == (0.5, False)


def test_custom_environment(serve):
    class Counter:
        def reset(self):
            return "Zero.", {"valid_actions": ["+1", "-1"]}

        def step(self, action):
            return "Over.", int(action), True, False, {}

    benchmark = rpo.Benchmark([rpo.Task("Rise.")], [rpo.Action("add", "N")], lambda task: Counter())
    server = serve(lambda request: "Action: +1")
    assert rpo.evaluate(benchmark, server.llm(), quiet=True).summary["mean_reward"] == 1
    assert server.requests[0]["messages"][1]["content"].endswith("Zero.\nValid actions: +1, -1.")


def test_reflexion_retries_with_its_last_three_reflections(serve, doubling, build_model):
    model, plans = build_model(), iter(["Plan 1.", "Plan 2.", "Plan 3.", "Plan 4: TRUST."])
    server = serve(lambda r: next(plans) if "You coach" in str(r) else model(r))
    server.script, original_script = (
        lambda r: original_script(r).replace("finish.", "1"),
        server.script,
    )
    benchmark = rpo.with_tools([len], [("Double 1.", "none.")], lambda _, a, __: float(a != 0))
    summary = rpo.evaluate(benchmark, server.llm(), agent="reflexion", trials=9, quiet=True).summary
    assert (summary["mean_reward"], summary["first_trial_reward"]) == (1, 0)
    assert summary["mean_trials"] == 5
    system = server.requests[-1]["messages"][0]["content"]
    assert "Plan 1" not in system and "Plan 2.\nPlan 3.\nPlan 4: TRUST." in system


def test_truncated_reflection_keeps_the_failure_in_the_score(serve, doubling, build_model):
    model = build_model()
    server = serve(lambda r: completion("It", "length") if "You coach" in str(r) else model(r))
    summary = rpo.evaluate(doubling, server.llm(), agent="reflexion", quiet=True).summary
    assert (summary["episodes"], summary["mean_reward"], summary["mean_trials"]) == (4, 0, 1)


def test_expel_uses_insights_and_similar_successes(serve, doubling, build_model):
    model = build_model("ADD: TRUST the tool.")
    server = serve(lambda request: model(request).replace("it guessed", "TRUST"))

    def compute_similarity(first, second):
        return -abs(int(first[7:-1]) - int(second[7:-1]))

    options = {"agent": "expel", "similarity": compute_similarity, "concurrency": 1, "quiet": True}
    summary = rpo.evaluate(doubling, server.llm(), **options).summary
    assert (summary["mean_reward"], summary["insights"]) == (1, ["TRUST the tool."])
    assert summary["tokens"]["optimizer"]["calls"] == 12 + 2  # Pairs, and groups of 8 successes.
    goal = doubling.tasks[doubling.split("test")[-1]].goal
    train = sorted(
        (doubling.tasks[n].goal for n in doubling.split("train")),
        key=lambda g: -compute_similarity(g, goal),
    )
    assert [g for g in train if g in str(server.requests[-1])] == train[:2]


def test_first_trial_reward_is_of_the_scored_tasks(serve, doubling):
    def script(request):
        number = int(re.findall(r"Double (\d+)", str(request))[-1])
        if "You coach" in str(request):
            return RawResponse(500, "")
        return f"finish({0 if number == 7 else 2 * number})"

    llm = serve(script).llm(retries=0)
    summary = rpo.evaluate(doubling, llm, agent="reflexion", split="all", quiet=True).summary
    assert (summary["mean_reward"], summary["first_trial_reward"]) == (1, 1)
    assert summary["lost_episodes"] == 1


def test_edit_insights():
    assert edit_insights({"a": 1}, f"UPVOTE {'9' * 9000}\nUPVOTE 1") == {"a": 2}
    insights = {"a": 1, "b": 2, "c": 2}
    reply = "DOWNVOTE 1\n- **EDIT 3:** C\nUPVOTE 9\nADD: d\nADD: a fifth operation"
    assert list(edit_insights(insights, reply).items()) == [("C", 3), ("b", 2), ("d", 2)]
    assert "0" not in edit_insights({str(n): 3 for n in range(25)}, "DOWNVOTE 1")
