"""Neither the executor nor the number of devices changes a result."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest

from bilevel_jax import compute_ppo_loss
from tests.bilevel_jax.execution import device_cases, sharding_cases


@pytest.fixture(scope="module")
def assert_plain_gradient(tiny_model):
    network, params, samples = device_cases.build_language_batch(tiny_model)

    def compute_mean_loss(params, base_params, samples):
        predictions = network.predict(base_params, params, samples.inputs)
        compute_loss = functools.partial(compute_ppo_loss, device_cases.CONFIG)
        return jax.vmap(compute_loss)(predictions, samples).mean()

    compute_gradient = jax.jit(jax.value_and_grad(compute_mean_loss))
    expected = device_cases.flatten_tree(compute_gradient(params, tiny_model.base_params, samples))

    def check(actual):
        # The loss, the adapter and the value head differ in scale, so each is compared by itself.
        boundaries = [1, -len(params.value_head)]
        parts = np.split(actual - expected, boundaries), np.split(expected, boundaries)
        for error, part in zip(*parts, strict=True):
            assert np.linalg.norm(error) < 1e-4 * np.linalg.norm(part)

    return check


@pytest.mark.parametrize("executor", ["deduplicating", "dense"])
def test_an_executor_gives_the_plain_loss_and_gradient(tiny_model, assert_plain_gradient, executor):
    assert_plain_gradient(device_cases.compute_language_gradient(tiny_model, executor))


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4])
def test_several_devices_give_the_results_of_one(
    tiny_model_directory, assert_plain_gradient, start_python, tmp_path, monkeypatch, count
):
    monkeypatch.chdir(Path(__file__).parents[3])
    arguments = "-m", device_cases.__name__, tiny_model_directory, tmp_path / "results.npz"
    process = start_python(*arguments, devices=count)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    results = np.load(tmp_path / "results.npz")
    assert results["device_count"] == count
    assert_plain_gradient(results["gradient"])
    for name in ("device", "host"):
        expected = device_cases.run_iteration(str(tiny_model_directory), name == "host")
        np.testing.assert_allclose(results[name], expected, rtol=1e-3, atol=1e-4, err_msg=name)


@pytest.mark.slow
def test_a_sharded_model_gives_the_results_of_one_device(
    tiny_decoder_directory, start_python, tmp_path, monkeypatch, read_metrics, assert_metrics_close
):
    monkeypatch.chdir(Path(__file__).parents[3])
    arguments = "-m", sharding_cases.__name__, tiny_decoder_directory, tmp_path / "four"
    process = start_python(*arguments, devices=4)
    sharding_cases.train(str(tiny_decoder_directory), tmp_path / "one", shard_model=False)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert_metrics_close(read_metrics(tmp_path / "four"), read_metrics(tmp_path / "one"))
    counts = json.loads(output.splitlines()[-1])
    assert counts["loaded_share"] < 0.251
    assert counts["llama_7b_bytes"] == (6_738_415_616 - 266_240) * 2 // 4 + 266_240 * 4
