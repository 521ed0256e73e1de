"""Concurrent and sequential episodes, against a scripted server with a fixed latency.

python experiments/throughput/rpo_concurrency.py
"""

import multiprocessing
import tempfile
import time
from multiprocessing.connection import Connection

import tyro

import rpo
from rpo.testing import Request, ScriptedServer


def run_server(latency: float, calls: int, pipe: Connection) -> None:
    def generate_reply(request: Request) -> str:
        time.sleep(latency)
        is_last_call = len(request["messages"]) == 2 * calls
        return "Action: finish(2)" if is_last_call else "Action: add(1, 1)"

    with ScriptedServer(generate_reply) as server:
        pipe.send(server.url)
        pipe.recv()


def add(left: int, right: int) -> int:
    return left + right


def main(episodes: int = 64, concurrency: int = 32, calls: int = 6, latency: float = 0.1) -> None:
    """Times `rpo.evaluate`, with its cache and files, on episodes of `calls` requests each."""
    parent_pipe, child_pipe = multiprocessing.Pipe()
    multiprocessing.Process(
        target=run_server, args=(latency, calls, child_pipe), daemon=True
    ).start()
    llm = rpo.LLM("scripted", parent_pipe.recv())

    def measure_seconds(task_count: int, concurrency: int) -> float:
        benchmark = rpo.with_tools([add], [(f"Sum {number}", 2) for number in range(task_count)])
        with tempfile.TemporaryDirectory() as directory:
            paths = {"cache": f"{directory}/cache", "out": f"{directory}/run"}
            start_time = time.perf_counter()
            result = rpo.evaluate(
                benchmark,
                llm,
                split="all",
                concurrency=concurrency,
                quiet=True,
                **paths,  # type: ignore[arg-type]
            )
            assert result.summary["tokens"]["executor"]["calls"] == task_count * calls
            return time.perf_counter() - start_time

    measure_seconds(1, 1)  # Imports the client.
    sequential = measure_seconds(episodes, 1)
    for _ in range(3):
        concurrent = measure_seconds(episodes, concurrency)
        speedup = sequential / concurrent
        print(f"sequential {sequential:.1f} s, concurrent {concurrent:.2f} s: {speedup:.1f}x")


if __name__ == "__main__":
    tyro.cli(main)
