"""`play`: one episode of a run, step by step and as text."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from bilevel_jax.collectors.collector import Step
from bilevel_jax.parts import NO_PARTS, Parts
from bilevel_jax.runs.trained import open_trained_run
from envs_jax.common.files import PathLike
from envs_jax.rendering import Frame, save_gif


def play(
    run: PathLike,
    *,
    thoughts: str | None = None,
    env: Any = None,
    env_options: Mapping[str, Any] | None = None,
    split: str | None = None,
    levels: PathLike | None = None,
    seed: int = 0,
    checkpoint: str | int = "latest",
    greedy: bool = False,
    parts: Parts = NO_PARTS,
    trust_code: bool = False,
    gif: PathLike | None = None,
) -> list[Step]:
    """Plays one episode, and draws it in the file `gif`. The rest is as in `evaluate`."""
    with open_trained_run(
        run, parts, trust_code, env, env_options, thoughts, seed, checkpoint, split, levels
    ) as trained:
        trainer, mode = trained.trainer, trained.build_mode(greedy)
        arguments = [jax.random.key(seed)], trainer.base_params, trained.state, mode
        steps, grids = next(trainer.collector.play_episodes(*arguments))
    if gif is not None:
        captions = list(itertools.starmap(format_step, enumerate(steps, 1)))
        save_gif(gif, list(map(Frame, grids, [*captions, [("End", format_outcome(steps))]])))
    return steps


def format_step(number: int, step: Step) -> list[tuple[str, str]]:
    """Returns the labels and texts of a step, for the terminal and for an animation."""
    rows = [
        (f"Step {number}", step.observation),
        ("Question", step.question),
        ("Thought", step.thought),
        ("Action", f"{step.action} ({step.probability:.0%}), reward {step.reward:g}"),
    ]
    return [row for row in rows if row[1]]


def format_outcome(steps: Sequence[Step]) -> str:
    outcome = "Failed" if steps[-1].terminated else "Out of time"
    outcome = "Success" if any(step.success for step in steps) else outcome
    return f"{outcome} at step {len(steps)}, with return {sum(step.reward for step in steps):g}."
