"""Decoder-only models against transformers and PEFT: SmolLM2, and small random ones."""

import json
import shutil

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from flax import traverse_util

import bilevel_jax
from bilevel_jax import BilevelError, ComputeConfig
from bilevel_jax.models.candidates import build_tree, repeat_tree
from bilevel_jax.models.decoder import Decoder
from bilevel_jax.models.generation import generate_tokens
from bilevel_jax.models.loading import load_model, load_tokenizer
from bilevel_jax.models.lora import init_adapter
from bilevel_jax.models.packing import build_packing
from bilevel_jax.models.tokenizer import pad_rows
from bilevel_jax.types import PAD_TOKEN

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["You are at row 3, column 1. Which way?", "You are at row 3. Where?", "Go"]
CANDIDATES = [" go", " go left", " go left and then down", " go right", "up", ""]
SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
VARIANTS = {
    "llama3": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "max_position_embeddings": 64},
        SCALED | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0},
    ),
    "qwen2-yarn": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
        SCALED | {"rope_type": "yarn", "beta_fast": 2, "beta_slow": 0.1},
    ),
    "qwen3-longrope": (
        "qwen3",
        {"tie_word_embeddings": True, "max_position_embeddings": 256},
        SCALED
        | {"rope_type": "longrope", "original_max_position_embeddings": 64}
        | {"short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [5.0] * 4},
    ),
    "gemma3-linear": (
        "gemma3_text",
        {"sliding_window": 5, "sliding_window_pattern": 2, "query_pre_attn_scalar": 20},
        {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    ),
}


@pytest.fixture(scope="module", params=[*VARIANTS, SMOLLM2])
def model_name(request, save_decoder):
    if request.param == SMOLLM2:
        return SMOLLM2
    model_type, options, rope = VARIANTS[request.param]
    return str(save_decoder(model_type, **options, rope_parameters=rope))


def load_reference(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def compute_reference_scores(model, inputs, outputs):
    def compute_score(row, output):
        logits = model(input_ids=torch.tensor([row + output])).logits[0, len(row) - 1 : -1]
        return logits.log_softmax(-1)[range(len(output)), output].sum()

    return torch.stack([torch.stack([compute_score(r, o) for o in outputs]) for r in inputs])


def encode_examples():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    outputs = [[*row, tokenizer.eos_token_id] for row in tokenizer(CANDIDATES).input_ids]
    return tokenizer(PROMPTS).input_ids, outputs


def test_scores_equal_those_of_transformers(model_name):
    with torch.no_grad():
        expected = compute_reference_scores(load_reference(model_name), *encode_examples())
    np.testing.assert_allclose(
        bilevel_jax.score(PROMPTS, CANDIDATES, model_name), expected, atol=1e-3
    )


@pytest.mark.parametrize(
    ("model_name", "block_size"),
    [("gemma3-linear", 8), ("qwen2-yarn", None), pytest.param(SMOLLM2, 8, marks=pytest.mark.slow)],
    indirect=["model_name"],
)
def test_lora_gradients_equal_those_of_peft(model_name, block_size):
    model = load_model(model_name, None, lambda _: ComputeConfig(token_block_size=block_size))
    targets, (inputs, outputs) = ("q", "k", "v", "o", "gate", "up", "down"), encode_examples()
    adapter, generator = (
        init_adapter(jax.random.key(0), model.base_params, 2, 4, targets),
        np.random.default_rng(0),
    )
    adapter = jax.tree.map(lambda x: generator.normal(0, 0.03, x.shape).astype(x.dtype), adapter)
    trees = repeat_tree(build_tree(CANDIDATES[:3], outputs[:3]), len(inputs))

    def compute_loss(adapter):
        return model.backbone.score_candidates(model.base_params, adapter, pad_rows(inputs), trees)[
            0
        ].sum()

    gradient = jax.jit(jax.grad(compute_loss))(adapter)
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=[f"{name}_proj" for name in targets])
    reference = peft.get_peft_model(load_reference(model_name), config)

    def list_pairs(adapter):
        for path, stack in traverse_util.flatten_dict(adapter.factors).items():
            for layer, matrix in enumerate(np.array(stack)):
                name = f"{model.backbone.get_module_name(path[:-1], layer)}.lora_{path[-1].upper()}"
                yield reference.get_parameter(f"base_model.model.{name}.default.weight"), matrix

    for parameter, matrix in list_pairs(adapter):
        parameter.data = torch.tensor(matrix)
    compute_reference_scores(reference, inputs, outputs[:3]).sum().backward()
    for parameter, matrix in list_pairs(gradient):
        assert np.linalg.norm(matrix - parameter.grad.numpy()) < 1e-3 * np.linalg.norm(matrix)


@pytest.mark.parametrize(
    "model_name", ["gemma3-linear", pytest.param(SMOLLM2, marks=pytest.mark.slow)], indirect=True
)
def test_greedy_decoding_equals_that_of_transformers(model_name):
    model = load_model(model_name, None, lambda _: ComputeConfig(token_block_size=16))
    chats = [[{"role": "user", "content": text}] for text in ("Say hi.", "What is 2 + 3, please?")]
    rows, reference = list(map(model.tokenizer.encode_chat, chats)), load_reference(model_name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    assert rows == tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    expected = [
        reference.generate(torch.tensor([r]), **options)[0, len(r) :].tolist() for r in rows
    ]
    stop_token = expected[0][4]
    outputs = generate_tokens(
        model.backbone, model.base_params, pad_rows(rows), np.array([stop_token]), 8
    )
    for output, row in zip(outputs.tolist(), expected, strict=True):
        length = [*row, stop_token].index(stop_token)
        assert output == row[:length] + [PAD_TOKEN] * (8 - length)


def test_packing_gives_each_distinct_prefix_one_slot():
    generator, build = np.random.default_rng(0), jax.jit(build_packing, static_argnums=2)
    for _ in range(20):
        rows = [generator.integers(2, size=generator.integers(1, 6)).tolist() for _ in range(7)]
        tokens = pad_rows(rows, 5)
        packing = jax.device_get(
            build(tokens, np.pad(tokens >= 0, ((0, 0), (0, 1)), constant_values=1), 4)
        )
        slots = {
            (tuple(row[: n + 1]), packing.slots[b, n])
            for b, row in enumerate(rows)
            for n in range(len(row))
        }
        assert len(slots) == len(dict(slots)) == packing.used_count - 7  # Nodes are never shared.
        assert sorted([*dict(slots).values(), *packing.slots[:, 5]]) == list(
            range(packing.used_count)
        )
        np.testing.assert_array_equal(
            packing.pack(packing.slots)[: packing.used_count], range(packing.used_count)
        )


def test_the_fields_of_transformers_4_mean_the_same(save_decoder):
    model_type, options, rope = VARIANTS["gemma3-linear"]
    directory = save_decoder(model_type, **options, rope_parameters=rope)
    values = json.loads((directory / "config.json").read_text())
    earlier = {k: v for k, v in values.items() if k not in ("rope_parameters", "layer_types")}
    earlier |= {"rope_theta": 500, "rope_local_base_freq": 50, "sliding_window_pattern": 2}
    earlier["rope_scaling"] = {"type": "linear", "factor": 8.0}
    assert Decoder.from_config(earlier) == Decoder.from_config(values)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "other"}}, "rope_type='other'"),
    ],
)
def test_a_field_that_is_not_implemented_is_refused_by_name(
    tiny_decoder_directory, tmp_path, edit_config, changes, name
):
    edit_config(shutil.copytree(tiny_decoder_directory, tmp_path / "model"), **changes)
    with pytest.raises(BilevelError, match=f"{name}.* is not supported"):
        load_tokenizer(str(tmp_path / "model"))


def test_dynamic_rope_is_refused_where_it_would_differ(save_decoder):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    directory = save_decoder("llama", max_position_embeddings=24, rope_parameters=rope)
    assert np.isfinite(bilevel_jax.score(["Go"], ["up"], directory)).all()
    with pytest.raises(BilevelError, match="supported up to 24 tokens"):
        bilevel_jax.score(["Go " * 30], ["up"], directory)
    with pytest.raises(BilevelError, match="prompt at index 0 is empty"):
        bilevel_jax.score([""], ["up"], directory)


def test_a_published_bfloat16_matrix_is_not_widened_in_memory():
    model = load_model(SMOLLM2)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(model.base_params)) < 2.01 * 134_515_008
    assert model.backbone.compute.precision == "float32"
