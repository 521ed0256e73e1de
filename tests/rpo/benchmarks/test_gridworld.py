import json
import os
import re
import subprocess
import sys

import pytest

import envs_jax
import rpo


@pytest.mark.parametrize("name", [n for n in envs_jax.BUILT_IN if not n.startswith("babyai")])
def test_each_gridworld_has_distinct_tasks(serve, name):
    benchmark = rpo.load(name, tasks="5")
    actions = [action.name for action in benchmark.actions]
    server = serve(lambda request: f"Action: {actions[len(request['messages']) // 2 % 2]}")
    (episode,) = rpo.evaluate(benchmark, server.llm(), agent="act", quiet=True).episodes
    assert episode.reward is not None and {step.action for step in episode.steps} <= {*actions}
    goals = {task.goal for task in benchmark.tasks}
    assert len(benchmark.tasks) == 5
    has_variations = name.startswith(("frozen", "overcooked")) and name != "frozen-lake-random"
    assert len(goals) == (5 if has_variations else 1)


def test_small_environment_gives_each_initial_state_once():
    benchmark = rpo.load("hanoi", disks="2")
    observations = [benchmark.start(task).reset()[0] for task in benchmark.tasks]
    assert len(observations) == len(set(observations)) == 3**2 - 1


def test_model_that_reads_the_observation_succeeds(serve):
    def script(request):
        if len(request["messages"]) == 2:
            return "Action: jump"
        prize_cell = re.search(r"prize is at cell (\d)", request["messages"][1]["content"])[1]
        return "Action: Go LEFT." if prize_cell == "0" else "Action: right()"

    result = rpo.evaluate(rpo.load("chain-world"), serve(script).llm(), split="all", quiet=True)
    assert (result.summary["episodes"], result.summary["success_rate"]) == (16, 1)
    assert result.summary["mean_reward"] == 100 - 3.5
    assert "Choose from: left, right." in result.episodes[0].steps[0].observation


def test_default_map_can_be_evaluated_but_not_split(serve):
    benchmark = rpo.load("frozen-lake", vary="false", tasks="20")
    assert {"SFFF, FHFH" in task.goal for task in benchmark.tasks} == {True}
    assert len(benchmark.split("all")) == 20
    with pytest.raises(rpo.RpoError, match=r"needs 5 .* tasks, but there are 1"):
        rpo.optimize(rpo.load("frozen-lake", map="4x4"), serve(str).llm())


def test_accelerator_is_neither_reserved_nor_hidden():
    """JAX refuses a new device count once a backend exists, so this also holds without a GPU."""
    code = """
import os, jax, envs_jax, rpo
envs_jax.register("own", lambda **options: envs_jax.Hanoi(disks=2, **options))
benchmark = rpo.load("own", tasks=2)
env = benchmark.start(benchmark.tasks[0])
env.reset()
env.step(benchmark.actions[0].name)
jax.config.update("jax_num_cpu_devices", 3)
print(len(jax.devices("cpu")), jax.config.jax_platforms, os.environ.get("JAX_PLATFORMS"))
"""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    output = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    assert output.split() == ["3", "None", "None"]


def test_environment_file_is_imported_without_preallocation(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    (tmp_path / "own.py").write_text("""
import json, os, envs_jax
with open(__file__ + ".log", "a") as log:
    names = "XLA_PYTHON_CLIENT_PREALLOCATE", "JAX_PLATFORMS"
    print(json.dumps([os.environ.get(name) for name in names]), file=log)
class Own(envs_jax.Hanoi): ...
""")
    assert len(rpo.load(f"{tmp_path}/own.py:Own", tasks=2).tasks) == 2
    caller, *workers = map(json.loads, (tmp_path / "own.py.log").read_text().splitlines())
    assert caller == ["false", None] and {platform for _, platform in workers} == {"cpu"}
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ


def test_invalid_option_error_comes_from_the_worker():
    with pytest.raises(rpo.RpoError, match="hanoi has no option 'disk'"):
        rpo.load("hanoi", disk=2)
