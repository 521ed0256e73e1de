"""Environments with a new level in each episode, and splits that share no level."""

import copy
import functools
import itertools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from envs_jax.common.errors import EnvError
from envs_jax.common.files import PathLike, read_text
from envs_jax.environment import ALL, SPLITS, TEST, TRAIN, Environment, World
from envs_jax.sampling import sample_index

type Level = Any  # Any pytree of arrays. By default it is the episode's first world.

DEFAULT_LEVEL_COUNT, MAX_LEVEL_COUNT, MAX_FILE_MEGABYTES = 2**16, 2**20, 16
GENERATION_BATCH_SIZE, MIN_VALID_SHARE = 2**12, 0.01
SPLIT_BY_HASH = np.array([0] * 8 + [1, 2])  # Indices into `SPLITS`, by the hash modulo 10.


class LevelError(EnvError):
    """Raised for an invalid level. `row_index` counts from the level's first line."""

    def __init__(self, message: str, row_index: int = 0) -> None:
        super().__init__(message)
        self.row_index = row_index


class _LevelTable(NamedTuple):
    levels: Level  # With a leading axis, ordered by split.
    splits: dict[str, range]


class LevelEnvironment(Environment):
    """An environment whose `start` draws a level, by default from the split `train`.

    A subclass implements `generate_level`, and `parse_level` if it reads files. The levels are
    generated once, on first use, so that a reset only indexes a table. A hash of its arrays assigns
    a level to a split, so equal levels must have equal arrays.

    Attributes:
      level_count: how many levels are generated, in all splits together.
      fixed_levels: levels that replace the generated ones.
    """

    level_count: int = DEFAULT_LEVEL_COUNT
    fixed_levels: Sequence[Level] = ()
    _selection: tuple[Any, Any] | None = None

    def __init__(self, levels: str | None = None, level_count: int = DEFAULT_LEVEL_COUNT) -> None:
        if not 1 <= level_count <= MAX_LEVEL_COUNT:
            raise EnvError(f"level_count must be from 1 to {MAX_LEVEL_COUNT}, not {level_count}.")
        self.level_count = level_count
        if levels is not None:
            self._level_text, self.fixed_levels = read_levels(levels, self.parse_level, self.is_row)

    def generate_level(self, key: Array) -> Level:
        """Returns a random level."""
        raise EnvError(f"{type(self).__name__} needs the option `levels`, or `generate_level`.")

    def is_valid_level(self, level: Level) -> ArrayLike:
        """Returns `[]` whether a generated level is kept."""
        return True

    def is_test_only(self, level: Level) -> ArrayLike:
        """Returns `[]` whether a generated level is dropped unless its hash is that of `test`."""
        return False

    def parse_level(self, rows: list[str]) -> Level:
        """Returns the level of consecutive lines of a file, or raises a `ValueError`."""
        raise EnvError(f"{type(self).__name__} must define `parse_level` to read levels.")

    def is_row(self, line: str) -> bool:
        """Returns whether a file's line is part of a level. All other lines separate levels."""
        return line.strip()[:1] not in ("", ";")

    def start(self, key: Array) -> World:
        table = self._table
        default = table.splits[TRAIN] or table.splits[ALL]
        first, count = self._selection or (default.start, len(default))
        index = first + sample_index(key, jnp.uint32(count))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], table.levels)

    def get_splits(self) -> Mapping[str, range]:
        return self._table.splits

    def with_levels(self, first: ArrayLike, count: ArrayLike = 1) -> Self:
        self.get_splits()  # The copy shares the table.
        selected = copy.copy(self)
        selected._selection = first, count
        return selected

    def pinned_options(self) -> dict[str, Any]:
        return {"levels": self._level_text} if hasattr(self, "_level_text") else {}

    @functools.cached_property
    def _table(self) -> _LevelTable:
        with jax.core.eval_context():  # The first use may be inside a trace.
            levels, split_indices = self._stack_levels() if self.fixed_levels else self._generate()
        order = np.argsort(split_indices, kind="stable")
        bounds = np.searchsorted(split_indices[order], range(len(SPLITS))).tolist()
        ranges = [*itertools.starmap(range, itertools.pairwise(bounds)), range(len(order))]
        levels = jax.tree.map(lambda leaf: leaf[order], levels)
        return _LevelTable(levels, dict(zip(SPLITS, ranges, strict=True)))

    def _stack_levels(self) -> tuple[Level, np.ndarray]:
        try:
            levels = jax.tree.map(lambda *leaves: np.stack(leaves), *self.fixed_levels)
        except ValueError as error:
            raise EnvError(f"All levels must have arrays of the same shapes: {error}") from error
        return levels, assign_splits(levels)

    def _generate(self) -> tuple[Level, np.ndarray]:
        def generate(key: Array) -> tuple[Level, ArrayLike, ArrayLike]:
            level = self.generate_level(key)
            return level, self.is_valid_level(level), self.is_test_only(level)

        @jax.jit
        def generate_batch(index: int) -> tuple[Level, ArrayLike, ArrayLike]:
            key = jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), index)
            return jax.vmap(generate)(jax.random.split(key, GENERATION_BATCH_SIZE))

        batches: list[Any] = []
        while sum(len(batch[1]) for batch in batches) < self.level_count:
            levels, is_valid, is_test_only = jax.device_get(generate_batch(len(batches)))
            split_indices = assign_splits(levels)
            mask = is_valid & ((split_indices == SPLITS.index(TEST)) | np.logical_not(is_test_only))
            if mask.mean() < MIN_VALID_SHARE:
                raise EnvError(
                    f"Only {mask.sum()} of {len(mask)} levels that {type(self).__name__} "
                    "generated are valid. Choose options that admit more levels."
                )
            batches.append(jax.tree.map(lambda x, mask=mask: x[mask], (levels, split_indices)))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[: self.level_count], *batches)


def to_byte_rows(batch: Any) -> list[bytes]:
    """Returns the values of each row of a pytree, in a form that doesn't depend on their dtypes."""
    leaves = [
        jax.random.key_data(leaf)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        else leaf
        for leaf in jax.tree.leaves(batch)
    ]
    rows = np.hstack([np.reshape(leaf, (len(leaf), -1)) for leaf in leaves], dtype="<f8")
    return [row.tobytes() for row in rows]


def assign_splits(levels: Level) -> np.ndarray:
    """Returns each level's index in `SPLITS`. A change here would leak stored runs' test levels."""
    return SPLIT_BY_HASH[np.array(list(map(zlib.crc32, to_byte_rows(levels)))) % len(SPLIT_BY_HASH)]


def read_levels(
    source: PathLike, parse_level: Callable[[list[str]], Level], is_row: Callable[[str], bool]
) -> tuple[str, list[Level]]:
    """Returns the text and the levels of a file. A `source` with line breaks is the text itself."""
    is_text = "\n" in str(source)
    text = str(source) if is_text else read_text(source, MAX_FILE_MEGABYTES)
    name, levels = "levels" if is_text else source, []
    lines = enumerate(text.removeprefix("\ufeff").replace("\r\n", "\n").split("\n"), 1)
    for is_level, group in itertools.groupby(lines, lambda pair: is_row(pair[1])):
        numbers, rows = zip(*group, strict=True)
        try:
            levels += [parse_level(list(rows))] if is_level else []
        except ValueError as error:
            number = numbers[error.row_index if isinstance(error, LevelError) else 0]
            raise EnvError(f"{name}, line {number}: {error}") from error
    if not levels:
        raise EnvError(f"{name} has no level.")
    return text + "\n" * ("\n" not in text), levels
