"""ALFWorld as a benchmark: its training games, and its unseen games as the test."""

from pathlib import Path
from typing import Any

from envs_jax.host.alfworld.environment import AlfworldEnv
from rpo.benchmark import Action, Benchmark, Episode, Step, Task

USAGES = (
    "go to PLACE",
    "take THING from PLACE",
    "move THING to PLACE",
    "open PLACE",
    "close PLACE",
    "use LAMP",
    "clean THING with PLACE",
    "heat THING with PLACE",
    "cool THING with PLACE",
    "examine THING",
    "look",
    "inventory",
)
PRINCIPLES = {
    "go": "Try the likeliest places for the thing first, and none twice. Then go to its target.",
    "take": "Take only the kind of thing that the task names. You can carry one at a time.",
    "move": "Put the thing down only at the task's target, after any cleaning, heating or cooling.",
    "open": "Open a closed place to see what is in it, or to put something there.",
}


class _SingleGameEnv(AlfworldEnv):
    """A shallow copy of `base_env` that always resets to the same game."""

    def __init__(self, base_env: AlfworldEnv, seed: int, evaluation: bool) -> None:
        vars(self).update(vars(base_env))
        self._reset_arguments = {"seed": seed, "options": {"evaluation": evaluation}}

    def reset(self, **_: Any) -> tuple[str, dict[str, Any]]:
        return super().reset(**self._reset_arguments)  # type: ignore[arg-type]


def benchmark(data: Path, games: int = 50, time_limit: int = 30) -> Benchmark:
    """Takes the options of `AlfworldEnv`. One additional training game is the worked example."""
    base_env = AlfworldEnv(data, games + 1, time_limit=time_limit)
    *training_games, _ = base_env.games
    tasks = [
        Task(game.goal, setup=(seed, evaluation))
        for evaluation, split_games in enumerate((training_games, base_env.unseen_games))
        for seed, game in enumerate(split_games)
    ]
    return Benchmark(
        tasks,
        [Action(usage.split()[0], usage) for usage in USAGES],
        lambda task: _SingleGameEnv(base_env, *task.setup),
        f"{base_env.task} Choose each action from the valid ones.",
        [_record_demonstration(_SingleGameEnv(base_env, len(training_games), False))],
        PRINCIPLES,
        max_steps=time_limit,
        name="alfworld",
        test_tasks=len(base_env.unseen_games),
    )


def _record_demonstration(env: AlfworldEnv) -> Episode:
    (opening, info), steps = env.reset(), list[Step]()
    while not info["success"] and len(steps) < env.time_limit and (action := env.expert_action()):
        observation, *_, info = env.step(action)
        steps.append(Step(action, observation))
    return Episode(env.game.goal, steps, opening)
