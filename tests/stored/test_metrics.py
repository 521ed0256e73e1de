"""Fixed-seed runs with the defaults of release 0.1.0 give its metrics and summaries."""

import json
from pathlib import Path

import jax
import pytest
from flax import traverse_util

import bilevel_jax
from bilevel_jax.config import parse_config

DIRECTORY = Path(__file__).with_name("1")
RECORDS = json.loads((DIRECTORY / "metrics.json").read_text())
# Each run compiles for about 20 s. CI runs them all.
DEFAULT_NAMES = "vanilla-ppo", "ucb", "weaning"


def flatten_results(metrics, summary):
    results = {f"line {index}": line for index, line in enumerate(metrics)} | {"summary": summary}
    return traverse_util.flatten_dict(results, sep=".")


def allow_rounding(value):
    return pytest.approx(value, rel=1e-3, abs=1e-4) if isinstance(value, float) else value


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in DEFAULT_NAMES)) for n in RECORDS]
)
def test_a_run_gives_the_recorded_results(name, tiny_model_directory, tmp_path, monkeypatch):
    record, metrics = RECORDS[name], []
    options = record["options"] | {"model": str(tiny_model_directory)}
    monkeypatch.chdir(DIRECTORY if "thoughts" in options else DIRECTORY.parents[2])
    options |= {"normalize_rewards": False, "keep_thoughts": "wean" not in options}
    if options.get("method", "bilevel") == "bilevel":
        options["prompt"] = {"estimator": "expected"}
    config = parse_config(options)
    summary = bilevel_jax.train(config, tmp_path, callback=metrics.append, quiet=True)

    if "weaning" in name:  # The record has no evaluation with thoughts.
        summary |= {"question_shares": [], "questions_by_situation": {}}
    actual = flatten_results(metrics := metrics[1:], summary)
    expected = flatten_results(record["metrics"], record["summary"])
    if name.startswith("host"):
        # The record counts padding, up to the bucket's width. The host's tests check the count.
        for key in [key for key in expected if key.endswith("_input_tokens")]:
            padded_count = expected.pop(key)
            assert padded_count / 2 <= actual[key] <= padded_count, key
    if name == "host-ucb":  # The record counts no input for a bandit, where the device counts one.
        expected |= {key: 1 for key in expected if key.endswith("prompt_scored_inputs")}
    assert len(metrics) == len(record["metrics"])
    assert {key: actual[key] for key in expected} == jax.tree.map(allow_rounding, expected)
