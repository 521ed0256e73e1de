import re

import jax
import numpy as np
import pytest

import bilevel_jax
from bilevel_jax import BilevelError, scoring
from bilevel_jax.models.candidates import build_tree, repeat_tree
from bilevel_jax.models.lora import init_adapter
from bilevel_jax.models.t5 import T5


def test_the_tree_shares_prefixes():
    tree = build_tree(["", "", ""], [[5, 6, 7], [5, 8], [9, 6]])
    np.testing.assert_array_equal(tree.nodes[1:], [5, 6, 9])
    np.testing.assert_array_equal(tree.depths, [0, 1, 2, 1])
    np.testing.assert_array_equal(tree.subtree_ends, [3, 2, 2, 3])
    np.testing.assert_array_equal(tree.sources, [[0, 1, 2], [0, 1, -1], [0, 3, -1]])


def test_scores_are_normalised_by_tokens_or_words(tiny_model_directory):
    def compute_scores(normalization):
        return bilevel_jax.score(
            ["Go."], ["up", "go left."], tiny_model_directory, normalization=normalization
        )

    np.testing.assert_allclose(compute_scores("token"), compute_scores("sum") / [2, 4], rtol=1e-6)
    np.testing.assert_allclose(compute_scores("word"), compute_scores("sum") / [1, 2], rtol=1e-6)


@pytest.mark.parametrize("rows", [[[5], [6], [7]], [[5, 6], [6], [7]]])
def test_relative_scores_give_the_same_probabilities(tiny_model, rows):
    trees = repeat_tree(build_tree(["a"] * 3, rows, "token"), 1)
    arguments = tiny_model.base_params, None, np.array([[8, 9, 1]]), trees
    exact, relative = (
        tiny_model.backbone.score_candidates(*arguments, f)[0] for f in (False, True)
    )
    np.testing.assert_allclose(jax.nn.softmax(relative), jax.nn.softmax(exact), atol=1e-5)


def test_batches_and_split_trees_change_no_score(tiny_model_directory, monkeypatch):
    rng = np.random.default_rng(0)
    prompts = [
        " ".join(rng.choice(["ice", "hole", "goal"], size=rng.integers(15))) for _ in range(9)
    ]
    candidates = [f"go {way} {count}" for way in ("left", "up") for count in range(1, 11)]
    expected = bilevel_jax.score(prompts, candidates, tiny_model_directory)
    monkeypatch.setattr(scoring, "CHUNK_TOKENS", 64)
    chunked = bilevel_jax.score(prompts[::-1], candidates, tiny_model_directory)
    np.testing.assert_allclose(chunked[::-1], expected, atol=1e-4)


def test_empty_lists_give_empty_arrays(tiny_model_directory):
    assert bilevel_jax.score([], ["a"], tiny_model_directory).shape == (0, 1)
    assert bilevel_jax.score(["a"], [], tiny_model_directory).shape == (1, 0)


def test_bad_input_names_the_cause(tiny_model_directory):
    with pytest.raises(BilevelError, match="index 1 has 3001 tokens, over the limit of 2048"):
        bilevel_jax.score(["ice", "go " * 3000], ["up"], tiny_model_directory)
    with pytest.raises(BilevelError, match="prompts must be a list of strings"):
        bilevel_jax.score("ice", ["up"], tiny_model_directory)
    with pytest.raises(BilevelError, match="sum, token or word"):
        bilevel_jax.score(["ice"], ["up"], tiny_model_directory, normalization="mean")
    with pytest.warns(UserWarning, match="<unk>"):
        bilevel_jax.score(["{ice}"], ["up"], tiny_model_directory)


def test_every_product_is_lowered_at_the_highest_precision(tiny_model_directory, monkeypatch):
    """An accelerator computes a float32 product of the default precision in TF32 or bfloat16."""
    score_candidates, programs = T5.score_candidates, []

    def record_programs(backbone, base_params, _, tokens, trees):
        def compute_total(adapter):
            return score_candidates(backbone, base_params, adapter, tokens, trees)[0].sum()

        adapter = jax.eval_shape(lambda: init_adapter(jax.random.key(0), base_params, 2, 4, ["v"]))
        programs.append(score_candidates.lower(backbone, base_params, None, tokens, trees))
        programs.append(jax.jit(jax.grad(compute_total)).lower(adapter))
        return np.zeros(trees.divisors.shape), None

    monkeypatch.setattr(T5, "score_candidates", record_programs)
    with jax.default_matmul_precision(None):
        bilevel_jax.score(["Go."], ["up", "go left."], tiny_model_directory)
    assert len(programs) == 2
    for text in (program.as_text() for program in programs):
        products = re.findall(r"dot_general.*", text)
        assert len(products) > 10
        assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
        assert "bf16" not in text
