"""`write_questions` and `write_thoughts`: the files that an LLM writes for an environment."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bilevel_jax.config import DEFAULT_MODEL, LOCAL_PREFIX, MAX_THOUGHT_TOKENS
from bilevel_jax.errors import BilevelError
from bilevel_jax.execution.compilation import enable_compilation_cache
from bilevel_jax.execution.compute import select_compute_config
from bilevel_jax.models.loading import load_model, load_tokenizer
from bilevel_jax.reasoners.cleaning import clean_text
from bilevel_jax.reasoners.llm import MAX_ATTEMPTS, LlmReasoner
from bilevel_jax.reasoners.local import LocalClient
from bilevel_jax.reasoners.table import ThoughtTable, normalize_text, read_table
from envs_jax import Environment
from envs_jax.common.files import PARTIAL_SUFFIX, PathLike, read_text, write_text_atomic
from envs_jax.common.terminal import print_message
from envs_jax.common.validation import validate_options
from envs_jax.host.pool import TextEnvSpec, read_spec
from envs_jax.registry import build_environment
from rpo.llm.client import Client
from rpo.llm.options import LLM, CallOptions

MAX_QUESTIONS = 32
QUESTIONS_INSTRUCTION = (
    "Write {} short, different questions that a player could ask at any moment of the game, and "
    "whose answers would help to choose the next action. Put each on its own line."
)


def write_questions(
    env: str,
    llm: LLM,
    out: PathLike,
    *,
    count: int = 5,
    env_options: Mapping[str, Any] | None = None,
    policy_model: str = DEFAULT_MODEL,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Writes `count` questions from the task's description, a line each, in the new file `out`.

    The other arguments are those of `write_thoughts`.
    """
    if not 2 <= count <= MAX_QUESTIONS:
        raise BilevelError(f"count must be from 2 to {MAX_QUESTIONS}, not {count}.")
    if Path(out).exists():
        raise BilevelError(f"{out} exists. Choose another file.")
    reasoner, _ = _build_reasoner(
        env, env_options, llm, policy_model, options, count * MAX_THOUGHT_TOKENS, quiet=quiet
    )
    if not quiet:
        print_message(
            f"{count} questions to write, in 1 call, or up to {MAX_ATTEMPTS}.", stderr=True
        )
    unique_questions: dict[str, str] = {}
    with _cache_replies(reasoner.client, out):
        for attempt in range(MAX_ATTEMPTS):
            reply = reasoner.complete(QUESTIONS_INSTRUCTION.format(count), str(attempt))
            for text in re.findall(r"[^\W\d_][^\n?]*\?", reply.text.replace("*", "")):
                question = clean_text(text, reasoner.tokenizer, reasoner.max_tokens)
                if question.endswith("?"):
                    unique_questions.setdefault(question.casefold(), question)
            if len(questions := list(unique_questions.values())[:count]) == count:
                write_text_atomic(out, "".join(f"{question}\n" for question in questions))
                break
    if len(questions) < count:
        raise BilevelError(
            f"The model wrote only {len(questions)} complete, different questions of {count}."
        )
    return {"file": str(out), "questions": questions} | reasoner.client.get_usage()


