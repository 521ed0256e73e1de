import os
from pathlib import Path

import pytest

DATA_FILES = {
    "movie": "movies.jsonl.gz",
    "weather": "weather.csv",
    "academia": "papers.jsonl.gz",
    "webshop": "webshop",
}


@pytest.fixture
def find_real_data():
    def find_path(name):
        if not os.environ.get("BILEVEL_TEST_DATA"):
            pytest.skip(f"BILEVEL_TEST_DATA names no directory with {DATA_FILES[name]}")
        return Path(os.environ["BILEVEL_TEST_DATA"], DATA_FILES[name])

    return find_path


@pytest.fixture
def run_actions():
    """Runs actions in a new episode of a task, and returns the observations and the reward."""

    def run_actions(benchmark, task, *actions):
        env = benchmark.start(task)
        steps = [env.step(action) for action in actions]
        return [step[0] for step in steps], sum(step[1] for step in steps)

    return run_actions
