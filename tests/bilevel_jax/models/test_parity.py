"""Our T5 against transformers, PyTorch and PEFT, with the published weights."""

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers
from flax import traverse_util

import bilevel_jax
from bilevel_jax.models.candidates import build_tree, repeat_tree
from bilevel_jax.models.loading import load_model
from bilevel_jax.models.lora import init_adapter
from bilevel_jax.models.tokenizer import pad_rows

SMALL, ORIGINAL = "google/flan-t5-small", "google-t5/t5-small"
SLOW = pytest.mark.slow
SHORT = ["Which way?", "", " You are at row 3,\n column 1.  Where? ", "Which way?"]
LONG = " ".join(f"In step {step} the cook took a tomato." for step in range(58))  # Over 512 tokens.
CANDIDATES = ["go", "go left", "go left and then down", "go right", "up", "go", ""]


def load_reference(name):
    model = transformers.T5ForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)


def compute_reference_scores(model, tokenizer, prompts, candidates):
    """Scores each prompt alone, with each candidate as a sequence of its own."""
    labels = tokenizer(candidates, padding=True, return_tensors="pt")
    rows = []
    for prompt in prompts:
        encoded = model.encoder(**tokenizer([prompt], return_tensors="pt")).last_hidden_state
        encoded = encoded.expand(len(candidates), -1, -1)
        logits = model(encoder_outputs=(encoded,), labels=labels.input_ids).logits
        log_probabilities = logits.log_softmax(-1).gather(-1, labels.input_ids[..., None])[..., 0]
        rows.append((log_probabilities * labels.attention_mask).sum(-1))
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("name", "prompts"),
    [
        (SMALL, SHORT),
        pytest.param(SMALL, [LONG], marks=SLOW),
        (ORIGINAL, SHORT),
        pytest.param("google/flan-t5-base", [LONG, *SHORT], marks=SLOW),
    ],
)
def test_scores_equal_those_of_transformers(name, prompts):
    with torch.no_grad():
        expected = compute_reference_scores(*load_reference(name), prompts, CANDIDATES)
    scores = bilevel_jax.score(prompts, CANDIDATES, model=name)
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [SMALL, ORIGINAL])
def test_a_model_that_transformers_saved_again_is_the_same_model(name, tmp_path):
    for part in load_reference(name):
        part.save_pretrained(tmp_path)
    saved, expected = load_model(str(tmp_path)), load_model(name)
    assert (saved.fingerprint, saved.backbone) == (expected.fingerprint, expected.backbone)
    scores = (bilevel_jax.score(SHORT, CANDIDATES, model=model) for model in (tmp_path, name))
    np.testing.assert_array_equal(*scores)


@SLOW
def test_a_directory_that_transformers_saved_in_bfloat16_shards(tmp_path):
    model, tokenizer = load_reference(SMALL)
    model.to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="60MB")
    tokenizer.save_pretrained(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    with torch.no_grad():
        expected = compute_reference_scores(model.float(), tokenizer, SHORT, CANDIDATES)
    scores = bilevel_jax.score(SHORT, CANDIDATES, model=tmp_path)
    np.testing.assert_allclose(scores, expected, atol=1e-3, rtol=0)


# With a few nodes, cross-attention has a fast path, and with one, self-attention does too.
@pytest.mark.parametrize("candidates", [pytest.param(CANDIDATES, marks=SLOW), ["go", "up"], [""]])
def test_lora_scores_and_gradients(small_model, candidates):
    targets = ["q", "k", "v", "o", "wi_0", "wi_1", "wo"]
    backbone, base_params = small_model.backbone, small_model.base_params
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: init_adapter(jax.random.key(0), base_params, 4, 12, targets))
    adapter = jax.tree.map(lambda x: rng.normal(0, 0.01, x.shape).astype(np.float32), shapes)
    weights = rng.normal(size=(len(SHORT), len(candidates))).astype(np.float32)

    model, tokenizer = load_reference(SMALL)
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=12, target_modules=targets), model)
    peft_params = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def index_by_peft_name(adapter):
        return {
            f"{backbone.get_module_name(path, layer)}.lora_{key.upper()}.default.weight": factor
            for (*path, key), stacked in traverse_util.flatten_dict(adapter.factors).items()
            for layer, factor in enumerate(np.array(stacked))
        }

    assert index_by_peft_name(adapter).keys() == peft_params.keys()
    for name, factor in index_by_peft_name(adapter).items():
        peft_params[name].data = torch.tensor(factor)
    expected = compute_reference_scores(model.eval(), tokenizer, SHORT, candidates)
    (expected * torch.tensor(weights)).sum().backward()

    tokens = pad_rows(tokenizer(SHORT).input_ids)
    trees = repeat_tree(build_tree(candidates, tokenizer(candidates).input_ids), len(SHORT))

    def compute_objective(adapter, base_params):
        scores, _ = backbone.score_candidates(base_params, adapter, tokens, trees)
        return jnp.sum(scores * weights), scores

    gradient, scores = jax.jit(jax.grad(compute_objective, has_aux=True))(adapter, base_params)
    np.testing.assert_allclose(scores, expected.detach(), atol=1e-3, rtol=0)
    for name, actual in index_by_peft_name(gradient).items():
        expected_gradient = peft_params[name].grad.numpy()
        # The absolute term is for PyTorch's rounding error, where the gradient is exactly zero.
        assert (
            np.linalg.norm(actual - expected_gradient)
            < 1e-3 * np.linalg.norm(expected_gradient) + 1e-7
        ), name
