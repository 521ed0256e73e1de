"""The `bilevel` command: it parses the arguments, and turns errors into messages."""

import argparse
import dataclasses
import functools
import gc
import logging
import operator
import re
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import tyro

from bilevel_jax.cli import commands, display, llm_commands
from bilevel_jax.cli.config_file import read_config_file
from bilevel_jax.config import BENCHMARK_SIZES, SIZE_OPTIONS, Config, parse_fields
from bilevel_jax.defaults import get_values
from bilevel_jax.errors import BilevelError, RunStopped
from envs_jax.common.terminal import print_message, split_flags

GC_THRESHOLD = 200_000  # Importing and tracing allocate many objects, and free few.
COMMANDS: dict[str, Any] = {
    "train": commands.Train,
    "sweep": commands.Sweep,
    "resume": commands.Resume,
    "eval": commands.Eval,
    "play": commands.Play,
    "export": commands.Export,
    "report": commands.Report,
    "questions": llm_commands.Questions,
    "thoughts": llm_commands.Thoughts,
    "refine": llm_commands.Refine,
    "envs": commands.Envs,
    "bench": commands.Bench,
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command. An error that the user can fix ends in one message and exit status 1."""
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax logs its internals as warnings.
    gc.set_threshold(GC_THRESHOLD)
    try:
        arguments = sys.argv[1:] if arguments is None else arguments
        own_arguments, env_options = _split_arguments(arguments)
        command, unknown = _parse_command(own_arguments)
        if isinstance(command, commands.ProcessFlags):
            command.connect_processes()  # Before an environment's file can initialise JAX.
        _check_unambiguous(command, arguments, env_options)
        if unknown:
            raise BilevelError(f"Unexpected argument {unknown[0]!r}.")
        command(env_options)
    except (BilevelError, OSError) as error:
        print_message(f"Error: {error}", stderr=True)
        sys.exit(1)
    except RunStopped as stop:
        display.show_summary(stop.summary)
        sys.exit(128 + signal.Signals[stop.summary["stopped_by"]])
    except KeyboardInterrupt:
        print_message("Interrupted.", stderr=True)
        sys.exit(128 + signal.SIGINT)


def _parse_command(arguments: list[str]) -> tuple[Any, list[str]]:
    """Returns the command, whose defaults are in `--config FILE`, and the unknown arguments."""
    parser = argparse.ArgumentParser("bilevel train", add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    file = parser.parse_known_args(arguments)[0].config
    values = read_config_file(file) if file else {}
    out = {"out": str(values.pop("out"))} if "out" in values else {}
    sizes = BENCHMARK_SIZES if arguments[:1] == ["bench"] else {}
    config = parse_fields(sizes | values, file or "the options")
    # tyro's cache would confuse a `Default` with an equal plain value.
    options = vars(parse_fields(get_values(config), "the options"))
    subcommands: list[Any] = []
    for name, command in COMMANDS.items():
        default = {}
        if issubclass(command, Config):
            default["default"] = command(**options, **(out if hasattr(command, "out") else {}))
        subcommands.append(Annotated[command, tyro.conf.subcommand(name, **default)])
    command, unknown = tyro.cli(
        functools.reduce(operator.or_, subcommands),
        prog="bilevel",
        description="Train language-model agents with reinforcement learning, in JAX.",
        args=arguments,
        return_unknown_args=True,
    )
    if isinstance(command, Config):
        flags = _list_flags(arguments)
        changes = {name: getattr(config, name) for name in {*SIZE_OPTIONS} - flags}
        for name in ("action", "prompt"):
            given = {
                k: v for k, v in vars(getattr(command, name)).items() if f"{name}.{k}" in flags
            }
            changes[name] = dataclasses.replace(getattr(config, name), **given)
        command = dataclasses.replace(command, **changes)
    return command, unknown


def _list_flags(arguments: Sequence[str]) -> set[str]:
    """Returns each flag's dotted name, such as `action.clip`, or `host` for --no-host."""
    names = (text[2:].partition("=")[0].replace("-", "_") for text in arguments if text[:2] == "--")
    return {re.sub(r"\bno_", "", name) for name in names}


def _split_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the command's own arguments, and the other flags as options of the environment.

    `--env.NAME` is always the environment's, and `--run.NAME` always the command's.
    """
    if not arguments or arguments[0] not in COMMANDS:
        return list(arguments), {}
    command = COMMANDS[arguments[0]]
    types = command, *getattr(command, "FLATTENED", ())
    names = {field.name for each in types for field in dataclasses.fields(each)}
    renamed = [re.sub(r"^--env\.", "--env:", text) for text in arguments]
    own_arguments, options = split_flags(renamed, names | {"run"})
    return (
        [re.sub(r"^--run\.", "--", text) for text in own_arguments],
        {name.removeprefix("env:"): value for name, value in options.items()},
    )


def _check_unambiguous(command: Any, arguments: Sequence[str], env_options: dict[str, str]) -> None:
    """Refuses a flag that is both the command's and an option of a user's environment."""
    flags = _list_flags(arguments) - env_options.keys() - {"levels"}  # Both mean the same.
    if not (flags and hasattr(command, "env")):
        return
    if (name := command.env) is None:
        from bilevel_jax.runs import directory, trust  # They import JAX.

        setup = (run := directory.RunDirectory(command.dir)).read_setup()
        if "env" in setup.own_parts:
            return
        trust.check_trust(run, setup.config, command.trust_code, ("thoughts", "logger"))
        name = setup.config.env
    if ":" not in name:  # The options of built-in environments have names of their own.
        return
    from envs_jax import registry

    if shared := sorted(flags & {*registry.list_options(registry.find_factory(name))}):
        flag = shared[0].replace("_", "-")
        raise BilevelError(
            f"--{flag} is both a flag of this command and an option of {name}. "
            f"Write --env.{flag} for the environment, or --run.{flag} for the command."
        )
