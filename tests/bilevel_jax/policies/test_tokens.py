"""The tokens that are gathered from phrase indices are those of the joined text."""

import functools
import re

import jax
import numpy as np
import pytest
import transformers

import envs_jax
from bilevel_jax import BilevelError, LoraConfig, PolicyConfig
from bilevel_jax.policies.language import LanguageScorer, PhraseInput, build_phrase_network
from bilevel_jax.policies.template import build_action_template, build_question_template
from bilevel_jax.policies.tokens import TokenTable, join_tokens
from bilevel_jax.types import PAD_TOKEN
from envs_jax import BLANK, join_phrases


class EchoScorer(LanguageScorer):
    def predict(self, config, base_params, params, inputs):
        return inputs.tokens


@pytest.fixture(scope="module")
def assert_tokens():
    tokenizer = transformers.T5Tokenizer.from_pretrained("google/flan-t5-small")

    def check(row, text, add_special_tokens=True):
        expected = tokenizer(text, add_special_tokens=add_special_tokens).input_ids
        assert row.tolist() == expected + [PAD_TOKEN] * (len(row) - len(expected)), text

    return check


@pytest.fixture(scope="module")
def gather_tokens(tiny_model):
    """Returns the tokens that the model would get, and the count that the metrics would report."""
    scorer = EchoScorer(tiny_model.backbone, tiny_model.tokenizer, LoraConfig())

    def gather(template, env, thought_phrases, inputs):
        network = build_phrase_network(scorer, template, env, thought_phrases)(PolicyConfig())
        functions = functools.partial(network.predict, None, None), jax.vmap(network.count_tokens)
        return jax.device_get(jax.jit(lambda x: [function(x) for function in functions])(inputs))

    return gather


def sample_indices(phrases, count):
    generator = np.random.default_rng(0)
    columns = [generator.integers(BLANK, len(slot), count) for slot in phrases]
    return np.array(columns, np.int32).reshape(len(phrases), count).T


@pytest.mark.parametrize("name", [n for n in envs_jax.names() if not re.match("babyai-[^m]", n)])
def test_action_inputs_are_those_of_the_tokenizer(gather_tokens, assert_tokens, name):
    env, count = envs_jax.make(name), 300
    template = build_action_template(env.action_request, env.actions)
    sources = [source.phrases for source in env.thought_sources().values()]
    merged = [[text for phrases in sources for slot in phrases for text in slot]]
    for thought_phrases in [merged, ()] if name == "frozen-lake" else [merged]:
        observations, thoughts = (sample_indices(p, count) for p in (env.phrases, thought_phrases))
        inputs = PhraseInput(observations[:, None], thoughts, np.ones((count, len(env.actions))))
        rows, counts = gather_tokens(template, env, thought_phrases, inputs)
        np.testing.assert_array_equal(counts, np.sum(rows != PAD_TOKEN, axis=1))
        for observation, thought, row in zip(observations, thoughts, rows, strict=True):
            texts = join_phrases(env.phrases, observation), join_phrases(thought_phrases, thought)
            assert_tokens(row, " ".join([*texts, env.action_request]))


def test_the_prompt_policy_reads_the_history_and_the_questions(gather_tokens, assert_tokens):
    env = envs_jax.make("frozen-lake")
    template = build_question_template(env.questions, history=2)
    inputs = PhraseInput(np.array([[[BLANK, BLANK], [0, 0], [1, 0]]]), None, np.ones((1, 4)))
    observations = "You are at row 0, column 0.", "You are at row 1, column 0."
    expected = " ".join(observations) + (
        " 1 Where is the goal? 2 Is a hole near? 3 Which way is best? 4 How far is it?"
    )
    assert_tokens(gather_tokens(template, env, None, inputs)[0][0], expected)
    assert template.format_text(observations, None) == expected


def test_random_phrases_join_as_the_tokenizer_joins_them(tiny_model, assert_tokens):
    generator, letters = np.random.default_rng(0), list("abcdeT  019.,?-'é\n")
    phrases = [
        ["".join(generator.choice(letters, generator.integers(12))) for _ in range(9)]
        for _ in range(5)
    ]
    table, indices = TokenTable(tiny_model.tokenizer, phrases), sample_indices(phrases, 200)
    rows = jax.jit(jax.vmap(lambda row: join_tokens([table.gather(row)])))(indices)
    for row, selection in zip(np.asarray(rows), indices, strict=True):
        assert_tokens(row, join_phrases(phrases, selection), add_special_tokens=False)


@pytest.mark.parametrize(("word", "part"), [("a{b", "{"), ("漢", "漢"), ("</s>", "<")])
def test_a_phrase_that_the_tokenizer_cannot_represent_is_refused(tiny_model, word, part):
    with pytest.raises(BilevelError) as error:
        TokenTable(tiny_model.tokenizer, [["Fine.", f"A {word} here."]])
    assert f"can't represent {part!r} in the phrase 'A {word} here.'" in str(error.value)
