"""What a run shows while it trains: its log, its loggers, and its report."""

import dataclasses
import json
import re
import threading

import pytest
from tensorboardX.proto.event_pb2 import Event
from wandb.proto.wandb_internal_pb2 import Record

import bilevel_jax
from bilevel_jax import builder
from bilevel_jax.reports import read_records
from bilevel_jax.runs import progress_bar

BLOCK_SIZE, HEADER_SIZE = 32_768, 7  # Of wandb's files, which are LevelDB logs.


def read_tensorboard_scalars(directory):
    scalars = {}
    for path in sorted(directory.iterdir()):
        data, offset = path.read_bytes(), 0
        while offset < len(data):  # A record is its length, a checksum, the event and a checksum.
            end = offset + 12 + int.from_bytes(data[offset : offset + 8], "little")
            event, offset = Event.FromString(data[offset + 12 : end]), end + 4
            scalars |= {(event.step, v.tag): v.simple_value for v in event.summary.value}
    return scalars


def read_wandb_history(path):
    data, offset, payload, history = path.read_bytes(), HEADER_SIZE, b"", []
    while offset < len(data):  # A fragment is a checksum, its length, its type and its bytes.
        end = offset + HEADER_SIZE + int.from_bytes(data[offset + 4 : offset + 6], "little")
        payload += data[offset + HEADER_SIZE : end]
        if data[offset + 6] in (1, 4):  # A whole record, or its last fragment.
            items, payload = Record.FromString(payload).history.item, b""
            history.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
        offset = end + (padding if (padding := -end % BLOCK_SIZE) < HEADER_SIZE else 0)
    return list(filter(None, history))


@pytest.fixture
def wandb_home(tmp_path, monkeypatch):
    """The client is offline, and finds no key."""
    import wandb

    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    yield
    wandb.teardown()


def test_both_loggers_get_the_metrics_of_a_resumed_run(mlp_config, wandb_home, tmp_path):
    config = dataclasses.replace(mlp_config, logger="wandb", tensorboard=True, iterations=2)
    bilevel_jax.train(config, run := tmp_path / "run", quiet=True)
    bilevel_jax.resume(run, 3, quiet=True)
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.stem for file in files} == {f"run-{(run / 'wandb_id.txt').read_text().strip()}"}
    history = [line for file in files for line in read_wandb_history(file)]
    assert [line["iteration"] for line in history] == [0, 1, 2, 3]
    scalars = read_tensorboard_scalars(run / "tensorboard")
    for line, logged in zip(lines, history[1:], strict=True):
        assert logged["action_loss"] == line["action_loss"]
        assert logged["question_probabilities/1"] == line["question_probabilities"][0]
        assert scalars[line["iteration"], "action_loss"] == line["action_loss"]

    (run / "signature.txt").unlink()
    assert bilevel_jax.evaluate(run, episodes=1)["episodes"] == 1
    with pytest.raises(bilevel_jax.BilevelError, match="upload its options"):
        bilevel_jax.resume(run, 4)


def test_wandb_without_a_key_is_refused(mlp_config, wandb_home, serve, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_BASE_URL", serve(lambda request: "").url)
    with pytest.raises(bilevel_jax.BilevelError, match="WANDB_API_KEY"):
        bilevel_jax.train(dataclasses.replace(mlp_config, logger="wandb"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_log_gets_lines_while_the_run_is_busy(mlp_config, tmp_path, monkeypatch, capsys):
    printed, print_line, load_model = (
        threading.Condition(),
        progress_bar.ProgressLog.print_line,
        builder.load_model,
    )

    def print_and_notify(log, text):
        print_line(log, text)
        with printed:
            printed.notify_all()

    def wait_for_line(*arguments):
        with printed:
            assert printed.wait(60)

    monkeypatch.setattr(progress_bar, "HEARTBEAT_SECONDS", 0.3)
    monkeypatch.setattr(progress_bar.ProgressLog, "print_line", print_and_notify)
    monkeypatch.setattr(builder, "load_model", lambda *a: wait_for_line() or load_model(*a))
    bilevel_jax.train(mlp_config, tmp_path, callback=wait_for_line)
    statuses = re.findall(r"(?m)^\d+ s: (.*)", log := capsys.readouterr().err)
    assert len(re.findall(r"(?m)^iteration", log)) > 1  # A heartbeat delays no such line.
    assert statuses[0] == "loading" and "3 of 6 iterations done" in statuses


def test_a_run_that_is_still_going_is_reported(mlp_config, mlp_run, tmp_path):
    records = []

    def read_run(metrics):
        records.extend(read_records([tmp_path / "run"])[0])
        if metrics["iteration"] == 2:
            assert "1, 1 unfinished" in bilevel_jax.report(tmp_path / "run", tmp_path / "out")

    bilevel_jax.train(mlp_config, tmp_path / "run", callback=read_run, quiet=True)
    (finished,), (expected,) = (read_records([run])[0] for run in (tmp_path / "run", mlp_run))
    assert [record.summary["iterations"] for record in records] == list(range(7))
    assert records[3].returns[1:] == expected.returns[1:4]
    assert (records[3].label, records[3].is_finished) == (expected.label, False)
    assert finished.is_finished and not (tmp_path / "run" / "progress.json").exists()


def test_saving_and_reading_a_checkpoint_log_no_warning(mlp_copy, caplog):
    with caplog.at_level("WARNING", "absl"):
        bilevel_jax.resume(mlp_copy, 7, quiet=True)
    assert not caplog.text
