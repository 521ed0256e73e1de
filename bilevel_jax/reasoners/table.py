"""A table of thoughts, by situation and question, and its TOML file."""

import dataclasses
from collections.abc import Mapping, Sequence

import pydantic
import tomli_w
from etils import epath

from bilevel_jax.errors import BilevelError
from envs_jax import Environment
from envs_jax.common.files import PathLike, parse_toml
from envs_jax.common.validation import StrictOptions
from envs_jax.host.pool import TextEnvSpec

FORMAT_VERSION = 1
MAX_MEGABYTES = 50

type Cells = dict[str, dict[str, str]]  # By situation, and then by question.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThoughtTable(StrictOptions):
    """What a reasoner answers.

    Attributes:
      env, env_version, task: what the table was made for. The task holds the map and the rules.
      model: who wrote it.
      principles: the questions, each with the principle that the reasoner answers it by. A direct
        table has none: each of its situations has one question of its own.
      thoughts: the answers.
      originals: what the model wrote, where that had to be changed. Nothing reads them.
    """

    format_version: int = FORMAT_VERSION
    env: str
    env_version: int
    task: str
    model: str = ""
    principles: dict[str, str] = dataclasses.field(default_factory=dict)
    thoughts: Cells = dataclasses.field(default_factory=dict)
    originals: Cells = dataclasses.field(default_factory=dict)

    def to_text(self) -> str:
        return tomli_w.dumps({name: value for name, value in vars(self).items() if value != {}})

    def match_to_environment(
        self, env: Environment | TextEnvSpec, name: str, file: PathLike
    ) -> "ThoughtTable":
        """Returns the table in the order and spelling of the env `name`, without blank cells."""
        is_compatible = self.env_version in (env.version, *env.compatible_versions)
        if normalize_text(self.task) != normalize_text(env.task) or not is_compatible:
            if self.env == name and is_compatible:
                raise BilevelError(
                    f"{file} was made for {name} with other options, or its `task` was edited. "
                    f"The environment's is: {env.task}"
                )
            raise BilevelError(
                f"{file} was made for {self.env} at version {self.env_version}, "
                f"but this is {name} at version {env.version}."
            )
        situations = env.situations or (list(self.thoughts) if isinstance(env, TextEnvSpec) else ())
        rows = _match_keys(self.thoughts, situations, f"{file} has a situation")
        thoughts = {}
        for situation in situations:
            row = rows.get(situation, {})
            if self.principles:
                row = _match_keys(row, list(self.principles), f"{file} has a question")
            elif len(row) > 1:
                raise BilevelError(f"{file} has several questions, but no list of [principles].")
            thoughts[situation] = {
                q: " ".join(text.split()) for q, text in row.items() if text.strip()
            }
        return dataclasses.replace(self, thoughts=thoughts)

    def find_missing_entries(self) -> list[tuple[str, str | None]]:
        """Returns the situations and questions of a matched table that have no thought."""
        if not self.principles:
            return [(situation, None) for situation, row in self.thoughts.items() if not row]
        rows = self.thoughts.items()
        return [(situation, q) for situation, row in rows for q in self.principles if q not in row]

    def check_complete(self, file: PathLike) -> None:
        if missing := self.find_missing_entries():
            situation, question = missing[0]
            raise BilevelError(
                f"{file} lacks {len(missing)} of its thoughts, first that for {situation!r}"
                f"{f' and {question!r}' if question else ''}. "
                "Write them in, or run `bilevel thoughts` on the file again."
            )


def read_table(file: PathLike) -> ThoughtTable:
    """Reads a table's file, which may be in a run's bucket."""
    try:
        path = epath.Path(file).expanduser()
        if path.stat().length > MAX_MEGABYTES * 10**6:
            raise ValueError(f"it is over the limit of {MAX_MEGABYTES} MB")
        values = parse_toml(path.read_bytes().decode("utf-8-sig"))
        values = {name.lower(): value for name, value in values.items()}
        if str(version := values.get("format_version", FORMAT_VERSION)) != str(FORMAT_VERSION):
            raise ValueError(
                f"its format version is {version!r}, not {FORMAT_VERSION}. Upgrade bilevel-jax"
            )
        return pydantic.TypeAdapter(ThoughtTable).validate_python(values)
    except pydantic.ValidationError as error:
        details = error.errors()[0]
        location = " / ".join(map(str, details["loc"]))
        raise BilevelError(
            f"{file} is no table of thoughts: {location}: {details['msg']}."
        ) from error
    except (OSError, ValueError) as error:
        raise BilevelError(f"Can't read the thoughts {file} as UTF-8 TOML: {error}.") from error


def _match_keys[Value](
    entries: Mapping[str, Value], names: Sequence[str], message_prefix: str
) -> dict[str, Value]:
    """Returns the entries under their `names`, whatever the letter case and the spaces."""
    name_by_key, matched = {normalize_text(name): name for name in names}, {}
    for key, value in entries.items():
        if normalize_text(key) not in name_by_key or name_by_key[normalize_text(key)] in matched:
            reason = "twice" if normalize_text(key) in name_by_key else "that doesn't belong in it"
            raise BilevelError(f"{message_prefix} {reason}: {key!r}.")
        matched[name_by_key[normalize_text(key)]] = value
    return matched


def normalize_text(text: str) -> str:
    return " ".join(text.casefold().split())
