"""A decoder-only model as the policy and as the reasoner."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import bilevel_jax
from bilevel_jax import BilevelError
from bilevel_jax.builder import build_experiment
from bilevel_jax.reasoners import local
from rpo import LLM

SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def decoder_config(tiny_config, tiny_decoder_directory):
    return dataclasses.replace(
        tiny_config,
        model=str(tiny_decoder_directory),
        iterations=2,
        chunk_tokens=1200,
        eval_episodes=20,
    )


def test_training_deployment_and_the_export_agree(decoder_config, tmp_path):
    bilevel_jax.train(decoder_config, run := tmp_path / "run", quiet=True)
    step = bilevel_jax.play(run)[0]
    deployed = bilevel_jax.load_agent(run).compute_probabilities(step.observation)
    page, namespace = Path(__file__).parents[3] / "docs" / "deployment.md", {}
    exec(re.findall(r"```python\n(import json.*?)```", page.read_text(), re.DOTALL)[0], namespace)
    directory = bilevel_jax.export(run, tmp_path / "export")[0]
    exported = namespace["compute_probabilities"](directory, observation=step.observation)
    assert deployed[step.action] == pytest.approx(step.probability, abs=1e-4)
    np.testing.assert_allclose(exported, list(deployed.values()), atol=1e-4)


@SLOW
@pytest.mark.parametrize(
    "options",
    [
        {"method": "gflan", "algorithm": "grpo", "action_history": 1},
        {"method": "symbolic", "host": True, "workers": 1},
    ],
)
def test_other_methods_and_collectors_train(decoder_config, tmp_path, read_metrics, options):
    bilevel_jax.train(dataclasses.replace(decoder_config, **options), tmp_path / "run", quiet=True)
    assert all(line["action_gradient_norm"] > 0 for line in read_metrics(tmp_path / "run"))


@SLOW
def test_a_local_reasoner_is_held_once_and_resumes_from_its_stored_thoughts(
    decoder_config, tmp_path, read_metrics, monkeypatch
):
    options = {"thoughts": f"local:{decoder_config.model}", "workers": 1, "keep_thoughts": True}
    config = dataclasses.replace(decoder_config, **options)
    experiment = build_experiment(config)
    assert experiment.client._model is experiment.model
    bilevel_jax.train(config, tmp_path / "whole", quiet=True)
    bilevel_jax.train(dataclasses.replace(config, iterations=1), tmp_path / "part", quiet=True)
    lines = (tmp_path / "whole" / local.REPLIES_FILE).read_text().split("\n")[1:]
    assert len({json.loads(line)["key"] for line in lines}) == len(lines) >= 4 * 4
    shutil.copy(tmp_path / "whole" / local.REPLIES_FILE, tmp_path / "part")
    monkeypatch.setattr(local, "generate_tokens", None)
    bilevel_jax.resume(tmp_path / "part", 2, quiet=True)
    whole, resumed = (
        [
            {k: v for k, v in line.items() if "seconds" not in k}
            for line in read_metrics(tmp_path / name)
        ]
        for name in ("whole", "part")
    )
    assert resumed == whole and whole[1]["reasoner_tokens"] > 0


def test_a_local_model_writes_a_table_in_batches(tiny_decoder_directory, tmp_path, monkeypatch):
    batch_sizes, generate = [], local.generate_tokens

    def record_batch(decoder, params, prompts, *options):
        batch_sizes.append(len(prompts))
        return generate(decoder, params, prompts, *options)

    monkeypatch.setattr(local, "generate_tokens", record_batch)
    llm, options = LLM(f"local:{tiny_decoder_directory}"), {"max_thought_tokens": 6, "quiet": True}
    result = bilevel_jax.write_thoughts("frozen-lake", llm, tmp_path / "table.toml", **options)
    assert result["written"] == 64 <= result["tokens"]["reasoner"]["calls"]
    assert batch_sizes[:2] == [32, 32] and len(batch_sizes) <= 5


def test_a_local_reasoner_must_be_a_decoder(tiny_config):
    with pytest.raises(BilevelError, match="must be a decoder-only model"):
        build_experiment(dataclasses.replace(tiny_config, thoughts=f"local:{tiny_config.model}"))
