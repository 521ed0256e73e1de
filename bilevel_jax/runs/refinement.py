"""`refine`: RPO improves the principles by which the reasoner writes a run's thoughts."""

import dataclasses
import itertools
import json
import math
from typing import Any

import jax

from bilevel_jax.builder import assemble_algorithm
from bilevel_jax.collectors.collector import ActingMode, Step
from bilevel_jax.errors import BilevelError
from bilevel_jax.parts import NO_PARTS, Parts
from bilevel_jax.reasoners.llm import LlmReasoner
from bilevel_jax.reasoners.reasoner import build_table_reasoner
from bilevel_jax.reasoners.table import ThoughtTable
from bilevel_jax.runs.directory import TABLE_FILE, RunDirectory
from bilevel_jax.runs.trained import open_trained_run
from bilevel_jax.runs.trainer import Trainer
from bilevel_jax.types import DEVICE_AXIS, TrainState
from envs_jax.common.files import PathLike
from envs_jax.common.terminal import print_message
from envs_jax.common.validation import validate_options
from rpo import LLM, Action, Episode, ServerFault
from rpo import Step as Turn
from rpo.errors import BudgetExceededError
from rpo.llm.client import Client
from rpo.llm.options import CallOptions
from rpo.principles import diff_principles
from rpo.revision import Reviser

REFINEMENTS_FILE = "refinements.jsonl"
MAX_SEARCH_EPISODES = 200  # For failures to reflect on.
MAX_TRANSCRIPT_STEPS = 12
MIN_GAIN_IN_STANDARD_ERRORS = 2.0  # At 0, sampling noise would pass half of all edits.
SETTING = (
    "The agent advises the player of a game. At each step the player asks a question, the agent "
    "answers, and the player acts on the answer. Only the answers can be improved."
)


