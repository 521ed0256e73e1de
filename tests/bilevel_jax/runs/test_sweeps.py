import dataclasses
import json
import runpy
import signal

import jax
import pytest

import bilevel_jax
from bilevel_jax import BilevelError, RunStopped
from bilevel_jax.config import update_config
from bilevel_jax.execution.parallel import map_over_runs
from bilevel_jax.runs import batching, sweeps
from bilevel_jax.runs.directory import RunDirectory

RATE = "action.learning_rate"
RUN_NAMES = [f"{RATE}={rate},seed={seed}" for rate in (0.01, 1e30) for seed in (0, 1)]


@pytest.fixture(scope="module")
def config(mlp_config):
    return dataclasses.replace(mlp_config, iterations=3)


@pytest.fixture(scope="module")
def expected_metrics(config, read_metrics, tmp_path_factory):
    """Those of the first two of `RUN_NAMES`, each trained alone."""
    directory = tmp_path_factory.mktemp("alone")
    for seed in (0, 1):
        run_config = update_config(config, seed=seed, **{RATE: 0.01})
        bilevel_jax.train(run_config, directory / str(seed), quiet=True)
    return [read_metrics(directory / str(seed)) for seed in (0, 1)]


@pytest.fixture
def check_sweep(expected_metrics, read_metrics, assert_metrics_close, tmp_path):
    def check():
        assert sorted(path.name for path in tmp_path.iterdir()) == RUN_NAMES
        for name, expected in zip(RUN_NAMES[:2], expected_metrics, strict=True):
            assert_metrics_close(read_metrics(tmp_path / name), expected)
        for name in RUN_NAMES[2:]:
            assert "not finite" in (tmp_path / name / "failure.txt").read_text()

    return check


@pytest.fixture
def compiled_names():
    def record_event(event, duration, **labels):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(labels["fun_name"])

    names = []
    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)


def run_sweep(config, out):
    return bilevel_jax.sweep(config, out, seeds=[0, 1], grid={RATE: [0.01, 1e30]}, quiet=True)


def interrupt_iteration(monkeypatch, iteration, interrupt):
    def append_metrics(directory, metrics, append=RunDirectory.append_metrics):
        append(directory, metrics)
        if metrics["iteration"] == iteration:
            interrupt()

    monkeypatch.setattr(RunDirectory, "append_metrics", append_metrics)


def crash():
    raise SystemExit


def test_runs_in_turn_equal_the_runs_alone(
    config, check_sweep, compiled_names, read_files, tmp_path
):
    summaries = run_sweep(config, tmp_path)
    assert compiled_names == []  # The runs alone have compiled it all.
    assert [summary["folder"] for summary in summaries] == [str(tmp_path / n) for n in RUN_NAMES]
    assert ["error" in summary for summary in summaries] == [False, False, True, True]
    check_sweep()

    before = read_files(run := tmp_path / RUN_NAMES[1])
    assert run_sweep(config, tmp_path)[:2] == summaries[:2]
    with pytest.raises(BilevelError, match="holds a run with other epochs"):
        run_sweep(dataclasses.replace(config, epochs=1), tmp_path)
    assert read_files(run) == before
    assert bilevel_jax.resume(run, 4, quiet=True)["iterations"] == 4


def test_a_sweep_continues_after_a_signal_and_after_a_crash(
    config, check_sweep, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(RunStopped):
        interrupt_iteration(patch, 1, lambda: signal.raise_signal(signal.SIGTERM))
        run_sweep(config, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == RUN_NAMES[:1]
    run_sweep(dataclasses.replace(config, iterations=1), tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        interrupt_iteration(patch, 2, crash)  # The summary of the shorter sweep remains.
        run_sweep(config, tmp_path)
    run_sweep(config, tmp_path)
    check_sweep()


def test_runs_under_vmap_equal_the_runs_alone_and_are_traced_once(
    config, check_sweep, tmp_path, monkeypatch
):
    def map_and_record(function):
        def record_trace(*arguments):
            traced_names.append(function.__name__)
            return function(*arguments)

        return map_over_runs(record_trace)

    traced_names = []
    monkeypatch.setattr(batching, "map_over_runs", map_and_record)
    monkeypatch.setattr(sweeps, "is_accelerator", lambda: True)
    monkeypatch.setattr(sweeps, "MAX_RUNS_PER_DEVICE", 3)  # The second batch is mostly padding.
    run_sweep(config, tmp_path)
    check_sweep()
    assert sorted(traced_names) == ["run_episodes", "run_iteration"]


@pytest.mark.slow
def test_a_language_model_under_vmap_equals_the_run_alone(
    tiny_config, finished_run, read_metrics, assert_metrics_close, tmp_path, monkeypatch
):
    monkeypatch.setattr(sweeps, "is_accelerator", lambda: True)
    bilevel_jax.sweep(dataclasses.replace(tiny_config, iterations=2), tmp_path, seeds=[1, 0])
    assert_metrics_close(read_metrics(tmp_path / "seed=0"), read_metrics(finished_run)[:2])
    assert read_metrics(tmp_path / "seed=1") != read_metrics(tmp_path / "seed=0")


@pytest.mark.slow
def test_a_world_with_a_random_key_is_batched(config, doors_source, tmp_path, monkeypatch):
    (tmp_path / "doors.py").write_text(doors_source)
    env = runpy.run_path(tmp_path / "doors.py")["Doors"]
    monkeypatch.setattr(sweeps, "is_accelerator", lambda: True)
    config = dataclasses.replace(config, env=env, env_options={})
    summaries = bilevel_jax.sweep(config, tmp_path / "out", grid={"iterations": [1, 2]})
    assert [summary["iterations"] for summary in summaries] == [1, 2]


def test_the_command_divides_runs_between_two_devices(
    mlp_flags, start_python, check_sweep, tmp_path
):
    flags = "--iterations", 3, "--seeds", 0, 1, "--grid", f"{RATE}=1e-2,1e30", "--out", tmp_path
    process = start_python("-m", "bilevel_jax", "sweep", *mlp_flags, *flags, devices=2)
    output = process.communicate()[0]
    assert process.returncode == 0 and "4 runs, of which 2 diverged" in output, output
    check_sweep()
    assert json.loads((tmp_path / RUN_NAMES[1] / "config.json").read_text())["seed"] == 1


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"action.learnin_rate": [1]}, "Did you mean action.learning_rate"),
        ({RATE: [0.1, -1]}, f"Bad {RATE}"),
        ({RATE: [0.1, "1e-1"]}, "twice"),
        ({RATE: []}, "needs a list of values"),
        ({RATE: 0.1}, "needs a list of values"),
        ({"method": "ucb"}, "needs a list of values"),
        ({"seed": [1]}, "not in grid"),
        ({"epochs": range(1, 10**9)}, "at most 10,000 runs"),
        ({"env": ["frozen-lake", "frozen-lak"]}, "Unknown environment"),
        ({"env_options.map": ["SG", "SX"]}, "map"),
        ({"thoughts": ["none", "expert"]}, "reads no thoughts"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run(grid, message, config, tmp_path):
    with pytest.raises(BilevelError, match=message):
        bilevel_jax.sweep(config, tmp_path / "out", grid=grid)
    assert not (tmp_path / "out").exists()
