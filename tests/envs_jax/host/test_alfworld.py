import gc
import importlib.metadata
import json
import os
import random
import shutil
import sys
import tarfile
import weakref
from pathlib import Path

import pytest

import rpo
from envs_jax import EnvError
from envs_jax.host.alfworld import environment, games
from envs_jax.host.alfworld.environment import NEXT_BEST, AlfworldEnv
from envs_jax.host.remote import RemoteObject


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two training games and an unseen one. The tests share one simulator and one cache."""
    pytest.importorskip("alfworld")
    if not os.environ.get("BILEVEL_TEST_DATA"):
        pytest.skip("BILEVEL_TEST_DATA names no directory with alfworld.tar.xz")
    directory = tmp_path_factory.mktemp("games")
    with tarfile.open(Path(os.environ["BILEVEL_TEST_DATA"], "alfworld.tar.xz")) as archive:
        names = sorted(name for name in archive.getnames() if name.endswith("game.tw-pddl"))
        members = map(archive.getmember, [*names[:2], names[-1]])
        archive.extractall(directory, members, filter="data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
        _simulator_owner = AlfworldEnv(directory / "alfworld")
        yield directory / "alfworld"


def test_cached_games_match_the_alfworld_wrappers(data, monkeypatch):
    import textworld.envs
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

    monkeypatch.setattr(sys, "argv", sys.argv)
    env, generator = AlfworldEnv(data), random.Random(0)
    reference = AlfredDemangler(textworld.envs.PddlEnv())
    for episode in range(2):
        _, info = env.reset(seed=0)
        if not episode:
            reference.load(env.game.file)
        state = reference.reset()
        while not info["success"]:
            assert info["valid_actions"] == [c for c in state.admissible_commands if c != "help"]
            is_random = len(env._history) < 6
            action = generator.choice(info["valid_actions"]) if is_random else env.expert_action()
            observation, reward, terminated, truncated, info = env.step(action)
            state, score, done = reference.step(action)
            assert state.feedback in observation and not truncated
            assert (reward, terminated) == (score, done)

    moves = env._history[-1].moves
    monkeypatch.setattr(RemoteObject, "call", None)  # A replay reads only the cache.
    env.reset(seed=0)
    assert [env.step(move)[1] for move in moves][-1] == 1


def test_the_five_kinds_of_feedback(data):
    env = AlfworldEnv(data)
    think = env.thought_sources()["feedback"]
    env.reset(seed=0, options={"evaluation": True})
    assert "valid_unseen" in env.game.file
    best_command, (*retrospective, advice, warning) = env.expert_action(), map(think, env.questions)
    assert (
        set(retrospective) == {"You have not acted yet."}
        and advice == f"You should {best_command}."
    )
    bad_command = warning.removeprefix("You should not ")[:-1]
    assert bad_command != best_command
    env.step(bad_command)
    assert list(map(think, env.questions[:3])) == [
        "Your last step earned 0.",
        f"One step ago, it was best to {best_command}.",
        f"It was a mistake to {bad_command}.",
    ]
    assert set(env.questions) - set(AlfworldEnv(data, answer=False).questions) == {NEXT_BEST}


def test_an_episode_survives_a_planner_timeout_and_a_crash(
    data, tmp_path, monkeypatch, wait_for_exit
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(environment, "_CLIENTS", weakref.WeakValueDictionary())
    env = AlfworldEnv(data)
    env.reset(seed=0)
    first_process = env._client._remote._process
    with monkeypatch.context() as patch:
        patch.setattr(games, "PLAN_TIMEOUT", 0)
        assert env.thought_sources()["feedback"](NEXT_BEST) == "Nobody knows."
    assert wait_for_exit(first_process.pid)
    assert "You are not carrying" in env.step("inventory")[0]
    env._client._remote._process.kill()
    assert "You arrive" in env.step(env._history[-1].scene.commands[0])[0]
    assert env.expert_action()
    last_pid = env._client._remote._process.pid
    del env
    gc.collect()
    assert wait_for_exit(last_pid)


def test_rpo_tests_on_the_unseen_games(data, serve):
    benchmark = rpo.load("alfworld", data=str(data))
    assert benchmark.split("test") == [1] and benchmark.examples[0].steps[-1].action[:4] == "move"
    env = benchmark.start(benchmark.tasks[1])

    def script(request):
        if "Observation" not in request["messages"][-1]["content"].split("Task:")[-1]:
            env.reset()
        env.step(action := env.expert_action())
        return f"Action: {action}"

    result = rpo.evaluate(benchmark, serve(script).llm(), quiet=True)
    assert result.summary["mean_reward"] == 1


def test_invalid_data_and_a_missing_extra_are_reported(data, tmp_path, monkeypatch):
    for directory in (tmp_path / "nowhere", data / "json_2.1.1" / "train"):
        with pytest.raises(EnvError, match=r"no solvable ALFWorld games.*alfworld-download"):
            AlfworldEnv(directory)
    game = json.loads(next(data.rglob("game.tw-pddl")).read_text())
    old_grammar = game["grammar"].replace("move {o} to {r}", "put {o} in/on {r}")
    cases = {
        "old grammar": json.dumps(game | {"grammar": old_grammar}),
        "not an ALFWorld game": "[]",
        "nested more than": "[" * 100_000 + "]" * 100_000,
        "can't load": json.dumps(game | {"pddl_problem": "(define"}),
    }
    for index, (message, text) in enumerate(cases.items()):
        data_copy = shutil.copytree(data, tmp_path / str(index))
        for file in data_copy.rglob("game.tw-pddl"):
            file.write_text(text)
        with pytest.raises(EnvError, match=message):
            AlfworldEnv(data_copy).reset()
    monkeypatch.setattr(
        importlib.metadata, "version", lambda _: importlib.metadata.distribution("?")
    )
    with pytest.raises(EnvError, match="the extra `alfworld`"):
        rpo.load("alfworld", data=str(data))
