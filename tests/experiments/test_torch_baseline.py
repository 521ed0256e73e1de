"""The PyTorch baseline does the work that it is compared on."""

import dataclasses

import jax
import numpy as np
import pytest
import torch.utils.flop_counter

import envs_jax
from bilevel_jax import Config, View, build_algorithm
from bilevel_jax.models.loading import load_model
from experiments.throughput.torch_baseline import Setting, TorchPolicy, TorchTrainer


def test_the_flop_count_equals_pytorchs(small_model):
    config, actions = Config(), ["go left", "go right"]
    policy = TorchPolicy(config, small_model, config.action, actions, Setting("float32", 1))
    for stack in (policy.model.encoder, policy.model.decoder):
        stack.config._attn_implementation = "eager"  # The counter doesn't see fused attention.
    with torch.no_grad(), torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        policy.predict(policy.encode(["left " * 95]))
    flops = small_model.backbone.count_flops(96, 2)
    assert flops < counter.get_total_flops() < 1.01 * flops  # The adapter is the rest.


def test_the_baseline_has_our_action_probabilities(small_model):
    config, env = Config(env="hanoi", precision="float32"), envs_jax.make("hanoi")
    source, (state, timestep) = env.thought_sources()["expert"], env.reset(jax.random.key(0))
    thought = source.think(None, state.world, 0, 0)
    algorithm, base_params = build_algorithm(config)
    policy = algorithm.collector.agent.action_policy(algorithm.hyperparameters.action)

    @jax.jit
    def predict(base_params):
        inputs = policy.read(View(state, timestep.observation[None], thought))
        batch = jax.tree.map(lambda leaf: leaf[None], inputs)
        return policy.predict(base_params, policy.init(jax.random.key(0), base_params), batch)

    baseline = TorchPolicy(config, small_model, config.action, env.actions, Setting("float32", 1))
    text = f"{env.text(state)} It is on rod A. {env.action_request}"
    expected = baseline.predict(baseline.encode([text]))[0].probs.detach().cpu()
    np.testing.assert_allclose(jax.nn.softmax(predict(base_params).logits), expected, atol=1e-4)


@pytest.mark.parametrize("candidates", [("left", "right", "up"), ("1", "2")])
def test_the_baseline_has_a_decoders_probabilities(tiny_decoder_directory, candidates):
    config, model = Config(model=(name := str(tiny_decoder_directory))), load_model(name)
    policy = TorchPolicy(config, model, config.action, candidates, Setting("float32", 2))
    texts, (before, after) = ["Go on.", "Which way is the best?"], model.tokenizer.text_frame
    model_of_torch = policy.model.get_base_model()
    for text, probabilities in zip(
        texts, policy.predict(policy.encode(texts))[0].probs, strict=True
    ):
        rows = torch.tensor(
            model.tokenizer.encode([f"{before}{text}{after} {c}" for c in candidates])
        )
        scores = model_of_torch(rows).logits[0, -2, rows[:, -1]]
        torch.testing.assert_close(probabilities, scores.softmax(0), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_baseline_trains_both_policies(tiny_config, tiny_model):
    config = dataclasses.replace(tiny_config, env="hanoi", env_options={}, epochs=2)
    torch.manual_seed(0)
    trainer = TorchTrainer(config, tiny_model, Setting("bfloat16", 24))
    policies = trainer.action, trainer.prompt
    initial_params = [[param.clone() for param in policy.params] for policy in policies]
    assert trainer.run_iteration(8) < 0  # Illegal moves have a cost.
    for params, policy in zip(initial_params, policies, strict=True):
        pairs = zip(params, policy.params, strict=True)
        assert np.mean([not torch.equal(*pair) for pair in pairs]) > 0.5
