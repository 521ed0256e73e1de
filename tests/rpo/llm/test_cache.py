import json
import os
import re
import shutil
from pathlib import Path

import pytest

import rpo
from envs_jax.common.files import get_cache_path, write_text_atomic
from rpo.llm.identity import fetch_identity
from rpo.testing import RawResponse

RELEASED = Path(__file__).parents[1] / "fixtures" / "version_1"
LLAMA = {"id": "a.gguf", "owned_by": "llamacpp", "created": 1, "meta": {"n_params": 135}}
VLLM = {"id": "scripted", "owned_by": "vllm", "created": 1, "root": "org/first"}
OLLAMA = {"id": "scripted:latest", "owned_by": "library", "created": 1}
PROXY = {"id": "scripted", "owned_by": "openai", "created": 1677610602}


@pytest.fixture(autouse=True)
def local_weights(tmp_path, monkeypatch):
    """The paths in the model cards exist on the client."""
    monkeypatch.chdir(tmp_path)
    for name in "a.gguf", "b.gguf", "org/first/w", "org/second/w", "org/adapter/w":
        write_text_atomic(tmp_path / name, "weights")


def count_requests(benchmark, server, llm=None, **options):
    server.requests.clear()
    summary = rpo.evaluate(benchmark, llm or server.llm(), quiet=True, **options).summary
    usage = summary["tokens"]["executor"]
    assert usage["calls"] - usage["cached_calls"] == len(server.requests)
    return len(server.requests)


def test_key_includes_sample_seed_and_settings(serve, doubling, build_model, tmp_path):
    server = serve(build_model())
    server.models = [LLAMA]
    variants = [{}, {}, {"repeats": 2}, {"seed": 1}]
    assert [count_requests(doubling, server, **options) for options in variants] == [8, 0, 8, 8]
    for llm in server.llm("other"), server.llm(temperature=0), server.llm(stop=True):
        assert count_requests(doubling, server, llm) == 8
    assert server.requests[-1]["stop"] == ["\nObservation:"]
    for content in '{"text": ', "[" * 100_000, '{"text": 1}':
        for file in (tmp_path / "cache").rglob("*.json"):
            file.write_text(content)
        assert count_requests(doubling, server) == 8
    assert set(server.requests[0]) == {"model", "messages", "max_tokens", "authorization"}


@pytest.mark.parametrize("in_directory", [False, True])
@pytest.mark.parametrize(
    ("card", "irrelevant_change", "model_change"),
    [
        (LLAMA, {"created": 2}, {"id": "b.gguf"}),
        (LLAMA, {"created": 2}, {"meta": {"n_params": 360}}),
        (VLLM, {"created": 2, "permission": [{"id": "x"}]}, {"root": "org/second"}),
        (VLLM, {}, PROXY | {"root": None}),
        (OLLAMA, {}, {"created": 2}),
    ],
)
def test_reuse_depends_on_identity(
    serve, doubling, build_model, tmp_path, card, irrelevant_change, model_change, in_directory
):
    server, counts = serve(build_model()), []
    for change in {}, irrelevant_change, model_change:
        server.models = [card | change]
        counts.append(
            count_requests(doubling, server, out=tmp_path / "run" if in_directory else None)
        )
    assert counts == [8, 0, 8]


@pytest.mark.parametrize(
    "cards",
    [
        [],
        [PROXY],
        [PROXY | {"root": "scripted"}],
        [VLLM | {"id": "x"}],
        [VLLM | {"root": "/remote/model"}],
        [VLLM | {"root": "org/hub-name"}],
        [LLAMA | {"id": "/remote/model.gguf"}],
        [VLLM | {"parent": "base"}, VLLM | {"id": "base", "root": "/remote/model"}],
    ],
)
def test_without_identity_only_a_resumed_run_reuses(serve, doubling, build_model, tmp_path, cards):
    server = serve(build_model())
    server.models = cards
    directories = [None, None, tmp_path / "a", tmp_path / "a", tmp_path / "b"]
    assert [count_requests(doubling, server, out=out) for out in directories] == [8, 8, 8, 0, 8]


