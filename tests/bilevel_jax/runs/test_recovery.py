"""Signals, kills and damaged files, mostly with real processes."""

import shutil
import signal
import socket
import time

import pytest

import bilevel_jax
from bilevel_jax import BilevelError
from bilevel_jax.cli.main import main
from bilevel_jax.runs.directory import RunDirectory

# Runs the command line, and sends itself a signal just before the nth call of a function.
# Calls for the best checkpoint, whose number depends on the evaluations, are not counted.
# With a timeout, that call then blocks in compiled code, where Python runs no signal handler.
SIGNAL_AT_CALL = """
import os, pkgutil, sys
from bilevel_jax.cli.main import main
from bilevel_jax.runs import signals
owner, name = pkgutil.resolve_name(sys.argv[1]), sys.argv[2]
call_number, signal_number, timeout = map(int, sys.argv[3:6])
original, calls = getattr(owner, name), []
def send_signal(*arguments, **keywords):
    if "/best" in f"{arguments[1:2]} {getattr(arguments[0], '_directory', '')}":
        return original(*arguments, **keywords)
    calls.append(None)
    if len(calls) == call_number:
        os.kill(os.getpid(), signal_number)
        if timeout:
            import hashlib
            hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
    return original(*arguments, **keywords)
setattr(owner, name, send_signal)
signals.SIGTERM_TIMEOUT_SECONDS = timeout or 200
main(sys.argv[6:])
"""
TRAINER = "bilevel_jax.runs.trainer:Trainer"
DELETER = "orbax.checkpoint._src.path.deleter:StandardCheckpointDeleter"


def wait_for_metrics(run, process):
    while not ((run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text()):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.05)


def list_checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


@pytest.fixture
def train_arguments(mlp_flags, tmp_path):
    return ["train", *mlp_flags, "--out", tmp_path / "run"]


@pytest.mark.slow
def test_a_run_that_is_killed_repeatedly_equals_an_uninterrupted_one(
    start_python, train_arguments, mlp_run, read_metrics, read_files, tmp_path
):
    run = tmp_path / "run"
    command = [*train_arguments, "--iterations", 6, "--checkpoint-seconds", 0]
    for call, number in [
        ((TRAINER, "precompile", 1), signal.SIGTERM),  # A long compilation, before any checkpoint.
        (("orbax.checkpoint:CompositeCheckpointHandler", "finalize", 3), signal.SIGKILL),
        ((TRAINER, "run_iteration", 2), signal.SIGTERM),  # A long iteration.
        ((DELETER, "delete", 1), signal.SIGKILL),  # After a save, before the oldest is deleted.
    ]:
        process = start_python("-c", SIGNAL_AT_CALL, *call, int(number), 1, *command)
        output = process.communicate()[0]
        assert process.returncode == (143 if number == signal.SIGTERM else -number), output
        assert ("bilevel resume" in output) == (number == signal.SIGTERM)
        if "finalize" in call:  # Only `resume` may remove the unfinished checkpoint.
            before = read_files(run)
            assert len(list_checkpoints(run)) == 3
            assert bilevel_jax.evaluate(run, episodes=1)["iteration"] == 1
            shutil.rmtree(run / "evaluations")
            assert read_files(run) == before
        command = ["resume", run]
    assert list_checkpoints(run) == ["1", "2", "3"]
    min((run / "checkpoints" / "1" / "state").glob("*/[0-9]*")).unlink()  # A partial deletion.
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 9, "env_st')
    summary = bilevel_jax.resume(run, quiet=True)
    assert read_metrics(run) == read_metrics(mlp_run)
    assert [str(summary["best_iteration"])] == [path.name for path in (mlp_run / "best").iterdir()]
    assert list_checkpoints(run) == ["5", "6"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(train_arguments, tmp_path, monkeypatch, capsys, number):
    def append_and_signal(directory, metrics, append=RunDirectory.append_metrics):
        append(directory, metrics)
        if metrics["iteration"] == 2:
            signal.raise_signal(number)

    run, handler = tmp_path / "run", signal.getsignal(number)
    monkeypatch.setattr(RunDirectory, "append_metrics", append_and_signal)
    with pytest.raises(SystemExit) as stop:
        main([*map(str, train_arguments), "--checkpoint-seconds", "1000000"])
    assert stop.value.code == 128 + number
    assert f"bilevel resume {run}" in capsys.readouterr().out
    assert list_checkpoints(run) == ["0", "2"] and signal.getsignal(number) == handler


@pytest.mark.slow
def test_a_checkpoint_from_one_device_resumes_on_two(
    start_python, run_copy, finished_run, read_metrics, assert_metrics_close
):
    shutil.rmtree(run_copy / "checkpoints" / "6")
    process = start_python("-m", "bilevel_jax", "resume", run_copy, devices=2)
    output = process.communicate()[0]
    assert process.returncode == 0 and "iteration   6" in output, output
    assert_metrics_close(read_metrics(run_copy), read_metrics(finished_run))


@pytest.fixture
def start_hosts(start_python, monkeypatch):
    """Starts two processes of one run on loopback, each with its own arguments."""

    def start(*commands, program=("-m", "bilevel_jax")):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", address)
        flags = ["--coordinator", address, "--processes", 2, "--process-id"]
        return [start_python(*program, *c, *flags, index) for index, c in enumerate(commands)]

    return start


@pytest.mark.slow
def test_two_hosts_get_the_result_of_one_and_stop_and_resume_together(
    start_hosts, train_arguments, mlp_run, read_metrics, assert_metrics_close, tmp_path
):
    run = tmp_path / "run"
    command = [*train_arguments, "--iterations", 10**6, "--checkpoint-seconds", 0]
    first, second = start_hosts(command, command)
    wait_for_metrics(run, first)
    second.send_signal(signal.SIGTERM)
    outputs = [process.communicate()[0] for process in (first, second)]
    assert [first.returncode, second.returncode] == [143, 143], outputs
    assert "Stopped" in outputs[0] and "success" not in outputs[1].lower()
    total = max(6, len(read_metrics(run)) + 1)
    for process in start_hosts(*[["resume", run, "--iterations", total]] * 2):
        output = process.communicate()[0]
        assert process.returncode == 0, output
    assert [line["iteration"] for line in read_metrics(run)] == list(range(1, total + 1))
    assert_metrics_close(read_metrics(run)[:6], read_metrics(mlp_run))


@pytest.mark.slow
def test_an_error_on_one_host_ends_both(start_hosts, train_arguments, mlp_copy):
    processes = start_hosts([*train_arguments, "--out", mlp_copy], train_arguments)
    first, second = (process.communicate()[0] for process in processes)
    assert "is not empty" in first and "Another process of this run failed" in second


def test_sigterm_ends_hosts_that_are_loading(start_hosts, train_arguments, tmp_path):
    call = "bilevel_jax.builder", "load_model", 1, int(signal.SIGTERM), 0
    processes = start_hosts(train_arguments, train_arguments, program=("-c", SIGNAL_AT_CALL, *call))
    outputs = [process.communicate()[0] for process in processes]
    # The first to exit may be the coordinator, and JAX then aborts the other.
    assert -signal.SIGTERM in [process.returncode for process in processes], outputs
    assert not (tmp_path / "run").exists()


def test_sigterm_ends_a_script_that_initialized_jax_distributed(start_python, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", address)
    script = f"""
import os, signal, jax, bilevel_jax.builder
jax.distributed.initialize({address!r}, 1, 0)
bilevel_jax.builder.load_model = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
bilevel_jax.train(bilevel_jax.Config())
"""
    process = start_python("-c", script)
    output = process.communicate()[0]
    assert process.returncode == -signal.SIGTERM, output


def list_data_files(checkpoint):
    return list(checkpoint.glob("state/*/[0-9]*"))


def edit_progress(checkpoint):
    file = checkpoint / "notes" / "metadata"
    file.write_text(file.read_text().replace('"env_steps": 384', '"env_steps": 385'))


def test_the_command_reports_a_damaged_checkpoint_in_one_line(start_python, mlp_copy):
    for file in list_data_files(mlp_copy / "checkpoints" / "6"):
        file.write_bytes(b"")
    output = start_python("-m", "bilevel_jax", "resume", mlp_copy).communicate()[0]
    assert output.startswith("Error: The checkpoint") and output.count("\n") == 1, output


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: [file.write_bytes(b"") for file in list_data_files(path)],
        lambda path: [file.write_bytes(b"junk") for file in path.rglob("*") if file.is_file()],
        lambda path: [file.unlink() for file in path.rglob("*") if file.is_file()],
        lambda path: max(list_data_files(path), key=lambda file: file.stat().st_size).unlink(),
        lambda path: shutil.rmtree(path / "state"),
        edit_progress,
    ],
)
def test_a_damaged_checkpoint_is_named_and_nothing_changes(mlp_copy, read_files, damage):
    damage(mlp_copy / "checkpoints" / "6")
    before = read_files(mlp_copy)
    with pytest.raises(BilevelError, match=r"checkpoints/6 is damaged .* back to iteration 5"):
        bilevel_jax.resume(mlp_copy, 7)
    assert read_files(mlp_copy) == before


