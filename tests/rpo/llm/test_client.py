import itertools
import threading

import pytest

import rpo
from rpo.llm.progress import format_token_rows
from rpo.testing import RawResponse, ScriptedServer, completion

VLLM_CARD = {"id": "scripted", "root": __file__, "owned_by": "vllm"}
OVERFLOWS = [
    RawResponse(400, '{"error": {"code": "context_length_exceeded"}}'),
    RawResponse(400, '{"error": {"type": "exceed_context_size_error"}}'),
    RawResponse(500, '{"error": {"message": "Context size has been exceeded."}}'),
    RawResponse(400, '{"message": "This model\'s maximum context length is 4096 tokens."}'),
    completion("Action: finish(0)", usage={"prompt_tokens": 1024, "completion_tokens": 2}),
]
FAULTS = {
    "answered 429": RawResponse(429, "slow down"),
    "answered 500": RawResponse(500, "oops"),
    "with no text": completion(None),
    "incomplete generation": completion("Action: finish(0)", "abort"),
    "an incomplete generation": completion("Action: finish(0)", "error"),
    "with an error: .*overloaded": RawResponse(
        200, '{"error": {"code": 502, "message": "overloaded"}}'
    ),
    "with no chat completion": RawResponse(200, "[" * 100_000),
    "answered with no chat": RawResponse(200, '{"choices": ' + "9" * 9000 + "}"),
    "no chat completion": RawResponse(200, "<html>"),
    "chat completion": RawResponse(200, '{"choices": []}'),
}


def run_evaluation(benchmark, llm, **options):
    return rpo.evaluate(benchmark, llm, principles={"finish": "TRUST"}, quiet=True, **options)


@pytest.mark.parametrize("fault", FAULTS.values())
def test_transient_fault_is_retried(serve, doubling, build_model, fault):
    model, count = build_model(), itertools.count()
    server = serve(lambda request: model(request) if next(count) % 3 == 2 else fault)
    summary = run_evaluation(doubling, server.llm(), concurrency=1).summary
    assert (summary["mean_reward"], summary["episodes"], summary["lost_episodes"]) == (1, 4, 0)


@pytest.mark.parametrize(("message", "fault"), FAULTS.items())
def test_persistent_fault_ends_the_run_early(serve, doubling, message, fault):
    server = serve(lambda request: fault)
    with pytest.raises(rpo.RpoError, match=message):
        run_evaluation(doubling, server.llm(), split="all", repeats=50, concurrency=2)
    assert len(server.requests) < 50


def test_connection_error(serve, doubling):
    with ScriptedServer(lambda request: "") as closed_server:
        pass
    with pytest.raises(rpo.RpoError, match="Can't reach"):
        run_evaluation(doubling, closed_server.llm(retries=0))


def test_lost_episode_is_not_scored_and_is_the_only_one_rerun(serve, doubling, build_model):
    model = build_model()
    server = serve(lambda r: RawResponse(500, "oops") if "Double 7." in str(r) else model(r))
    server.models = [VLLM_CARD]
    summary = run_evaluation(doubling, server.llm(), split="all").summary
    assert (summary["mean_reward"], summary["episodes"], summary["lost_episodes"]) == (1, 19, 1)
    server.script, server.requests = model, []
    assert run_evaluation(doubling, server.llm(), split="all").summary["episodes"] == 20
    assert len(server.requests) == 2


def test_lost_validation_episode_is_excluded_from_the_comparison(serve, doubling, build_model):
    model, goal = (
        build_model("think: Harmless."),
        doubling.tasks[doubling.split("validation")[0]].goal,
    )
    server = serve(
        lambda r: RawResponse(500, "") if goal in str(r) and "Harmless" in str(r) else model(r)
    )
    result = rpo.optimize(
        doubling, server.llm(), principles={"finish": "TRUST"}, rounds=1, quiet=True
    )
    assert result.principles["think"] == "Harmless."


@pytest.mark.parametrize("overflow", OVERFLOWS)
def test_overflow_shortens_the_input(serve, doubling, build_model, overflow):
    def double(number: int) -> str:
        return "a " * 3000 + str(2 * number)

    model = build_model()
    server = serve(lambda r: overflow if len(str(r["messages"])) > 3000 else model(r))
    benchmark = rpo.with_tools([double], doubling.tasks)
    result = rpo.optimize(benchmark, server.llm(retries=0), rounds=1, batch_size=2, quiet=True)
    assert result.summary["mean_reward"] == 1


