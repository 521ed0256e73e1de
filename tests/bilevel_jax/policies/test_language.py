import dataclasses
import functools

import chex
import jax
import numpy as np
import pytest

import envs_jax
from bilevel_jax import BilevelError, LoraConfig, Network, PolicyConfig, Samples, View
from bilevel_jax.algorithms.learner import Learner
from bilevel_jax.collectors.host.policy import HostPolicy
from bilevel_jax.execution.bucketing import group_by_shape, resize_logits, stack_rows
from bilevel_jax.execution.executors import Executor
from bilevel_jax.models.candidates import build_tree, pad_tree
from bilevel_jax.models.tokenizer import pad_rows
from bilevel_jax.policies import language, mlp
from bilevel_jax.policies.template import build_action_template, build_question_template
from bilevel_jax.types import DEVICE_AXIS, PAD_TOKEN

CONFIG = PolicyConfig()
TEXT_TEMPLATE = build_action_template("", None)
VIEWS = [
    View(None, ("You are here.",), "", ("left", "right", "up")),
    View(None, ("It is a long way. " * 8,), "", ("go to the desk", "go to the bed", "look")),
    View(None, ("You are here.",), "", ("left", "right")),
    View(None, ("You are here.",), "", ("left", "right", "up")),
]
DOOR_ACTIONS = "open the door", "open the door with the key", "look"


@pytest.fixture(scope="module")
def scorer(tiny_model):
    compute = dataclasses.replace(tiny_model.backbone.compute, chunk_tokens=1)
    backbone = tiny_model.backbone.with_compute(compute)
    return language.LanguageScorer(backbone, tiny_model.tokenizer, LoraConfig())


def read_text(scorer, observation, actions):
    network = language.build_text_network(scorer, TEXT_TEMPLATE)(CONFIG)
    return network.read(View(None, (observation,), "", actions))


@pytest.mark.slow
def test_buckets_give_the_scores_and_the_update_of_one_padded_batch(tiny_model, scorer):
    def pad_input(view):
        rows = scorer.tokenizer.encode(view.actions)
        tokens = scorer.tokenizer.frame_input(scorer.tokenizer.encode(view.observation_history)[0])
        tree = pad_tree(build_tree(view.actions, rows), 9, 3, 5)
        return language.TokenInput(pad_rows([tokens], 70)[0], tree, np.arange(3) < len(rows))

    key, base_params, inputs = jax.random.key(0), tiny_model.base_params, map(pad_input, VIEWS)
    network = Network(scorer.init, None, functools.partial(scorer.predict, CONFIG))
    padded, inputs = Learner(lambda _: network, 2)(CONFIG), stack_rows(list(inputs))
    executor = Executor(scorer.backbone.compute, DEVICE_AXIS)
    learner = Learner(language.build_text_network(scorer, TEXT_TEMPLATE), 2, executor=executor)
    bucketed, state = HostPolicy(learner, CONFIG, executor), jax.jit(padded.init)(key, base_params)

    old = jax.jit(padded.predict)(base_params, state, inputs)
    rows, token_counts = zip(*map(bucketed.read, VIEWS), strict=True)
    np.testing.assert_array_equal(token_counts, np.sum(inputs.tokens != PAD_TOKEN, axis=1))
    predictions = bucketed.predict_rows(CONFIG, base_params, state, rows)
    logits = np.stack([resize_logits(prediction.logits, 3) for prediction in predictions])
    np.testing.assert_allclose(jax.nn.softmax(logits), jax.nn.softmax(old.logits), rtol=1e-3)

    returns = np.array([1.0, -2.0, 0.5, 3.0], np.float32)
    samples = Samples(inputs, old, np.array([[0], [2], [1], [1]]), returns[:, None], returns)
    expected = jax.jit(padded.update)(key, base_params, state, samples)
    ragged_samples = samples._replace(inputs=stack_rows(rows, ragged=True))
    actual = bucketed(CONFIG).update(key, base_params, state, ragged_samples)
    assert expected[1]["gradient_norm"] > 0.01 and actual[1]["distinct_inputs"] == 3
    chex.assert_trees_all_close(actual, expected, rtol=1e-3, atol=2e-5)


def test_many_sizes_fall_into_few_buckets(scorer):
    sizes = np.random.default_rng(0).integers((30, 1), (250, 40), (200, 2))
    rows = [
        read_text(scorer, "word " * words, tuple(f"take thing {n} from desk" for n in range(count)))
        for words, count in sizes
    ]
    assert len(group_by_shape(rows)) <= 12


def test_inputs_over_the_limits_are_refused(scorer):
    with pytest.raises(BilevelError, match="1,025 valid actions"):
        read_text(scorer, "Hm.", tuple(map(str, range(1025))))
    with pytest.raises(BilevelError, match=r"is 601 tokens long.*max_input_tokens"):
        read_text(scorer, "word " * 600, ("left",))


