"""A run's trained policies, and `evaluate`, which measures them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from bilevel_jax.algorithms.evaluation import compute_success_interval
from bilevel_jax.collectors.collector import ActingMode
from bilevel_jax.config import MODEL_PREFIXES, is_table_path, update_config
from bilevel_jax.errors import BilevelError
from bilevel_jax.parts import LEARNING_PARTS, NO_PARTS, Parts
from bilevel_jax.presets import METHODS
from bilevel_jax.runs.checkpoints import select_checkpoint
from bilevel_jax.runs.directory import RunDirectory
from bilevel_jax.runs.fingerprints import check_environment
from bilevel_jax.runs.lifecycle import check_own_parts, check_questions, open_experiment
from bilevel_jax.runs.trainer import Trainer
from bilevel_jax.runs.trust import check_trust
from bilevel_jax.types import TrainState
from envs_jax.common.files import PathLike
from envs_jax.environment import ALL, SPLITS, VALIDATION, get_split

MAX_EPISODES = 2**30 - 1


class TrainedRun(NamedTuple):
    """A checkpoint's policies. `description` says what they are used on, as plain values."""

    trainer: Trainer
    state: TrainState
    thoughts_disabled: bool
    description: dict[str, Any]

    def build_mode(self, greedy: bool) -> ActingMode:
        split_index = SPLITS.index(self.description["split"] or VALIDATION)
        return ActingMode(self.thoughts_disabled, greedy, split_index)


def evaluate(
    run: PathLike,
    *,
    thoughts: str | None = None,
    env: Any = None,
    env_options: Mapping[str, Any] | None = None,
    split: str | None = None,
    levels: PathLike | None = None,
    episodes: int = 1000,
    seed: int = 0,
    checkpoint: str | int = "latest",
    greedy: bool = False,
    parts: Parts = NO_PARTS,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Measures a run on new episodes, and stores the result in it, where `report` finds it.

    Args:
      run: the run's directory.
      thoughts: another thought source.
      env: another environment, without the run's own `env_options`; or the instance or class that
        the run was trained with.
      env_options: other options for the environment, such as a map.
      split: `train`, `validation`, `test` or `all`: the levels to play, in turn. By default
        `validation`, or with `levels`, all of them.
      levels: a file of levels. It is short for the environment's option of that name.
      episodes: how many to play.
      seed: the seed of all random numbers.
      checkpoint: `latest`, `best`, or an iteration.
      greedy: whether to take the most probable question and action, instead of sampling them.
      parts: your own policies or thought source.
      trust_code: allow code or a paid service that you did not give to `train` on this machine.
    """
    if not 1 <= episodes <= MAX_EPISODES:
        raise BilevelError(f"episodes must be from 1 to {MAX_EPISODES}, not {episodes}.")
    with open_trained_run(
        run, parts, trust_code, env, env_options, thoughts, seed, checkpoint, split, levels
    ) as trained:
        trainer, state, _, description = trained
        trainer.precompile(state, training=False)
        mode = trained.build_mode(greedy)
        evaluation = trainer.evaluate(jax.random.key(seed), state, int(episodes), mode)
    settings = description | {"greedy": bool(greedy), "episodes": evaluation.episodes}
    result = evaluation._asdict() | settings
    result["success_interval"] = list(
        compute_success_interval(evaluation.success_rate, int(episodes))
    )
    result["questions"] = list(trainer.experiment.reasoner.questions)
    return result | {
        "file": RunDirectory(run).store_evaluation(settings | {"source": thoughts}, result)
    }


@contextlib.contextmanager
def open_trained_run(
    run: PathLike,
    parts: Parts = NO_PARTS,
    trust_code: bool = False,
    env: Any = None,
    env_options: Mapping[str, Any] | None = None,
    thoughts: str | None = None,
    seed: int = 0,
    checkpoint: str | int = "latest",
    split: str | None = None,
    levels: PathLike | None = None,
    uses_thoughts: bool = False,
) -> Iterator[TrainedRun]:
    """The arguments are those of `evaluate`.

    A run that acts alone gets thoughts only if they are named, or with `uses_thoughts`.
    """
    directory = RunDirectory(run)
    env_options = {**(env_options or {}), **({} if levels is None else {"levels": str(levels)})}
    stored = (setup := directory.read_setup()).config
    replaced = ["env"] * (env is not None) + ["thoughts"] * (thoughts is not None)
    thoughts_disabled = thoughts == "none" or (
        thoughts is None and stored.acts_alone and not uses_thoughts
    )
    method = METHODS[stored.method]  # An MLP or a bandit is shaped by the run's own source.
    is_source_optional = method.prompt_policy == method.action_policy == "language"
    replaced += ["thoughts"] * (thoughts_disabled and is_source_optional)
    check_own_parts(setup.own_parts, [*parts.list_names(), *replaced, *LEARNING_PARTS])
    if thoughts_disabled:
        # The source stays where that is free and safe, so that training's programs are reused.
        is_costly = str(stored.thoughts).startswith(MODEL_PREFIXES)
        is_usable = not (
            is_costly or env is not None or env_options or is_table_path(stored.thoughts)
        )
        thoughts = "none" if is_source_optional and not is_usable else None
    unused = ("logger",) + ("env",) * (env is not None) + ("thoughts",) * bool(thoughts)
    check_trust(directory, stored, trust_code, unused)
    is_same_class = "env" in setup.own_parts and getattr(env, "__name__", None) == stored.env
    options = (stored.env_options if env is None or is_same_class else {}) | env_options
    changes = {"env": stored.env if env is None else env, "env_options": options, "seed": seed}
    config = update_config(stored, thoughts=thoughts or stored.thoughts, **changes)
    advice = "To measure the run on it as it is now, name it with `bilevel eval --env`."
    if env is None and options != stored.env_options and setup.env_fingerprint:
        original = update_config(config, env_options=stored.env_options)
        with open_experiment(original, parts, setup) as experiment:
            check_environment(experiment, setup, advice)
        setup = setup._replace(env_fingerprint={})
    with open_experiment(config, parts, setup) as experiment:
        if env is None:
            check_environment(experiment, setup, advice)
        if thoughts is None:
            check_questions(experiment, setup)
        if (splits := experiment.env.get_splits()) or split is not None:
            split = split or (ALL if "levels" in env_options else VALIDATION)
            get_split(splits, split)
        trainer = Trainer(experiment)
        selected = select_checkpoint(directory.path, experiment.model, checkpoint)
        state = selected.restore_iteration(trainer.init_state(), ("prompt", "action"))
        name = "none" if thoughts_disabled else experiment.reasoner.name
        description = {"env": config.env_name, "iteration": selected.progress.iteration}
        description |= {"split": split, "level_count": len(splits[split]) if split else None}
        yield TrainedRun(
            trainer, state, thoughts_disabled, changes | description | {"thoughts": name}
        )