def test_context_too_small_for_the_task_is_an_error(serve, doubling):
    with pytest.raises(rpo.RpoError, match="context is too small"):
        run_evaluation(doubling, serve(lambda request: OVERFLOWS[0]).llm())


def test_incomplete_line_of_a_truncated_reply_is_not_executed(serve):
    replies = iter(["Action: finish(1", "Action: finish(12)\nAnd then I"])
    server = serve(lambda request: completion(next(replies), "length"))
    result = run_evaluation(rpo.with_tools([], [("Twelve?", 12)]), server.llm())
    assert [step.action for step in result.episodes[0].steps] == [
        "(no complete action)",
        "finish(12)",
    ]
    assert result.summary["tokens"]["executor"]["estimated_calls"] == 2


@pytest.mark.parametrize(
    "reply",
    [
        completion("Let me see", "length"),
        completion("<think>Hm", "length"),
        completion(None, "length"),
        completion(None, "content_filter"),
        completion("<think>Hm.</think>"),
        completion(""),
        completion(None, usage={"prompt_tokens": 9, "completion_tokens": 50}),
        OVERFLOWS[0],
    ],
)
def test_failure_that_an_edit_causes_is_scored(serve, doubling, build_model, reply):
    model, goal = (
        build_model("think: RAMBLE."),
        doubling.tasks[doubling.split("validation")[0]].goal,
    )
    server = serve(lambda r: reply if goal in str(r) and "RAMBLE" in str(r) else model(r))
    result = rpo.optimize(
        doubling, server.llm(), principles={"finish": "TRUST"}, rounds=1, quiet=True
    )
    assert result.summary["validation_rewards"] == [1, 0.75]
    assert result.principles["think"] == ""


def test_replies_that_are_always_truncated_score_zero_and_are_reported(serve, doubling):
    server = serve(lambda request: completion(None, "length"))
    summary = run_evaluation(doubling, server.llm()).summary
    assert (summary["mean_reward"], summary["episodes"], summary["lost_episodes"]) == (0, 4, 0)
    assert len(server.requests) == 4 * doubling.max_steps
    assert format_token_rows(summary)[-1] == ("Truncated", "16 replies, most likely by max_tokens")


def test_moderation_loses_one_episode(serve, doubling, build_model):
    model, flagged = build_model(), RawResponse(403, '{"error": {"message": "Input was flagged"}}')
    server = serve(lambda r: flagged if "Double 7." in str(r) else model(r))
    summary = run_evaluation(doubling, server.llm(), split="all").summary
    assert (summary["mean_reward"], summary["episodes"], summary["lost_episodes"]) == (1, 19, 1)


@pytest.mark.parametrize(
    "response",
    [
        RawResponse(402, "Add credits."),
        RawResponse(429, '{"error": {"code": "insufficient_quota"}}'),
        RawResponse(200, '{"error": {"code": 402, "message": "Add credits."}}'),
        RawResponse(403, "Forbidden."),
    ],
)
def test_final_error_ends_the_run_after_one_request(serve, doubling, response):
    server = serve(lambda request: response)
    with pytest.raises(rpo.RpoError, match=r"Check the (account's credit|key)"):
        run_evaluation(doubling, server.llm(), concurrency=1)
    assert len(server.requests) == 1


def test_budget_includes_tokens_that_only_the_total_counts(serve, doubling):
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 1000}
    server = serve(lambda request: completion("finish(0)", usage=usage))
    summary = run_evaluation(doubling, server.llm(), budget=1500, concurrency=1).summary
    assert (summary["stopped_by"], summary["total_tokens"]) == ("budget", 2000)


def test_concurrency_is_reached_and_bounded(serve, doubling):
    barrier, lock, in_flight, in_flight_counts = (
        threading.Barrier(5, timeout=30),
        threading.Lock(),
        [],
        [],
    )

    def script(request):
        with lock:
            in_flight.append(1)
            in_flight_counts.append(len(in_flight))
        barrier.wait()
        in_flight.pop()
        return "finish(0)"

    run_evaluation(doubling, serve(script).llm(), split="all", concurrency=5)
    assert max(in_flight_counts) == 5 and len(in_flight_counts) == 20


def test_there_is_no_default_server(serve, doubling):
    with pytest.raises(rpo.RpoError, match="--base-url"):
        run_evaluation(doubling, rpo.LLM("any"))
