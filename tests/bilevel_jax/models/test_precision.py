import functools
import types

import jax
import numpy as np
import pytest

from bilevel_jax import ComputeConfig
from bilevel_jax.execution.compute import has_fast_bfloat16, select_compute_config
from bilevel_jax.models.candidates import build_tree, repeat_tree
from bilevel_jax.models.loading import load_model
from bilevel_jax.models.lora import init_adapter
from bilevel_jax.models.t5 import T5
from bilevel_jax.models.tokenizer import pad_rows

TEXTS = ["You are at row 0, column 1. You should go down. Which direction?", "Rod A has 3 2 1."]
CANDIDATES = ["A to B", "C to A"]
ALL_TARGETS = "q", "k", "v", "o", "wi_0", "wi_1", "wo"


@functools.cache
def compute_policy_and_gradient(name, targets, **options):
    """Returns the probabilities of `CANDIDATES`, and the flat gradient of a random adapter."""
    model = load_model(name, select_compute=lambda _: ComputeConfig(**options))
    tokens = pad_rows([model.tokenizer.frame_input(row) for row in model.tokenizer.encode(TEXTS)])
    trees = repeat_tree(build_tree(CANDIDATES, model.tokenizer.encode(CANDIDATES)), len(TEXTS))
    shapes = jax.eval_shape(
        lambda: init_adapter(jax.random.key(0), model.base_params, 8, 16, targets)
    )
    rng = np.random.default_rng(0)
    adapter = jax.tree.map(lambda x: rng.normal(0, 0.01, x.shape).astype(np.float32), shapes)

    def compute_objective(adapter, base_params):
        scores, _ = model.backbone.score_candidates(base_params, adapter, tokens, trees, True)
        return jax.nn.log_softmax(scores)[:, 0].sum(), jax.nn.softmax(scores)

    compute_gradient = jax.jit(jax.grad(compute_objective, has_aux=True))
    gradient, policy = jax.device_get(compute_gradient(adapter, model.base_params))
    return policy, np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradient)])


@pytest.mark.parametrize(
    "options",
    [
        {"fuse_projections": True},
        {"rematerialization": "full"},
        {"rematerialization": "none", "scan_layers": False},
        {"precision": "bfloat16", "bfloat16_activations": True, "fuse_projections": True},
    ],
    ids=str,
)
def test_a_compute_option_agrees_with_the_portable_default(tiny_model_directory, options):
    arguments = str(tiny_model_directory), ALL_TARGETS
    policy, gradient = compute_policy_and_gradient(*arguments, **options)
    expected_policy, expected = compute_policy_and_gradient(*arguments)
    error = np.linalg.norm(gradient - expected) / np.linalg.norm(expected)
    is_rounded = "precision" in options
    np.testing.assert_allclose(policy, expected_policy, atol=0.02 if is_rounded else 1e-5)
    assert 1e-4 < error < 0.1 if is_rounded else error < 1e-4


@pytest.mark.slow
def test_bfloat16_is_close_to_float32_with_the_published_weights():
    arguments = "google/flan-t5-small", ("q", "v")
    options = {"precision": "bfloat16", "bfloat16_as_uint16": True}
    policy, gradient = compute_policy_and_gradient(*arguments, **options)
    expected_policy, expected = compute_policy_and_gradient(*arguments)
    np.testing.assert_allclose(policy, expected_policy, atol=0.02)
    assert 0 < np.linalg.norm(gradient - expected) < 0.1 * np.linalg.norm(expected)


def test_bfloat16_halves_the_matrices_and_keeps_the_fingerprint(tiny_model, tiny_model_directory):
    rounded = load_model(str(tiny_model_directory), None, lambda _: ComputeConfig("bfloat16"))
    assert rounded.base_params["head"].nbytes == tiny_model.base_params["head"].nbytes / 2
    assert rounded.fingerprint == tiny_model.fingerprint


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [("gpu", "7.5", False), ("gpu", "9.0", True), ("gpu", "10.0", True), ("tpu", "", True)],
)
def test_an_accelerator_gets_its_precision_and_chunks_that_fit(
    monkeypatch, platform, capability, expected
):
    device = types.SimpleNamespace(
        compute_capability=capability, memory_stats=lambda: {"bytes_limit": 12e9}
    )
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    assert has_fast_bfloat16() == expected
    small, large = (
        select_compute_config(backbone)
        for backbone in (T5(1, 512, 64, 1024, 6, 8, 8), T5(1, 1024, 64, 2816, 16, 24, 24))
    )
    assert small.precision == ("bfloat16" if expected else "float32")
    assert 1000 < large.chunk_tokens < 5000 < small.chunk_tokens
