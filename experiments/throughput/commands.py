"""Times each command and public function on a small and a large input. Use a quiet machine.

python experiments/throughput/commands.py
"""

import contextlib
import io
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import tyro

import bilevel_jax
import rpo.cli
from bilevel_jax.cli import main as cli
from rpo.testing import Request, ScriptedServer

# Later lines read what earlier ones wrote. LLM stands for a server that answers at once.
LINES = """
bilevel --help
bilevel envs
bilevel questions frozen-lake LLM --count 2 --out two.txt
bilevel questions four-room LLM --count 32 --out many.txt
bilevel thoughts frozen-lake LLM --questions two.txt --out lake.toml
bilevel thoughts frozen-lake-8x8 LLM --questions many.txt --out large.toml
bilevel train frozen-lake --out lake
bilevel train frozen-lake --thoughts lake.toml --iterations 0 --out table
bilevel resume lake --iterations 13
bilevel eval lake --episodes 10
bilevel eval lake --episodes 100000
bilevel eval lake --env four-room --episodes 200
bilevel play lake
bilevel play lake --env four-room --gif rooms.gif
bilevel export lake adapters
bilevel report lake --out one
bilevel report thousand --out all
bilevel refine table LLM
bilevel refine table LLM --batch-size 200
rpo eval movie LLM --tasks 5
rpo eval movie LLM --tasks 1000 --split all
rpo optimize movie LLM --tasks 10 --rounds 1
rpo optimize webshop LLM
""".strip().splitlines()
QUESTIONS = "\n".join(f"Is way {number} safe?" for number in range(32))


def build_reply(request: Request) -> str:
    text = str(request["messages"])
    if "coach" in text:
        return f"answer_1: Aim {len(text)}.\nfinish: Check {len(text)}.\nsearch: Try {len(text)}."
    if "different questions" in text:
        return QUESTIONS
    return "Go down." if "one short sentence" in text else 'Action: finish("no")'


def time_command(words: list[str]) -> str:
    """Returns its time, and its peak memory on Linux."""
    program = Path(sys.executable).with_name(words[0])
    start_time = time.perf_counter()
    with subprocess.Popen(
        [program, *words[1:]], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        assert process.stderr
        errors = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(errors.decode())
    return f"{time.perf_counter() - start_time:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.1f} GB"


def time_function(words: list[str]) -> str:
    """Returns the time of the command's function, in a process that has started."""
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        {"bilevel": cli, "rpo": rpo.cli}[words[0]].main(words[1:])
    return f"{time.perf_counter() - start_time:.1f} s"


def time_lines(run: Callable[[list[str]], str], lines: list[str]) -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for number, line in enumerate(lines):
            for copy in range(1000 * ("thousand" in line)):
                shutil.copytree("lake", f"thousand/{copy}", ignore=lambda *_: ["checkpoints"])
                file = Path(f"thousand/{copy}/config.json")  # A copy counts only with its own seed.
                file.write_text(json.dumps(json.loads(file.read_text()) | {"seed": copy}))
            with ScriptedServer(build_reply) as server:
                flags = f"--model any --base-url {server.url} --cache replies-{number}"
                yield line, run(line.replace("LLM", flags).split())


def time_scoring() -> Iterator[tuple[str, str]]:
    generator, words = np.random.default_rng(0), ["the", "cook", "left", "a", "red", "door"]
    prompts = [" ".join(generator.choice(words, n)) for n in generator.integers(5, 100, 2000)]
    for count, turn in itertools.product((1, 2000), ("first", "second")):
        start_time = time.perf_counter()
        bilevel_jax.score(prompts[:count], ["left", "down", "right", "up"])
        yield f"{count} prompts, {turn} call", f"{time.perf_counter() - start_time:.2f} s"


def main(parts: tuple[str, ...] = ("compiling", "again", "python", "score")) -> None:
    """Commands run with an empty cache of compiled programs, and `again` with what that left."""
    work = {
        "compiling": time_lines(time_command, LINES),
        "again": time_lines(time_command, LINES),
        "python": time_lines(time_function, LINES[1:]),
        "score": time_scoring(),
    }
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(HF_HOME=huggingface_hub.constants.HF_HOME, XDG_CACHE_HOME=cache)
        for part in parts:
            for line, result in work[part]:
                print(f"{part:9}  {line:76}  {result}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
