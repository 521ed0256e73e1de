import asyncio
import functools
import json
import sys
from typing import Literal

import pytest

import rpo
from rpo import RpoError
from rpo.cli import main
from rpo.llm.responses import Reply
from rpo.replies import parse_actions
from rpo.testing import RawResponse

MCP_SERVER = '''
import os

from mcp.server import MCPServer

server = MCPServer("shop")


@server.tool(name="get-price")
def get_price(item: str, count: int = 1) -> int:
    """The price."""
    if item == "crash":
        os._exit(1)
    return {"tea": 3}[item] * count


server.run()
'''


def price(item: Literal["tea", "jam"], /, count: int = 1) -> int:
    """The price."""
    return {"tea": 3, "jam": 4}[item] * count


def echo(**words):
    return words


def build_native_reply(*calls, content=None):
    functions = ({"name": name, "arguments": json.dumps(values)} for name, values in calls)
    tool_calls = [{"id": "x", "type": "function", "function": each} for each in functions]
    choice = {"message": {"content": content, "tool_calls": tool_calls}}
    return RawResponse(200, json.dumps({"choices": [choice | {"finish_reason": "tool_calls"}]}))


def reply_in_turn(*replies):
    remaining = iter(replies)
    return lambda request: next(remaining)


def evaluate(server, tools, **options):
    benchmark = rpo.with_tools(tools, [("What do tea and two jams cost?", 11)], max_steps=5)
    return rpo.evaluate(benchmark, server.llm(), quiet=True, **options)


@pytest.mark.parametrize("native_tools", [True, False])
def test_native_calls_are_understood_in_both_modes(serve, native_tools):
    calls = ("price", {"item": "tea"}), ("price", {"item": "jam", "count": 2})
    words = {"from": '</think> <tool_call> "é"\n', "n": [None, True]}
    replies = build_native_reply(*calls, content="Both."), build_native_reply(("echo", words))
    server = serve(reply_in_turn(*replies, build_native_reply(("finish", {"answer": 11}))))
    options = {"native_tools": native_tools, "principles": {"price": "Ask first."}}
    (episode,) = evaluate(server, [price, echo], **options).episodes
    assert [step.observation for step in episode.steps[:2]] == ["3", "8"]
    assert json.loads(episode.steps[2].observation) == words
    assert (episode.reward, episode.steps[0].thought, len(server.requests)) == (1, "Both.", 3)
    assert ("tools" in server.requests[0]) == native_tools


def test_a_native_request_has_schemas_principles_and_results(serve, tmp_path):
    replies = (
        build_native_reply(("think", {"thought": "Hm."})),
        'price("tea", 2)',
        "No idea",
        "finish(1)",
    )
    server = serve(reply_in_turn(*replies))
    options = {"native_tools": True, "principles": {"price": "Ask first."}, "out": tmp_path / "run"}
    first = evaluate(server, [price], **options)
    tool = server.requests[0]["tools"][0]["function"]
    assert tool["description"] == "The price.\nPrinciple: Ask first."
    assert tool["parameters"] == {
        "type": "object",
        "properties": {
            "item": {"enum": ["tea", "jam"], "type": "string"},
            "count": {"type": "integer"},
        },
        "required": ["item"],
    }
    messages = server.requests[-1]["messages"]
    roles = " ".join(message["role"] for message in messages)
    assert roles == "system user assistant tool assistant tool assistant user"
    (call,), result = messages[4]["tool_calls"], messages[5]
    assert json.loads(call["function"]["arguments"]) == {"item": "tea", "count": 2}
    assert (result["tool_call_id"], result["content"]) == (call["id"], "6")
    assert evaluate(server, [price], **options).episodes == first.episodes  # From the cache.


def test_other_principles_in_the_tools_miss_the_cache(serve):
    server = serve(lambda request: "finish(1)")
    server.models = [{"id": "scripted", "owned_by": "library", "created": 1}]
    for text in ("A.", "B.", "A."):
        evaluate(server, [price], native_tools=True, principles={"price": text})
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            'Hm.\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>',
            [("Hm.", "f(a=1)")],
        ),
        ('<tool_call>[{"name": "f"}, {"name": "g", "parameters": {}}]', [("", "f()"), ("", "g()")]),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": \\"b\\"}"}', [("", 'f(a="b")')]),
        ('<tool_call>{"name": "f"}</tool_call><tool_call>{"name": "g", "argu', [("", "f()")]),
        ('Action: f(\'<tool_call>{"name": "g"}\')', [("", 'f(\'<tool_call>{"name": "g"}\')')]),
    ],
)
def test_calls_in_text(text, expected):
    assert parse_actions(Reply(text, False, 0, 0, False)) == expected


