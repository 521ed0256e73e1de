import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rpo import cli
from rpo.testing import RawResponse

ROOT = Path(__file__).parents[2]
BENCHMARK_SOURCE = """
import rpo

def double(number: int) -> int:
    return 2 * number

def benchmark(count: int = 20):
    return rpo.with_tools([double], [(f"Double {n}.", 2 * n) for n in range(1, count + 1)])
"""


@pytest.fixture
def build_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(BENCHMARK_SOURCE)
    return lambda server: ["own.py:benchmark", "--model", "m", "--base-url", server.url]


def test_optimize_and_then_eval_with_its_principles(serve, build_model, build_arguments, capsys):
    arguments = build_arguments(serve(build_model("finish: TRUST [red]it\x1b[2J.")))
    cli.main(["optimize", *arguments, "--method", "traj", "--rounds", "1", "--out", "a"])
    stdout, stderr = capsys.readouterr()
    assert "Reward       1.000" in stdout and "optimizer: 9 calls" in stdout
    assert "+TRUST [red]it\\x1b[2J." in stderr
    cli.main(["eval", *arguments, "--principles", "a/principles.md", "--count", "30", "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["mean_reward"], summary["episodes"]) == (1, 6)
    assert (
        summary.items() >= json.loads(Path(summary["folder"], "summary.json").read_text()).items()
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cuont", "3"], "Unknown option cuont. Did you mean"),
        (["--count", "x"], "Bad count: 'x'"),
        (["--concurrency", "0"], "Bad concurrency: 0"),
        (["--principles", "none.md"], "Can't read none.md"),
        (["--out", "."], "exists and is not empty"),
        (["--out", "a", "--seed", "1"], "holds a run with other seed"),
        (["--agent", "expel", "--split", "all"], "can't be measured on them"),
    ],
)
def test_invalid_arguments_print_one_message(
    serve, build_model, build_arguments, capsys, arguments, message
):
    base_arguments = ["eval", *build_arguments(serve(build_model()))]
    cli.main([*base_arguments, "--out", "a"])
    with pytest.raises(SystemExit, match="1"):
        cli.main([*base_arguments, *arguments])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_directory_of_a_failed_run_is_reusable(serve, build_model, build_arguments):
    with pytest.raises(SystemExit):
        cli.main(
            ["eval", *build_arguments(serve(lambda request: RawResponse(404, ""))), "--out", "a"]
        )
    cli.main(["eval", *build_arguments(serve(build_model())), "--out", "a"])
    assert Path("a/summary.json").exists() and Path("a/earlier-1/config.json").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_killed_run_resumes_without_repeating_requests(
    serve, build_model, build_arguments, signal_number
):
    model, reached, released = build_model(), threading.Event(), threading.Event()

    def script(request):
        if len(server.requests) == 40:
            reached.set()
            released.wait(60)
        return model(request)

    def build_command(server, directory):
        return [
            "optimize",
            *build_arguments(server),
            "--rounds",
            "2",
            "--concurrency",
            "1",
            "--out",
            directory,
        ]

    server, reference_server = serve(script), serve(build_model())
    with subprocess.Popen([sys.executable, "-m", "rpo", *build_command(server, "a")]) as process:
        assert reached.wait(60)
        process.send_signal(signal_number)
    released.set()
    assert process.returncode in (-signal.SIGKILL, 130)
    cli.main(build_command(server, "a"))
    cli.main(build_command(reference_server, "b"))
    assert len(server.requests) == len(reference_server.requests) + 1  # The one that was in flight.
    for name in ("episodes.jsonl", "rounds.jsonl", "principles.md"):
        assert Path("a", name).read_text() == Path("b", name).read_text()


@pytest.mark.parametrize("role", ["reflector", "optimizer"])
@pytest.mark.parametrize("key_variable", [None, "SECOND_KEY"])
def test_second_server_receives_only_its_own_key(
    serve, build_model, build_arguments, monkeypatch, role, key_variable
):
    first, second = serve(build_model()), serve(build_model())
    monkeypatch.setenv("OPENAI_API_KEY", "first-key")
    monkeypatch.setenv("SECOND_KEY", "second-key")
    flags = [f"--{role}-base-url", second.url] + [f"--{role}-api-key-env", key_variable] * bool(
        key_variable
    )
    cli.main(["optimize", *build_arguments(first), "--rounds", "1", *flags])
    assert {request["authorization"] for request in first.requests} == {"Bearer first-key"}
    expected = "Bearer second-key" if key_variable else "Bearer none"
    assert {request["authorization"] for request in second.requests} == {expected}


def test_command_without_out_resumes_or_extends_its_run(serve, build_model, build_arguments):
    model = build_model()
    server = serve(lambda r: RawResponse(402, "") if len(server.requests) == 5 else model(r))
    command = ["eval", *build_arguments(server), "--concurrency", "1"]
    with pytest.raises(SystemExit):
        cli.main(command)
    cli.main([*command, "--budget", "300"])
    cli.main(command)
    assert (len(server.requests), len(list(Path("runs").iterdir()))) == (8 + 1, 1)
    cli.main(command)  # The run is finished, so this is a new one.
    assert (len(server.requests), len(list(Path("runs").iterdir()))) == (17, 2)


def test_rpo_imports_no_jax():
    code = "import sys, rpo, rpo.cli; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_first_example_of_the_docs(serve, tmp_path, monkeypatch):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/rpo.md").read_text(), re.DOTALL)[1]
    server = serve(lambda r: "price: Be exact." if "You coach" in str(r) else 'price("tea")')
    monkeypatch.chdir(tmp_path)
    exec(source.replace("http://127.0.0.1:8080/v1", server.url), names := {})
    assert len(source.splitlines()) <= 20
    assert names["result"].principles["price"] == "Be exact."