def refine(
    run: PathLike,
    llm: LLM,
    *,
    coach: LLM | None = None,
    rounds: int = 1,
    batch_size: int = 4,
    episodes: int = 1000,
    env: Any = None,
    parts: Parts = NO_PARTS,
    trust_code: bool = False,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Rewrites the table of a run, where that makes its policies, which don't change, do better.

    Args:
      run: the directory of a run that was trained on a table.
      llm: the reasoner.
      coach: the reflector and optimiser; by default `llm`.
      rounds: how often to try.
      batch_size: the failed episodes that a round reflects on.
      episodes: the fresh episodes on which each of the two tables is measured.
      env: as in `evaluate`.
      parts: likewise.
      trust_code: likewise.
      quiet: whether to show no progress.
      options: the fields of `CallOptions`, such as `seed` and `budget`.
    """
    if min(rounds, batch_size, episodes) < 1:
        raise BilevelError("rounds, batch_size and episodes must be at least 1.")
    roles = {"reasoner": llm, "reflector": coach or llm, "optimizer": coach or llm}
    directory, lines = RunDirectory(run), []
    client = Client(roles, validate_options(CallOptions, options))
    directory.read_setup()
    with (
        directory.lock(),
        open_trained_run(run, parts, trust_code, env, uses_thoughts=True) as trained,
    ):
        trainer, reasoner = trained.trainer, trained.trainer.experiment.reasoner
        if not (reasoner.table and reasoner.questions):
            raise BilevelError(
                "Only a run that was trained on a table with questions (--thoughts FILE) can be "
                "refined."
            )
        directory.attach_client(client)
        log = directory.read_lines(REFINEMENTS_FILE)  # A later call plays other episodes.
        for number in range(len(log) + 1, len(log) + 1 + rounds):
            try:
                sizes = batch_size, episodes
                line, trainer = _run_round(
                    directory, trainer, trained.state, client, number, *sizes, quiet
                )
            except BudgetExceededError:
                line = {"verdict": "budget spent"}
            except ServerFault as error:
                line = {"verdict": "failed", "fault": str(error)}
            lines.append(line := {"round": number} | line | {"total_tokens": client.total_tokens})
            directory.write_text(REFINEMENTS_FILE, "\n".join([*log, *map(json.dumps, lines), ""]))
            if not quiet:
                print_message(f"Round {number}: {_summarize_round(line)}", stderr=True)
            if line["verdict"] in ("budget spent", "no failures"):
                break
    if all(line["verdict"] == "failed" for line in lines):
        raise BilevelError(f"No round gave a table. {lines[-1]['fault']}")
    return {"rounds": lines, "file": str(directory.path / TABLE_FILE)} | client.get_usage()


def _run_round(
    directory: RunDirectory,
    trainer: Trainer,
    state: TrainState,
    client: Client,
    number: int,
    batch_size: int,
    episodes: int,
    quiet: bool,
) -> tuple[dict[str, Any], Trainer]:
    table, env = trainer.experiment.reasoner.table, trainer.experiment.env
    assert table
    questions = trainer.experiment.reasoner.questions  # In the run's order, and not the file's.
    table = dataclasses.replace(table, principles={q: table.principles[q] for q in questions})
    key = jax.random.fold_in(jax.random.key(client.options.seed), number)
    play_key, test_key = jax.random.split(key)
    keys = jax.random.split(play_key, MAX_SEARCH_EPISODES)
    played = trainer.collector.play_episodes(keys, trainer.base_params, state, ActingMode())
    failures = (steps for steps, _ in played if not any(step.success for step in steps))
    names = {question: f"answer_{n}" for n, question in enumerate(table.principles, 1)}
    batch = [
        _to_rpo_episode(env.task, steps, names) for steps in itertools.islice(failures, batch_size)
    ]
    if not batch:
        return {"verdict": "no failures"}, trainer

    actions = [Action(name, name, f'Answer "{question}"') for question, name in names.items()]
    old = {names[question]: text for question, text in table.principles.items()}
    new = Reviser(client, SETTING, actions).revise(old, batch, f"round {number}")
    if new == old:
        return {"verdict": "unchanged"}, trainer
    principles = {question: new[name] for question, name in names.items()}
    reasoner = LlmReasoner(client, env.task, trainer.experiment.model.tokenizer, quiet=quiet)
    proposal = reasoner.fill_table(_replace_principles(table, principles))
    if missing := proposal.find_missing_entries():
        raise ServerFault(f"The reasoner left {len(missing)} thoughts unwritten.")

    candidate = _replace_table(trainer, proposal)
    before, after = (
        each.evaluate(test_key, state, episodes, ActingMode()).success_rate
        for each in (trainer, candidate)
    )
    candidate.collector.close()  # Its workers start again if it is used.
    error = math.sqrt((before * (1 - before) + after * (1 - after)) / episodes)
    is_kept = after - before > MIN_GAIN_IN_STANDARD_ERRORS * error
    if is_kept:
        directory.write_text(f"thoughts-before-{number}.toml", table.to_text())
        directory.write_text(TABLE_FILE, proposal.to_text())
    line: dict[str, Any] = {
        "verdict": "kept" if is_kept else "undone",
        "success_before": before,
        "success_after": after,
    }
    line |= {"principles": principles, "diff": diff_principles(table.principles, principles)}
    return line, candidate if is_kept else trainer


def _replace_table(trainer: Trainer, table: ThoughtTable) -> Trainer:
    config, parts, env, model, *_ = experiment = trainer.experiment
    reasoner = build_table_reasoner(env, table, "The new table")
    reasoner = reasoner.reorder_questions(experiment.reasoner.questions)
    algorithm = assemble_algorithm(config, parts, env, model, reasoner, DEVICE_AXIS)
    return Trainer(experiment._replace(algorithm=algorithm))


def _to_rpo_episode(task: str, steps: list[Step], names: dict[str, str]) -> Episode:
    """Returns the end of an episode, with the reasoner as its agent."""
    shown = steps[-MAX_TRANSCRIPT_STEPS:]
    ending = "The game is lost." if steps[-1].terminated else "The time is up."
    next_observations = [*(step.observation for step in shown[1:]), ending]
    turns = [
        Turn(
            f'{names[step.question]}("{step.thought}")' if step.question else "(not asked)",
            f"The player chose {step.action}. {observation}",
        )
        for step, observation in zip(shown, next_observations, strict=True)
    ]
    return Episode(task, turns, shown[0].observation, sum(step.reward for step in steps), False)


def _replace_principles(table: ThoughtTable, principles: dict[str, str]) -> ThoughtTable:
    """Returns the table without the thoughts of each question whose principle changes."""
    same = {question for question, text in principles.items() if text == table.principles[question]}
    thoughts, originals = (
        {situation: {q: row[q] for q in row if q in same} for situation, row in cells.items()}
        for cells in (table.thoughts, table.originals)
    )
    return dataclasses.replace(table, principles=principles, thoughts=thoughts, originals=originals)


def _summarize_round(line: dict[str, Any]) -> str:
    if "diff" in line:
        template = "success {success_before:.1%}, then {success_after:.1%}: {verdict}\n{diff}"
        return template.format_map(line)
    return f"{line['verdict']}. {line.get('fault', '')}".strip()
