import contextlib
import importlib
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import bilevel_jax
import envs_jax
from bilevel_jax import View
from bilevel_jax.builder import build_experiment
from bilevel_jax.cli.main import main
from bilevel_jax.runs.trained import TrainedRun
from bilevel_jax.runs.trainer import Trainer


class PrefixHanoi(envs_jax.Hanoi):
    """Some actions begin others. `move` begins `movement` as text only, and not as tokens."""

    def __init__(self):
        super().__init__()
        self.actions = "move", "move left", "move left twice", "movement", "wait", "go on"


def compute_peft_probabilities(directory, **texts):
    """Runs the sample in the docs."""
    page = (Path(__file__).parents[3] / "docs" / "deployment.md").read_text()
    exec(page.split("```python")[2].split("```")[0], names := {})
    return names["compute_probabilities"](directory, **texts)


def test_peft_gives_the_same_probabilities_with_the_real_model(tmp_path, monkeypatch):
    lora = bilevel_jax.LoraConfig(rank=4, targets=("q", "v", "wo"))
    options = {"action_history": 1, "show_task": True, "keep_thoughts": True}
    config = bilevel_jax.Config(env=PrefixHanoi, precision="float32", lora=lora, **options)
    trainer = Trainer(build_experiment(config))
    env, agent, initial = trainer.experiment.env, trainer.collector.agent, trainer.init_state()
    sample_noise = np.random.default_rng(0).normal
    prompt, action = jax.tree.map(
        lambda x: np.asarray(x) + sample_noise(0, 0.04, x.shape).astype(x.dtype), initial[:2]
    )
    state = initial._replace(prompt=prompt, action=action)
    trained = contextlib.nullcontext(
        TrainedRun(trainer, state, False, {"thoughts": "expert", "iteration": 0})
    )
    module = importlib.import_module("bilevel_jax.runs.export")
    monkeypatch.setattr(module, "open_trained_run", lambda *_, **__: trained)
    bilevel_jax.export("any", tmp_path / "out")

    env_state, history = jax.tree.map(lambda leaf: np.array(leaf)[0], state.episodes[:2])
    history[0], past_actions = history[1, ::-1], np.int32([4])
    thought = agent.reasoner.source.think(None, env_state.world, 0, 0)
    texts = dict.fromkeys(("observation", "observations"), env.text(env_state))
    texts["thought"] = envs_jax.join_phrases(agent.reasoner.source.phrases, thought)
    step = json.loads((tmp_path / "out/action/template.json").read_text())["history_step"]
    earlier = envs_jax.join_phrases(env.phrases, history[0])
    texts["history"] = step.format(observation=earlier, action="wait")
    for name in ("action", "prompt"):
        policy = getattr(agent, f"{name}_policy")(getattr(config, name))
        inputs = jax.tree.map(
            lambda x: x[None], policy.read(View(env_state, history, thought, (), past_actions))
        )
        predict = jax.jit(policy.predict)
        expected, untrained = (
            jax.nn.log_softmax(predict(trainer.base_params, policy_state, inputs).logits[0])
            for policy_state in (getattr(state, name), jax.device_get(getattr(initial, name)))
        )
        actual = compute_peft_probabilities(tmp_path / "out" / name, **texts)
        assert np.abs(np.exp(expected) - np.exp(untrained)).max() > 0.01
        np.testing.assert_allclose(actual, np.exp(expected), atol=1e-4)
        np.testing.assert_allclose(np.log(actual), expected, atol=1e-2)  # Improbable ones too.


def test_the_command_exports_a_run_and_replaces_nothing(finished_run, tmp_path, capsys):
    arguments = ["export", str(finished_run), str(tmp_path / "out")]
    main([*arguments, "--checkpoint", "5"])
    assert "iteration 5, thoughts: none" in capsys.readouterr().out
    texts = {"observation": "You are at row 0, column 0."}
    assert compute_peft_probabilities(tmp_path / "out" / "action", **texts).shape == (4,)
    with pytest.raises(SystemExit):
        main(arguments)
    assert "is not empty" in capsys.readouterr().err


def test_a_run_without_a_language_policy_is_refused(mlp_run, tmp_path):
    with pytest.raises(bilevel_jax.BilevelError, match="has no language model as a policy"):
        bilevel_jax.export(mlp_run, tmp_path / "out")