@pytest.mark.parametrize("name", ["6.damaged", "damaged_6", "6-old"])
def test_a_renamed_checkpoint_is_ignored_and_kept(name, mlp_copy, mlp_run, read_metrics):
    (mlp_copy / "checkpoints" / "6").rename(mlp_copy / "checkpoints" / name)
    (mlp_copy / "checkpoints" / ".DS_Store").touch()
    bilevel_jax.resume(mlp_copy, 7, quiet=True)
    assert read_metrics(mlp_copy)[:6] == read_metrics(mlp_run)
    assert set(list_checkpoints(mlp_copy)) == {".DS_Store", name, "6", "7"}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda run: (run / "config.json").write_text("{"), "config.json is damaged"),
        (lambda run: (run / "config.json").write_text("[" * 10**5), "config.json .* nested"),
        (lambda run: (run / "config.json").unlink(), "is not a run"),
        (lambda run: (run / "metrics.jsonl").write_text('{"iteration": 1}\n'), "has 1 lines"),
        (lambda run: (run / "metrics.jsonl").write_text("[" * 10**5 + "\n"), "jsonl .* nested"),
        (lambda run: shutil.rmtree(run / "checkpoints"), "has lost its checkpoints"),
        ({"format_version": 4}, "format version 4"),
        ({"env_version": 0}, "used version 0"),
        ({"num_envs": 3}, "doesn't fit these options"),
        ({"questions": [1]}, "config.json is damaged"),
        ({"own_parts": None}, "config.json is damaged"),
    ],
)
def test_a_damaged_run_names_the_cause_and_nothing_changes(
    mlp_copy, edit_config, read_files, damage, cause
):
    damage(mlp_copy) if callable(damage) else edit_config(mlp_copy, **damage)
    before = read_files(mlp_copy)
    with pytest.raises(BilevelError, match=cause):
        bilevel_jax.resume(mlp_copy, 7)
    assert read_files(mlp_copy) == before
