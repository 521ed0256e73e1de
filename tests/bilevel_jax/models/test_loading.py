"""Loads models from directories, and with the real client from a hub on loopback."""

import functools
import hashlib
import http.server
import json
import shutil
import threading

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from bilevel_jax import BilevelError
from bilevel_jax.models.loading import load_model

HUB_NAME, COMMIT = "someone/tiny", "a" * 40


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Serves the files of `server.directory`, or `server.error`: a status and an error code."""

    def do_HEAD(self):
        *_, revision, file_name = self.path.split("/")
        file, (status, code) = self.server.directory / file_name, self.server.error
        if status == 200 and revision not in ("main", COMMIT):
            status, code = 404, "RevisionNotFound"
        elif status == 200 and not file.is_file():
            status, code = 404, "EntryNotFound"
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def model_directory(tiny_model_directory, tmp_path):
    return shutil.copytree(tiny_model_directory, tmp_path / "model")


@pytest.fixture
def hub(model_directory, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.directory, server.error = model_directory, (200, "")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(
            huggingface_hub.hf_hub_download, endpoint=endpoint, token=False
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


@pytest.fixture(params=["directory", "hub"])
def model_name(request, hub):
    return HUB_NAME if request.param == "hub" else str(hub.directory)


def edit_json(file, edit):
    values = json.loads(file.read_text())
    edit(values)
    file.write_text(json.dumps(values))


def edit_config(**changes):
    return lambda directory: edit_json(directory / "config.json", lambda v: v.update(changes))


def edit_weights(directory, edit):
    weights = safetensors.numpy.load_file(file := directory / "model.safetensors")
    edit(weights)
    safetensors.numpy.save_file(weights, file)


def rename_file(old, new):
    return lambda directory: (directory / old).rename(directory / new)


def split_into_shards(directory):
    weights = safetensors.numpy.load_file(directory / "model.safetensors")
    (directory / "model.safetensors").unlink()
    shard_by_key = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(weights)}
    for shard in set(shard_by_key.values()):
        tensors = {key: weights[key] for key in weights if shard_by_key[key] == shard}
        safetensors.numpy.save_file(tensors, directory / shard)
    (directory / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": shard_by_key})
    )


def remove_shard(directory):
    split_into_shards(directory)
    (directory / "part-1.safetensors").unlink()


def remove_head(directory):
    edit_weights(directory, lambda weights: weights.pop("lm_head.weight"))


def remove_head_as_saved_by_transformers_5(directory):
    remove_head(directory)
    edit_config(tie_word_embeddings=True, scale_decoder_outputs=False)(directory)


def test_a_sharded_model_loads(model_name, model_directory, tiny_model):
    split_into_shards(model_directory)
    model = load_model(model_name)
    assert model.fingerprint == tiny_model.fingerprint
    assert model.revision == (COMMIT if model_name == HUB_NAME else None)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_cached_model_loads_offline(hub, tiny_model, monkeypatch, is_sharded):
    if is_sharded:
        split_into_shards(hub.directory)
    load_model(HUB_NAME)
    shutil.rmtree(hub.directory)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for revision in (None, COMMIT):
        model = load_model(HUB_NAME, revision)
        assert (model.fingerprint, model.revision) == (tiny_model.fingerprint, COMMIT)


def test_a_hub_timeout_beyond_the_range_of_poll_is_capped(hub, start_python, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", str(10**10))
    code = f"from bilevel_jax.models.loading import load_tokenizer; load_tokenizer({HUB_NAME!r})"
    process = start_python("-c", code)
    output = process.communicate()[0]
    assert process.returncode == 0, output


def test_offline_a_file_that_is_not_cached_is_named(hub, monkeypatch):
    for file_name in ("config.json", "tokenizer.json"):
        huggingface_hub.hf_hub_download(HUB_NAME, file_name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(BilevelError, match=r"neither hub nor cache has model\.safetensors\.$"):
        load_model(HUB_NAME)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (edit_config(model_type="gpt2"), "'gpt2', not one of t5, llama"),
        (edit_config(d_ff=32), "config.json implies"),
        (edit_config(num_layers=20), "weights lack"),
        (edit_config(feed_forward_proj="gated-silu"), "not supported"),
        (lambda directory: (directory / "model.safetensors").write_text("junk"), "header"),
    ],
)
def test_a_bad_model_names_the_cause(model_directory, damage, cause):
    damage(model_directory)
    with pytest.raises(BilevelError, match=cause):
        load_model(str(model_directory))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (rename_file("tokenizer.json", "spiece.model"), "spiece.model is not read"),
        (rename_file("model.safetensors", "pytorch_model.bin"), "pytorch_model.bin. are never"),
        (remove_shard, "shard part-1.safetensors is missing"),
        (remove_head, "lack lm_head.weight"),
        (remove_head_as_saved_by_transformers_5, "lack lm_head.weight"),
    ],
)
def test_an_incomplete_model_names_the_cause(model_name, model_directory, damage, cause):
    damage(model_directory)
    with pytest.raises(BilevelError, match=cause):
        load_model(model_name)


@pytest.mark.parametrize(
    ("error", "revision", "cause"),
    [
        ((401, "GatedRepo"), None, "it is gated"),
        ((403, "GatedRepo"), None, "it is gated"),
        ((401, "RepoNotFound"), None, "no such directory, and the hub did not serve that name"),
        ((200, ""), "other", "no such model_revision"),
    ],
)
def test_a_refusal_of_the_hub_names_the_cause(hub, error, revision, cause):
    hub.error = error
    with pytest.raises(BilevelError, match=cause):
        load_model(HUB_NAME, revision)


def reverse_matrix_rows(directory):
    key = "encoder.block.1.layer.0.SelfAttention.q.weight"
    edit_weights(directory, lambda weights: weights.update({key: np.flipud(weights[key]).copy()}))


def swap_tokens(directory):
    def swap(definition):
        vocabulary = definition["model"]["vocab"]
        vocabulary[900], vocabulary[901] = vocabulary[901], vocabulary[900]

    edit_json(directory / "tokenizer.json", swap)


def add_lowercasing(directory):
    edit_json(directory / "tokenizer.json", lambda v: v.update(normalizer={"type": "Lowercase"}))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (reverse_matrix_rows, ["weights"]),
        (swap_tokens, ["tokenizer"]),
        (add_lowercasing, ["tokenizer"]),
        (edit_config(layer_norm_epsilon=0.1), ["architecture"]),
        (edit_config(dropout_rate=0.5), []),
    ],
)
def test_the_fingerprint_changes_with_the_behaviour(model_directory, tiny_model, change, expected):
    change(model_directory)
    changed = load_model(str(model_directory)).fingerprint.items() - tiny_model.fingerprint.items()
    assert [name for name, _ in changed] == expected
