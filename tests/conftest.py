import contextlib
import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy

import bilevel_jax
from bilevel_jax.cli.main import GC_THRESHOLD
from bilevel_jax.models.loading import load_model
from rpo.testing import ScriptedServer

SMALL, SMOLLM2 = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"

gc.set_threshold(GC_THRESHOLD)  # As the command does.
jax.config.update("jax_default_matmul_precision", "highest")
# Compiling is most of the tests' time, and this halves it. The tests of learning run without it.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
STATE_HOME = tempfile.TemporaryDirectory()  # For the secret that signs runs.
os.environ["XDG_STATE_HOME"] = STATE_HOME.name


@pytest.fixture(scope="session")
def small_model():
    return load_model(SMALL)


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    """A slice of Flan-T5-small's first layers and its tokenizer, for tests with no learning."""
    directory = tmp_path_factory.mktemp("tiny")
    shutil.copy(huggingface_hub.hf_hub_download(SMALL, "tokenizer.json"), directory)
    with open(huggingface_hub.hf_hub_download(SMALL, "config.json")) as file:  # noqa: PTH123
        config = json.load(file)
    config |= dict(d_model=16, d_kv=4, num_heads=2, d_ff=24, num_layers=2, num_decoder_layers=1)  # noqa: C408
    (directory / "config.json").write_text(json.dumps(config))
    sizes = {512: 16, 384: 8, 6: 2, 1024: 24}
    weights = safetensors.numpy.load_file(
        huggingface_hub.hf_hub_download(SMALL, "model.safetensors")
    )
    slices = {
        name: np.ascontiguousarray(tensor[tuple(slice(sizes.get(n)) for n in tensor.shape)])
        for name, tensor in weights.items()
    }
    safetensors.numpy.save_file(slices, directory / "model.safetensors")
    return directory


@pytest.fixture(scope="session")
def save_decoder(tmp_path_factory):
    """Saves a small random model of transformers, in shards, with SmolLM2's tokenizer."""

    def save(model_type, **options):
        import torch
        import transformers

        sizes = {"vocab_size": 49_152, "hidden_size": 24, "intermediate_size": 40, "head_dim": 8}
        sizes |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **sizes | options)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():  # New norms and biases would have no effect.
            parameter.data += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(
            directory := tmp_path_factory.mktemp(model_type), max_shard_size="4MB"
        )
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(huggingface_hub.hf_hub_download(SMOLLM2, name), directory / name)
        return directory

    return save


@pytest.fixture(scope="session")
def tiny_decoder_directory(save_decoder):
    return save_decoder("llama", num_hidden_layers=2)


@pytest.fixture(scope="session")
def tiny_model(tiny_model_directory):
    return load_model(str(tiny_model_directory))


@pytest.fixture(scope="session")
def tiny_config(tiny_model_directory):
    """On this map, random play wins often enough that every batch has rewards.

    With chunks of one input, there is only one size to compile.
    """
    options = {"map": "SFF/FHG", "time_limit": 6}
    return bilevel_jax.Config(
        model=str(tiny_model_directory),
        env_options=options,
        iterations=6,
        checkpoint_seconds=0,
        precision="float32",
        chunk_tokens=1,
    )


@pytest.fixture(scope="session")
def finished_run(tiny_config, tmp_path_factory):
    """An uninterrupted run. Copy it before changing it."""
    directory = tmp_path_factory.mktemp("finished") / "run"
    bilevel_jax.train(tiny_config, directory, quiet=True)
    return directory


@pytest.fixture(autouse=True)
def remove_stored_evaluations(request):
    """`evaluate` writes in a run, which must not reach the next test that shares that run."""
    names = {"finished_run", "mlp_run"} & set(request.fixturenames)
    runs = list(map(request.getfixturevalue, names))
    yield
    for run in runs:
        shutil.rmtree(run / "evaluations", ignore_errors=True)


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copy")


@pytest.fixture(scope="session")
def read_metrics():
    def read(directory):
        lines = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
        return [{k: v for k, v in line.items() if k != "iteration_seconds"} for line in lines]

    return read


@pytest.fixture(scope="session")
def assert_metrics_close():
    """Compares each value of the lines `expected` with that of `lines`, up to rounding."""

    def assert_close(lines, expected):
        for line, expected_line in zip(lines, expected, strict=True):
            for name, value in expected_line.items():
                assert line[name] == value or line[name] == pytest.approx(value, 1e-3, 1e-4), name

    return assert_close


@pytest.fixture(scope="session")
def edit_config():
    """Changes values in a run's `config.json`, as a user's editor does."""

    def edit(directory, **changes):
        file = directory / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return edit


@pytest.fixture
def train_as_a_user(tmp_path):
    """Runs `bilevel train` in `tmp_path`, with XLA's own settings, and returns the summary."""

    def train(*words):
        command = [sys.executable, "-m", "bilevel_jax", "train", *words, "--out", "run"]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"XLA_FLAGS": ""}, check=True)
        return json.loads((tmp_path / "run" / "summary.json").read_text())

    return train


@pytest.fixture
def start_python():
    """Starts Python in a process of its own, on some CPU devices."""
    started = []

    def start(*arguments, devices=1):
        settings = {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(devices),
            "JAX_DEFAULT_MATMUL_PRECISION": "highest",
        }
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts scripted LLM servers. The test gets no key, and a cache of replies of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    with contextlib.ExitStack() as stack:
        yield lambda script: stack.enter_context(ScriptedServer(script))


@pytest.fixture(scope="session")
def wait_for_exit():
    """Returns a function that tells whether a process exits within ten seconds."""

    def wait(pid):
        for _ in range(200):
            try:
                if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z":
                    return True
            except (FileNotFoundError, ProcessLookupError):
                return True
            time.sleep(0.05)
        return False

    return wait
