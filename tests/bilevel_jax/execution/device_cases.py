"""Computations that divide among devices. As a script, it saves their results for all devices."""

import dataclasses
import functools
import sys

import jax
import numpy as np

import bilevel_jax
from bilevel_jax import Config, LoraConfig, Network, PolicyConfig, Prediction, Samples
from bilevel_jax.algorithms.learner import Learner
from bilevel_jax.execution.executors import Executor
from bilevel_jax.execution.parallel import ReplicatedFunction
from bilevel_jax.models.candidates import build_tree, pad_tree
from bilevel_jax.models.loading import load_model
from bilevel_jax.models.tokenizer import pad_rows
from bilevel_jax.policies.language import LanguageScorer, TokenInput
from bilevel_jax.types import DEVICE_AXIS, MASKED_LOGIT
from tests.bilevel_jax.collectors.host.text_envs import Counter

CONFIG = PolicyConfig()


def build_language_batch(model):
    """Rows repeat. Some differ only in their candidates, and some only in their mask."""
    generator, size = np.random.default_rng(0), 24
    scorer = LanguageScorer(model.backbone, model.tokenizer, LoraConfig())
    network = Network(scorer.init, None, functools.partial(scorer.predict, CONFIG), chunk_size=3)
    tokens = pad_rows(model.tokenizer.encode(["Go.", "Where is the ice?"]), 8)
    trees = [
        pad_tree(build_tree(texts, model.tokenizer.encode(texts)), 3, 3, 2)
        for texts in (["go left", "go", "up"], ["down", "turn right", "go up"])
    ]
    token_indices, tree_indices, mask_indices = generator.integers(2, size=(3, size))
    valid = np.array([[True, True, True], [True, True, False]])[mask_indices]
    candidates = jax.tree.map(lambda *leaves: np.stack(leaves)[tree_indices], *trees)
    logits = np.where(valid, generator.normal(size=(size, 3)), MASKED_LOGIT)
    samples = Samples(
        inputs=TokenInput(tokens[token_indices], candidates, valid),
        old=Prediction(logits, generator.normal(size=size)),
        action_indices=generator.integers(2, size=(size, 1)),
        advantages=generator.normal(size=(size, 1)),
        returns=generator.normal(size=size),
    )
    shapes = jax.eval_shape(network.init, jax.random.key(0), model.base_params)
    return network, jax.tree.map(lambda x: generator.normal(0, 0.01, x.shape), shapes), samples


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def compute_language_gradient(model, executor_name="deduplicating"):
    """Returns the loss and then the gradient, as one vector."""
    network, params, samples = build_language_batch(model)
    compute = dataclasses.replace(model.backbone.compute, executor=executor_name)
    learner = Learner(lambda _: network, 1, executor=Executor(compute, DEVICE_AXIS))
    compute_gradient = ReplicatedFunction(learner.compute_gradient)
    metrics, gradient = compute_gradient(CONFIG, model.base_params, params, samples)
    return flatten_tree((metrics["loss"], gradient))


def run_iteration(model_directory, on_host, axis_name=None):
    """Returns the action policy's state after one iteration, under `pmap` with an `axis_name`."""
    options = {"env": Counter(), "workers": 1} if on_host else {"env_options": {"map": "SFG"}}
    config = Config(model=model_directory, method="vanilla-ppo", precision="float32", **options)
    algorithm, base_params = bilevel_jax.build_algorithm(config, axis_name=axis_name)
    state = jax.jit(algorithm.init_state)(jax.random.key(0), base_params)
    function = algorithm.run_iteration if on_host else jax.jit(algorithm.run_iteration)
    if axis_name:
        mapped = jax.pmap(
            lambda _, *arguments: algorithm.run_iteration(*arguments),
            axis_name,
            in_axes=(0, None, None),
            out_axes=None,
        )
        function = functools.partial(mapped, np.arange(jax.device_count()))
    state, _ = function(base_params, state)
    algorithm.close()
    return flatten_tree(state.action)


if __name__ == "__main__":
    _, model_directory, output_path = sys.argv
    np.savez(
        output_path,
        device_count=jax.device_count(),
        gradient=compute_language_gradient(load_model(model_directory)),
        device=run_iteration(model_directory, False, "own_axis"),
        host=run_iteration(model_directory, True),
    )
