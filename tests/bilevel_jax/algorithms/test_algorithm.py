"""The functional core under the caller's own transformations."""

import dataclasses
import runpy
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bilevel_jax
from bilevel_jax import ComputeConfig, Parts, PolicyConfig
from bilevel_jax.execution import compute

EXAMPLES = Path(__file__).parents[3] / "examples"
ITERATION_COUNT = 3


def assert_close(actual, expected):
    chex.assert_trees_all_close(actual, expected, rtol=1e-3, atol=1e-4)


def assert_equal_to_lines(metrics, lines):
    """`metrics` are `[iterations]`. `train` logs only sums of the counts, and None for NaN."""
    for name in metrics.keys() - {"episodes_started", "steps_taken"}:
        expected = np.array([line[name] for line in lines], float)
        np.testing.assert_allclose(metrics[name], expected, rtol=1e-3, atol=1e-4, err_msg=name)


def select_row(tree, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


@pytest.fixture(scope="module")
def mlp_config(tiny_config):
    options = {"method": "vanilla-ppo", "iterations": ITERATION_COUNT, "epochs": 2}
    return dataclasses.replace(tiny_config, **options, eval_interval=3)


@pytest.fixture(scope="module")
def mlp(mlp_config):
    return bilevel_jax.build_algorithm(mlp_config)


@pytest.fixture(scope="module")
def run_sequentially(mlp):
    """Returns the last state and the stacked metrics of a Python loop over the two stages."""
    algorithm, base_params = mlp
    stages = algorithm.init_state, algorithm.collect_rollout, algorithm.update_policies
    init_state, collect_rollout, update_policies = map(jax.jit, stages)

    def run(seed, hyperparameters=algorithm.hyperparameters):
        state, rows = init_state(jax.random.key(seed), base_params, hyperparameters), []
        for _ in range(ITERATION_COUNT):
            state, trajectory = collect_rollout(base_params, state)
            assert trajectory.reward.shape == (8, 8)
            state, metrics = update_policies(base_params, state, trajectory)
            rows.append(metrics)
        return state, jax.tree.map(lambda *leaves: np.stack(leaves), *rows)

    return run


def scan_iterations(algorithm, base_params, state):
    return jax.lax.scan(
        lambda state, _: algorithm.run_iteration(base_params, state), state, length=ITERATION_COUNT
    )


def test_the_sequential_stages_equal_train(mlp_config, run_sequentially, tmp_path):
    lines = []
    bilevel_jax.train(mlp_config, tmp_path, callback=lines.append, quiet=True)
    state, metrics = run_sequentially(0)
    assert state.iteration == ITERATION_COUNT
    assert_equal_to_lines(metrics, lines[1:])


@pytest.mark.slow
def test_scan_equals_the_sequential_stages(mlp, run_sequentially):
    algorithm, base_params = mlp
    state = jax.jit(algorithm.init_state)(jax.random.key(0), base_params)
    assert_close(scan_iterations(algorithm, base_params, state), run_sequentially(0))


def test_vmap_over_seeds_and_hyperparameters_equals_separate_runs(mlp, run_sequentially):
    algorithm, base_params = mlp

    def set_options(hyperparameters, learning_rate, discount):
        changes = {"learning_rate": learning_rate, "discount": discount}
        return hyperparameters._replace(
            action=dataclasses.replace(hyperparameters.action, **changes)
        )

    def run(seed, *options):
        state = algorithm.init_state(jax.random.key(seed), base_params)
        state = state._replace(hyperparameters=set_options(state.hyperparameters, *options))
        return scan_iterations(algorithm, base_params, state)

    seeds, options = np.array([0, 1, 1]), np.float32([[3e-3, 0.95], [3e-3, 0.95], [1e-2, 0.5]])
    results = jax.jit(jax.vmap(run))(seeds, *options.T)
    for index, seed in enumerate(seeds):
        hyperparameters = set_options(algorithm.hyperparameters, *options[index])
        assert_close(select_row(results, index), run_sequentially(seed, hyperparameters))
    assert len(set(results[1]["action_loss"][:, -1].tolist())) == 3


@pytest.mark.slow
def test_the_dense_executor_gives_the_same_run(mlp_config, run_sequentially):
    config = dataclasses.replace(mlp_config, executor="dense")
    algorithm, base_params = bilevel_jax.build_algorithm(config)
    state = jax.jit(algorithm.init_state)(jax.random.key(0), base_params)
    state, metrics = scan_iterations(algorithm, base_params, state)
    expected_state, expected_metrics = run_sequentially(0)
    assert_close(state, expected_state)
    assert_close(metrics["action_loss"], expected_metrics["action_loss"])
    assert metrics["action_distinct_inputs"].min() == 64
    assert expected_metrics["action_distinct_inputs"].max() <= 4


@pytest.mark.slow
def test_an_iteration_compiles_once(mlp, caplog):
    algorithm, base_params = mlp
    run_iteration = jax.jit(algorithm.run_iteration)
    state = jax.jit(algorithm.init_state)(jax.random.key(0), base_params)
    with jax.log_compiles():
        state, _ = run_iteration(base_params, state)
        assert "Compiling" in caplog.text
        caplog.clear()
        run_iteration(base_params, run_iteration(base_params, state)[0])
        assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("method", "axis_name", "rematerialization"),
    [("bilevel", None, "selective"), ("bilevel-paper", "devices", "full")],
)
def test_an_iteration_lowers_for_accelerators(
    tiny_config, tiny_model, monkeypatch, method, axis_name, rematerialization
):
    with monkeypatch.context() as patch:
        patch.setattr(compute, "is_accelerator", lambda: True)
        patch.setattr(compute, "MIN_CHUNK_TOKENS", 1 if rematerialization == "selective" else 2**40)
        selected = compute.select_compute_config(tiny_model.backbone)
    assert isinstance(selected, ComputeConfig) and selected.precision == "bfloat16"
    assert selected.rematerialization == rematerialization and not selected.bfloat16_as_uint16
    config = dataclasses.replace(tiny_config, method=method, num_envs=compute.ACCELERATOR_NUM_ENVS)
    algorithm, base_params = bilevel_jax.build_algorithm(
        config, compute=selected, axis_name=axis_name
    )
    state = jax.eval_shape(algorithm.init_state, jax.random.key(0), base_params)
    function = algorithm.run_iteration
    if axis_name:
        mesh = jax.sharding.Mesh(jax.devices()[:1], axis_name)
        function = jax.shard_map(
            function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
        )
    exported = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(base_params, state)
    program = exported.mlir_module()
    assert exported.platforms == ("cuda", "tpu") and "bf16" in program
    assert "callback" not in program and ("all_reduce" in program) == bool(axis_name)