def test_text_that_spells_a_special_token_is_read_as_unknown(scorer):
    *row, end = (
        t for t in read_text(scorer, "a </s> b <pad> <extra_id_0>", ("x",)).tokens if t >= 0
    )
    assert row.count(scorer.tokenizer.unknown_token) == 3
    assert end == scorer.tokenizer.end_token and not {0, end} & set(row)


class EchoScorer(language.LanguageScorer):
    def predict(self, config, base_params, params, inputs):
        return inputs.candidates


def get_candidate_rows(scorer, actions, reads_strings):
    """Returns the tokens that the model would score for each action."""
    if reads_strings:
        tokens = read_text(scorer, "A door.", actions).candidates.tokens[: len(actions)]
    else:
        template, env = build_action_template("Act.", actions), envs_jax.make("frozen-lake")
        network = language.build_phrase_network(EchoScorer(**vars(scorer)), template, env, ())
        inputs = language.PhraseInput(np.zeros((1, 1, 2), int), np.zeros((1, 0), int), None)
        tokens = network(CONFIG).predict(None, None, inputs).tokens[0]
    return [row[row != PAD_TOKEN].tolist() for row in tokens]


@pytest.mark.parametrize("reads_strings", [False, True])
def test_only_an_action_that_begins_another_gets_an_end_token(scorer, reads_strings):
    prefix, *others = scorer.tokenizer.encode(DOOR_ACTIONS)
    expected = [[*prefix, scorer.tokenizer.end_token], *others]
    assert get_candidate_rows(scorer, DOOR_ACTIONS, reads_strings) == expected
    legacy_scorer = dataclasses.replace(scorer, terminate_prefixes=False)
    assert get_candidate_rows(legacy_scorer, DOOR_ACTIONS, reads_strings) == [prefix, *others]


def test_only_a_step_with_a_prefix_is_scored_per_token(scorer):
    for actions, expected in [(DOOR_ACTIONS, [4, 6, 1]), (DOOR_ACTIONS[1:], [1, 1])]:
        divisors = read_text(scorer, "A door.", actions).candidates.divisors
        assert divisors[: len(actions)].tolist() == expected


@pytest.mark.parametrize(
    ("actions", "reads_strings"),
    [(("go left", "go  left"), False), (("go left", "go  left"), True), (("向左", "向右"), True)],
)
def test_actions_with_equal_tokens_are_refused_by_name(scorer, actions, reads_strings):
    with pytest.raises(BilevelError, match="{!r} and {!r} the same tokens".format(*actions)):
        get_candidate_rows(scorer, actions, reads_strings)


def test_the_embedding_network_refuses_actions_with_equal_tokens(tiny_model):
    network = mlp.build_embedding_network(tiny_model, build_action_template("", None))(CONFIG)
    with pytest.raises(BilevelError, match="'<' and '\\^' the same tokens"):
        network.read(View(None, ("A door.",), "", ("<", "^")))


@pytest.mark.parametrize("value_trains_adapter", [False, True])
def test_the_value_loss_reaches_the_adapter_only_if_set(tiny_model, scorer, value_trains_adapter):
    config = PolicyConfig(value_trains_adapter=value_trains_adapter)
    inputs = stack_rows([read_text(scorer, "You are here.", ("left", "right"))])

    @jax.jit
    def compute_value_gradient(base_params):
        params = scorer.init(jax.random.key(0), base_params)._replace(value_head=np.arange(17.0))
        return jax.grad(lambda p: scorer.predict(config, base_params, p, inputs).value[0])(params)

    gradients = jax.tree.leaves(compute_value_gradient(tiny_model.base_params).adapter)
    assert any(map(np.any, jax.device_get(gradients))) == value_trains_adapter


def test_a_short_history_is_scored_alike_in_a_narrower_bucket(tiny_model, scorer):
    compute = dataclasses.replace(scorer.backbone.compute, length_bucket_count=2)
    scorer = dataclasses.replace(scorer, backbone=scorer.backbone.with_compute(compute))
    env, template = envs_jax.make("frozen-lake"), build_question_template(["Why?", "How?"], 3)
    network = language.build_phrase_network(scorer, template, env)(CONFIG)
    histories = np.ones((2, 4, 2), np.int32)
    histories[0, :3] = envs_jax.BLANK
    inputs = jax.vmap(network.read)(View(None, histories, None))
    narrowest, _ = network.chunk_size(inputs).buckets
    assert narrowest.mask.tolist() == [True, False]
    trimmed, params = narrowest.trim(inputs), scorer.init(jax.random.key(0), tiny_model.base_params)
    assert trimmed.tokens.shape[1] < network.count_tokens(jax.tree.map(lambda x: x[1], inputs))
    actual, expected = (
        network.predict(tiny_model.base_params, params, x) for x in (trimmed, inputs)
    )
    np.testing.assert_allclose(actual.logits[0], expected.logits[0], rtol=1e-4)
