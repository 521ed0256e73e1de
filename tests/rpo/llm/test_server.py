import base64
import contextlib
import html
import json
import logging
import socketserver
import threading
import traceback
import urllib.parse

import pytest

import rpo
from rpo.errors import ContextOverflowError, TruncatedReplyError
from rpo.llm.client import Client
from rpo.llm.options import CallOptions
from rpo.testing import RawResponse, completion

MESSAGES = [{"role": "user", "content": "Hello."}]
KEY = "sk-made/up+0123&456789="


def build_client(llm):
    return Client({"executor": llm}, CallOptions())


def request_reply(llm):
    return build_client(llm).complete("executor", MESSAGES)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("<think>No.</think>\nYes.", "Yes."),
        ("Action: no\n</think>\n\nYes.", "Yes."),
        ("Hm (maybe).</think>Action: f(1)", "Action: f(1)"),
        ("<think>a</think><think>b</think>Yes.", "Yes."),
        ("[THINK]No.[/THINK]Yes.", "Yes."),
        ('note("a </think> b")', 'note("a </think> b")'),
        ([{"type": "text", "text": "Ye"}, {"type": "text", "text": "s."}], "Yes."),
        (
            [{"type": "reasoning", "text": "No."}, {"type": "thinking", "thinking": []}, "Yes."],
            "Yes.",
        ),
        ("\ud83d\ude00 \ud83d", "\U0001f600 \ufffd"),
    ],
)
def test_reply_text(serve, content, expected):
    assert request_reply(serve(lambda request: completion(content)).llm()).text == expected


def test_truncated_reasoning_without_tags_is_not_an_answer(serve):
    replies = iter([completion("Hm.</think>Yes."), completion("Action: no\nBut", "length")])
    client = build_client(serve(lambda request: next(replies)).llm())
    assert client.complete("executor", MESSAGES, "first").text == "Yes."
    with pytest.raises(TruncatedReplyError):
        client.complete("executor", MESSAGES, "second")


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 70}, (5, 65, False)),
        ({"prompt_tokens": 5, "total_tokens": 70}, (5, 65, False)),
        ({"total_tokens": 70}, (2, 68, True)),
        ({"prompt_tokens": 5.0, "completion_tokens": 2}, (5, 2, False)),
        ({"prompt_tokens": -5, "completion_tokens": "x"}, (2, 1, True)),
    ],
)
def test_token_counts(serve, usage, expected):
    assert request_reply(serve(lambda r: completion("Yes.", usage=usage)).llm())[2:] == expected


def test_aborted_generation_is_counted_but_not_used(serve):
    replies = iter([completion("No", "abort", usage={"total_tokens": 50}), "Yes."])
    client = build_client(serve(lambda request: next(replies)).llm())
    assert [client.complete("executor", MESSAGES).text for _ in range(2)] == ["Yes.", "Yes."]
    assert client.total_tokens == 50 + 2 + 2


def test_cap_is_renamed_when_the_server_requires_it(serve):
    message = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    server = serve(lambda r: RawResponse(400, message) if "max_tokens" in r else "Yes.")
    client = build_client(server.llm(max_tokens=77, retries=0))
    assert [client.complete("executor", MESSAGES, sample).text for sample in "ab"] == ["Yes."] * 2
    assert [r.get("max_completion_tokens") for r in server.requests] == [None, 77, 77]


@pytest.mark.parametrize(
    "message",
    [
        "maximum context length is 2048 tokens. However, you requested 4098 tokens "
        "(2 in the messages, 4096 in the completion).",
        "'max_tokens' or 'max_completion_tokens' is too large: 4096. This model's maximum "
        "context length is 2048 tokens",
        "maximum context length is 2048 tokens. However, you requested 4096 output tokens",
        "max_tokens=4096 cannot be greater than max_model_len=2048.",
    ],
)
def test_cap_that_exceeds_the_context_is_omitted(serve, message):
    server = serve(lambda r: RawResponse(400, message) if "max_tokens" in r else "Yes.")
    assert request_reply(server.llm(retries=0)).text == "Yes."
    truncated = completion("Ye", "length")
    server.script = lambda r: RawResponse(400, message) if "max_tokens" in r else truncated
    with pytest.raises(ContextOverflowError, match="left 1 tokens"):
        request_reply(server.llm(retries=0))