def test_the_example_vmaps_the_language_policies_as_train_runs_them(
    tiny_config, finished_run, read_metrics, monkeypatch, capsys
):
    script = EXAMPLES / "vmap_seeds.py"
    monkeypatch.setattr(sys, "argv", [str(script), "bilevel"])
    monkeypatch.setattr(bilevel_jax, "Config", lambda **x: dataclasses.replace(tiny_config, **x))
    metrics = runpy.run_path(str(script), run_name="__main__")["metrics"]
    assert_equal_to_lines(select_row(metrics, 0), read_metrics(finished_run))
    assert len(set(metrics["prompt_entropy"][:, -1].tolist())) == 8
    assert (metrics["action_kl"] != 0).any()
    assert capsys.readouterr().out.count("Seed") == 8
    assert len(script.read_text().splitlines()) < 40


def test_the_example_trains_with_its_own_loss(
    mlp_config, run_sequentially, read_metrics, tmp_path, monkeypatch
):
    script = EXAMPLES / "own_loss.py"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bilevel_jax, "Config", lambda **x: dataclasses.replace(mlp_config, **x))
    summary = runpy.run_path(str(script), run_name="__main__")["summary"]
    first_line, ppo_metrics = read_metrics(Path(summary["folder"]))[0], run_sequentially(0)[1]
    # The first rollout is the same. This loss lacks the entropy bonus, which is 0.01 x ln 4.
    assert first_line["action_return"] == pytest.approx(ppo_metrics["action_return"][0])
    difference = first_line["action_loss"] - ppo_metrics["action_loss"][0]
    assert difference == pytest.approx(0.01 * np.log(4), abs=2e-3)
    assert len(script.read_text().splitlines()) < 30


@pytest.mark.slow
def test_an_own_estimator_and_loss_get_the_config_and_the_samples(mlp_config):
    parts = Parts(
        advantage_estimator=lambda config, steps: config.discount - steps.values,
        loss=lambda config, prediction, sample: sample.returns + jnp.sum(0 * prediction.value),
    )
    config = dataclasses.replace(mlp_config, action=PolicyConfig(discount=0.25))
    algorithm, base_params = bilevel_jax.build_algorithm(config, parts=parts)
    state = jax.jit(algorithm.init_state)(jax.random.key(0), base_params)
    _, metrics = jax.jit(algorithm.run_iteration)(base_params, state)
    assert metrics["action_loss"] == pytest.approx(0.25, abs=1e-5)
    assert metrics["action_gradient_norm"] == 0