def test_run_is_replayed_while_its_server_is_down(serve, doubling, build_model, tmp_path):
    server = serve(build_model())
    server.models = [VLLM]
    assert count_requests(doubling, server, out=tmp_path / "run") == 8
    server.shutdown()
    server.server_close()
    assert count_requests(doubling, server, server.llm(retries=0), out=tmp_path / "run") == 0


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm", "adapter"])
def test_identity_changes_when_local_weights_are_overwritten(tmp_path, kind):
    weights = tmp_path / "weights"
    weights.write_text("old")
    base = VLLM | {"root": str(tmp_path)}
    adapter = {"id": "scripted", "root": "org/adapter", "parent": "base"}
    cards = {"llama.cpp": [LLAMA], "vllm": [base], "adapter": [base | {"id": "base"}, adapter]}
    bodies = {"/models": {"data": cards[kind]}, "/../props": {"model_path": str(weights)}}
    os.utime(weights, (1, 1))
    old_identity = fetch_identity("scripted", bodies.get)
    assert fetch_identity("scripted", bodies.get) == old_identity
    weights.write_text("new")
    assert fetch_identity("scripted", bodies.get) not in (None, old_identity)


def test_identity_of_aliases_adapters_and_snapshots():
    def get_identity(model, cards, model_path=None):
        bodies = {"/models": {"data": cards}, "/../props": {"model_path": model_path}}
        return fetch_identity(model, bodies.get)

    assert get_identity("m", [LLAMA], "a.gguf") != get_identity("m", [LLAMA], "b.gguf")
    adapter = {"id": "lora", "root": "org/adapter", "parent": "scripted"}
    other_base = VLLM | {"root": "org/second"}
    assert get_identity("lora", [VLLM, adapter]) != get_identity("lora", [other_base, adapter])
    assert get_identity("gpt-2024-08-06", [{"id": "gpt-2024-08-06"}])
    assert not get_identity("gpt", [{"id": "gpt"}, {"id": "gpt-2024-08-06"}])


def test_version_1_run_resumes_without_requests(serve, doubling, tmp_path, monkeypatch):
    server = serve(lambda request: RawResponse(402, ""))
    # The address is part of the stored keys, so the scripted server acts as its proxy.
    monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    stored = shutil.copytree(RELEASED, tmp_path / "stored")
    benchmark = rpo.Benchmark(**vars(doubling) | {"tasks": doubling.tasks[:5]})
    llm = rpo.LLM("scripted", "http://llm.test/v1")
    options = {"rounds": 1, "batch_size": 1, "cache": stored / "cache", "quiet": True}
    for _ in range(2):
        summary = rpo.optimize(benchmark, llm, out=stored / "run", **options).summary
        assert summary["cached_tokens"] == summary["total_tokens"] and not server.requests
    for name in "episodes.jsonl", "rounds.jsonl", "principles.md":
        text = re.sub(r', "invalid_actions": .*}', "}", (stored / "run" / name).read_text())
        assert text == (RELEASED / "run" / name).read_text()
    expected = json.loads((RELEASED / "run" / "summary.json").read_text())
    assert (summary["mean_reward"], summary["total_tokens"]) == (1, expected["total_tokens"])
    with pytest.raises(rpo.RpoError, match="402"):  # Another run can't know whose replies they are.
        rpo.optimize(benchmark, llm, out=tmp_path / "new", **options)


def test_version_1_run_with_the_other_cap_name(serve, doubling, build_model, tmp_path):
    server, run = serve(build_model()), tmp_path / "run"
    count_requests(doubling, server, out=run)
    config = (run / "config.json").read_text().replace("max_tokens", "max_completion_tokens")
    (run / "config.json").write_text(json.dumps(json.loads(config) | {"rpo_format_version": 1}))
    (run / "cache_scopes.json").unlink()
    settings = {"model": "scripted", "max_completion_tokens": 4096}
    entry = {"text": "finish(1)", "cut": False, "estimated": False}
    for request in filter(lambda request: len(request["messages"]) == 2, server.requests):
        index = int(request["messages"][1]["content"].split()[-1].rstrip(".")) - 1
        key = [server.url, settings, request["messages"], 0, f"/0/{index}/0"]
        text = json.dumps(entry | {"prompt_tokens": 1, "completion_tokens": 1})
        write_text_atomic(get_cache_path(tmp_path / "old", key), text)
    assert count_requests(doubling, server, out=run, cache=tmp_path / "old") == 0