@pytest.mark.parametrize(
    "start", [b"HTTP/1.1 200 OK\r\nContent-Length: 9999999\r\n\r\n", b"HTTP/1.1 200 OK\r\nX-Slow: "]
)
def test_timeout_ends_a_response_that_never_completes(serve, start):
    stopped, request_lines = threading.Event(), []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            request_lines.append(self.rfile.readline())
            with contextlib.suppress(ConnectionError):
                self.wfile.write(start)
                while not stopped.wait(0.01):
                    self.wfile.write(b" ")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        llm = rpo.LLM(
            "m", f"http://127.0.0.1:{server.server_address[1]}/v1", timeout=0.3, retries=1
        )
        try:
            with pytest.raises(rpo.ServerFault, match=r"no reply in 0\.3 s"):
                request_reply(llm)
        finally:
            stopped.set()
            server.shutdown()
    assert sum(line.startswith(b"POST") for line in request_lines) <= 2


def test_timeout_is_retried(serve):
    released = threading.Event()
    server = serve(lambda r: "Yes." if len(server.requests) > 1 else f"{released.wait(60)}")
    try:
        assert request_reply(server.llm(timeout=1, retries=5)).text == "Yes."
    finally:
        released.set()


@pytest.mark.parametrize("status", [200, 401, 500])
@pytest.mark.parametrize("in_url", [False, True])
def test_secret_is_in_no_file_or_log(
    serve, doubling, status, in_url, tmp_path, monkeypatch, caplog, capsys
):
    def echo_secret(request):
        header = request["authorization"]
        forms = [header, KEY.replace("/", r"\/"), KEY.replace("+", r"\u002B"), html.escape(KEY)]
        text = f"finish({' '.join([*forms, urllib.parse.quote(KEY, safe='')])})"
        should_fail = status == 401 or (status == 500 and "Double 7." in str(request))
        return RawResponse(status, json.dumps({"error": text})) if should_fail else text

    server, traceback_text = serve(echo_secret), ""
    token = base64.b64encode(f"me:{KEY}".encode()).decode()
    userinfo = f"me:{urllib.parse.quote(KEY, safe='')}@" * in_url
    monkeypatch.setenv("OPENAI_API_KEY", "" if in_url else KEY)
    caplog.set_level(logging.DEBUG)
    llm = rpo.LLM("m", server.url.replace("//", f"//{userinfo}"))
    try:
        rpo.evaluate(doubling, llm, split="all", out=tmp_path / "run")
    except rpo.RpoError as error:
        traceback_text = "".join(traceback.format_exception(error))
    assert ("Check the key in $OPENAI_API_KEY" in traceback_text) == (status == 401)
    assert server.requests[0]["authorization"] == (f"Basic {token}" if in_url else f"Bearer {KEY}")
    files = [file.read_text() for file in tmp_path.rglob("*") if file.is_file()]
    output = "".join([traceback_text, repr(llm), caplog.text, *capsys.readouterr(), *files])
    assert "[key]" in output and "456789=" not in output and "sk-made" not in output
    assert token[4:-4] not in output


@pytest.mark.parametrize(
    "url",
    [
        "http://me:hunter2/x@127.0.0.1/v1",
        "http://me:12#hunter2@127.0.0.1/v1",
        "http://me:hunter2",
        "http://me:[hunter2]@127.0.0.1/v1",
        "http://me:hunter2@127.0.0.1/v1\x00",
        "http://me:hunter2@127.0.0.999/v1",
    ],
)
def test_invalid_url_is_not_quoted(serve, url):
    with pytest.raises(rpo.RpoError, match="valid URL") as caught:
        build_client(rpo.LLM("m", url))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