def test_native_tools_need_schemas(serve):
    benchmark = rpo.Benchmark([rpo.Task("Go.")], [rpo.Action("left", "left")], start=None)
    with pytest.raises(RpoError, match="needs a schema for 'left'"):
        rpo.evaluate(benchmark, serve(str).llm(), native_tools=True)


def test_asynchronous_tools_run_inside_a_running_loop(serve):
    def decorate(function):
        return functools.wraps(function)(lambda *arguments: function(*arguments))

    async def fetch(item: str) -> int:
        await asyncio.sleep(0)
        return {"tea": 3}[item]

    async def run_in_loop(tool):
        server = serve(reply_in_turn('fetch("tea")', 'fetch("oil")', "finish(11)"))
        return [step.observation for step in evaluate(server, [tool]).episodes[0].steps]

    for tool in (fetch, decorate(fetch)):
        assert asyncio.run(run_in_loop(tool)) == ["3", "Error: KeyError: 'oil'", "Done."]


def test_the_tools_of_a_real_mcp_server(serve, tmp_path):
    (file := tmp_path / "server.py").write_text(MCP_SERVER)
    replies = 'get_price("tea", 2)', 'get_price("oil")', "get_price()", "finish(11)"
    with (
        pytest.raises(RpoError, match=r"1 of 1 episodes were lost\. The MCP server failed"),
        rpo.connect_mcp([sys.executable, str(file)], timeout=20) as tools,
    ):
        server = serve(reply_in_turn(*replies))
        (episode,) = evaluate(server, tools, native_tools=True).episodes
        evaluate(serve(lambda request: 'get_price("crash")'), tools)
    price, error, missing, _ = (step.observation for step in episode.steps)
    assert price == "6" and error.startswith("Error") and "required argument: 'item'" in missing
    assert server.requests[0]["tools"][0]["function"]["parameters"]["required"] == ["item"]
    with pytest.raises(RpoError, match="Can't list the MCP server's tools"):
        rpo.connect_mcp([sys.executable, "-c", "pass"]).__enter__()


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ('{"name": "search", "arguments": {}}', "Try native_tools"),
        ("look()", "No tool has that name"),
        ("search(1, 2, 3)", "The arguments are wrong"),
    ],
)
def test_the_command_shows_the_commonest_invalid_action(serve, tmp_path, capsys, reply, cause):
    server = serve(lambda request: reply if len(request["messages"]) < 6 else "finish(0)")
    options = "--model", "scripted", "--base-url", server.url, "--out", str(tmp_path / "run")
    main(["eval", "examples/office.py:benchmark", *options])
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    count = summary["episodes"]
    assert (summary["invalid_actions"], summary["actions"]) == (2 * count, 3 * count)
    output = " ".join(capsys.readouterr().out.split())
    assert f"{2 * count} times {reply!r}" in output and cause in output


def test_the_paired_interval():
    def build_episodes(*rewards):
        return [rpo.Episode(str(index), [], reward=r) for index, r in enumerate(rewards)]

    before = build_episodes(*range(100), None)
    after = build_episodes(*(reward + reward % 2 for reward in range(100)), 7)
    result = rpo.compare_episodes(before, after)
    assert (result["reward_gain"], result["paired_episodes"]) == (0.5, 100)
    assert result["gain_interval"] == pytest.approx([0.402, 0.598], abs=0.015)  # 1.96 * 0.5 / 10
    with pytest.raises(RpoError, match="the same tasks"):
        rpo.compare_episodes(before, after[1:])


def test_an_optimisation_can_test_its_initial_principles(serve):
    def script(request):
        if "coach" in str(request):
            return "1. price: Ask."
        return f"finish({int('price: Ask.' in request['messages'][0]['content'])})"

    benchmark = rpo.with_tools([price], [(f"Task {number}", 1) for number in range(15)])
    summary = rpo.optimize(
        benchmark, serve(script).llm(), rounds=1, test_initial=True, quiet=True
    ).summary
    assert (summary["initial_reward"], summary["mean_reward"]) == (0, 1)
    assert (summary["reward_gain"], summary["gain_interval"]) == (1, [1, 1])
