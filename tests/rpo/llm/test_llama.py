"""Against a real llama.cpp server with SmolLM2-135M, which is too small to solve anything."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

import rpo
from rpo.agent import Agent
from rpo.errors import ContextOverflowError
from rpo.llm.server import Server

EXAMPLES = Path(__file__).parents[3] / "examples"

pytestmark = [
    pytest.mark.llama,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="no llama-server on the PATH"),
]


@pytest.fixture
def url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [EXAMPLES / "serve_smollm2.sh", "135M", str(port)]
    environment = os.environ | {"PYTHON": sys.executable, "CONTEXT": "1024"}
    log = tmp_path / "server.log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + 600
            while not is_healthy(port):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def is_healthy(port):
    try:
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).status == 200
    except OSError:
        return False


def test_a_real_server(url, tmp_path):
    def build_messages(text):
        return [{"role": "user", "content": text}]

    server = Server(rpo.LLM("smollm2", url, temperature=0, max_tokens=3))
    billed_replies = []
    reply = server.complete(build_messages("Tell a long story."), billed_replies.append)
    assert billed_replies[0].completion_tokens == 3
    assert server.fetch_json("/../props")["model_path"].endswith("/135M.gguf")
    assert reply.truncated and reply.completion_tokens == 3 and not reply.estimated
    with pytest.raises(ContextOverflowError):
        server.complete(build_messages("word " * 2000), billed_replies.append)

    office = rpo.load(f"{EXAMPLES / 'office.py'}:benchmark")
    benchmark = rpo.Benchmark(**vars(office) | {"tasks": office.tasks[:1], "max_steps": 2})
    llm = rpo.LLM("smollm2", url, temperature=0, max_tokens=30, stop=True)
    first, second = (
        rpo.evaluate(benchmark, llm, agent="act", cache=tmp_path, quiet=True) for _ in range(2)
    )
    assert first.episodes[0].steps[0][:2] == ('search("Ada")', "[100]")
    assert second.episodes == first.episodes
    assert second.summary["cached_tokens"] == first.summary["total_tokens"] > 200

    # The server accepts the schemas, the calls and their results, and renders them for the model.
    agent, steps = Agent("act", native_tools=True), [rpo.Step('search("Ada")', "[100]")]
    prompts = [agent.build_prompt(office, rpo.Episode("Who?", each)) for each in ([], steps)]
    short, long = (
        server.complete(p, billed_replies.append, agent.build_tools(office)) for p in prompts
    )
    assert prompts[1][-1]["role"] == "tool" and long.prompt_tokens > short.prompt_tokens + 5
    native = rpo.evaluate(
        benchmark, llm, agent="act", native_tools=True, cache=tmp_path, quiet=True
    )
    assert native.summary["lost_episodes"] == 0 and native.summary["actions"] == 2