def write_thoughts(
    env: str,
    llm: LLM,
    out: PathLike,
    *,
    questions: Sequence[str] | PathLike | None = None,
    direct: bool = False,
    env_options: Mapping[str, Any] | None = None,
    policy_model: str = DEFAULT_MODEL,
    max_thought_tokens: int = MAX_THOUGHT_TOKENS,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Writes a table of thoughts in `out`. If that holds one, only its missing ones.

    Args:
      env: the environment's name.
      llm: the reasoner.
      out: the table's file, `NAME.toml`.
      questions: a list, or a file with one on each line. By default the environment's.
      direct: whether the model chooses one question for each situation instead.
      env_options: the environment's options.
      policy_model: the model that will read the thoughts.
      max_thought_tokens: longer thoughts are cut, to whole sentences if they can be.
      quiet: whether to show no progress.
      options: the fields of `CallOptions`, such as `concurrency` and `budget`.
    """
    if Path(out).suffix.lower() != ".toml":
        raise BilevelError(f"A table's file must end in .toml, unlike {out}.")
    if (direct and questions is not None) or max_thought_tokens < 4:
        raise BilevelError("A direct table takes no questions, and a thought needs 4 tokens.")
    reasoner, spec = _build_reasoner(
        env,
        env_options,
        llm,
        policy_model,
        options,
        2 * max_thought_tokens,
        max_tokens=max_thought_tokens,
        quiet=quiet,
    )
    if not spec.situations:
        raise BilevelError(f"{env} lists no situations to store thoughts by.")
    question_texts = (
        [] if direct else _read_questions(spec.questions if questions is None else questions)
    )
    reasoner.tokenizer.encode_phrases(question_texts)
    principles = dict.fromkeys(question_texts, "")
    table = ThoughtTable(
        env=env, env_version=spec.version, task=spec.task, model=llm.model, principles=principles
    )
    if Path(out).exists():
        table = read_table(out)
        if direct == bool(table.principles) or (
            questions
            and {*map(normalize_text, question_texts)} != {*map(normalize_text, table.principles)}
        ):
            raise BilevelError(f"{out} holds a table with other questions. Choose another file.")
    table = table.match_to_environment(spec, env, out)
    if missing_count := len(table.find_missing_entries()):
        with _cache_replies(reasoner.client, out):
            table = reasoner.fill_table(table)
            write_text_atomic(out, table.to_text())
    table.check_complete(out)
    counts = {"written": missing_count, "changed": sum(map(len, table.originals.values()))}
    return {"file": str(out)} | counts | reasoner.client.get_usage()


@contextlib.contextmanager
def _cache_replies(client: Client, out: PathLike) -> Iterator[None]:
    """After an interruption, a directory beside `out` lets the next call reuse the replies."""
    client.run_directory = directory = Path(out).with_name(f".{Path(out).name}{PARTIAL_SUFFIX}")
    yield
    shutil.rmtree(directory, ignore_errors=True)


def _build_reasoner(
    name: str,
    env_options: Mapping[str, Any] | None,
    llm: LLM,
    policy_model: str,
    options: dict[str, Any],
    reply_tokens: int,
    **reasoner_options: Any,
) -> tuple[LlmReasoner, Environment | TextEnvSpec]:
    """`reply_tokens` caps the replies of a local model."""
    call_options = validate_options(CallOptions, options)
    built = build_environment(name, name, env_options or {})
    env = built if isinstance(built, Environment) else read_spec(built, name)
    if not env.task:
        raise BilevelError(f"{name} has no `task` to tell the model of.")
    if llm.model.startswith(LOCAL_PREFIX):
        if llm.temperature:
            raise BilevelError(f"{llm.model} decodes greedily, so it takes no temperature.")
        enable_compilation_cache()
        model = load_model(llm.model.removeprefix(LOCAL_PREFIX), None, select_compute_config)
        client: Client = LocalClient(
            model, llm.model, min(llm.max_tokens, reply_tokens), call_options
        )
    else:
        client = Client({"reasoner": llm}, call_options)
    return LlmReasoner(client, env.task, load_tokenizer(policy_model), **reasoner_options), env


def _read_questions(source: Sequence[str] | PathLike) -> list[str]:
    lines = read_text(source, 1).splitlines() if isinstance(source, str | os.PathLike) else source
    questions = [" ".join(line.split()) for line in lines if line.strip()]
    different = {question.casefold() for question in questions}
    if not 1 <= len(different) == len(questions) <= MAX_QUESTIONS:
        raise BilevelError(f"A table needs from 1 to {MAX_QUESTIONS} questions, all different.")
    return questions
