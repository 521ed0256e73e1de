import functools
import json
import os
import sys
import typing

import gymnasium
import numpy as np
import pytest

import envs_jax
from envs_jax import EnvError, FrozenLake
from envs_jax.registry import build_environment, find_factory, list_options

ANNOTATED_SOURCE = """
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import envs_jax

if TYPE_CHECKING:
    from missing_module import Missing

@dataclasses.dataclass
class Settings:
    value: Missing

class Lake(envs_jax.FrozenLake):
    def __init__(
        self,
        size: int | None = None,
        file: Path = Path(),
        rate: Missing = 0.5,
        label: list[Missing] | None = None,
        settings: Settings | None = None,
    ) -> None:
        super().__init__()
        self.options = size, file.name, rate, label, settings

def build_lake(
    size: int | None = None, file: Path = Path(), rate: Missing = 0.5, **options
) -> Missing:
    return Lake(size, file, rate, **options)
"""


@pytest.mark.parametrize(
    "reference",
    [
        "os:system",
        "subprocess:run",
        "shutil:rmtree",
        "builtins:print",
        "pathlib:Path",
        "{file}:system",
        "{file}:rmtree",
        "{file}:partial",
        "{file}:cached",
        "{file}:method",
        "{file}:Writer",
        "{file}:write",
        "{file}:write_and_count",
        "{file}:VALUE",
    ],
)
def test_another_target_is_refused_before_it_is_called(tmp_path, reference):
    (file := tmp_path / "targets.py").write_text(
        "import functools, pathlib\n"
        "from os import system\n"
        "from shutil import rmtree\n"
        f"method = pathlib.Path({str(tmp_path / 'marker')!r}).touch\n"
        "partial, cached, VALUE = functools.partial(method), functools.cache(method), 3\n"
        "class Writer:\n    def __init__(self): method()\n"
        "def write() -> None: method()\n"
        "def write_and_count() -> 'list[int] | None': method()\n"
    )
    reference = reference.format(file=file)
    for call in (find_factory, envs_jax.make):
        with pytest.raises(EnvError, match=r"not an environment|neither an envs_jax\.Environment"):
            call(reference)
    assert not (tmp_path / "marker").exists()


def test_a_callable_is_checked_like_a_reference(tmp_path):
    with pytest.raises(EnvError, match="standard library"):
        build_environment("mkdir", functools.partial(os.mkdir, tmp_path / "marker"), {})
    assert not (tmp_path / "marker").exists()
    with pytest.raises(EnvError, match="neither"):
        build_environment("three", lambda: 3, {})


@pytest.mark.parametrize(
    "annotation",
    [
        FrozenLake,
        "envs_jax.Environment",
        envs_jax.Environment | None,
        gymnasium.Env[str, str],
        typing.Annotated[FrozenLake, "lake"],
        typing.Any,
        "Missing",
    ],
)
def test_a_function_that_may_return_an_environment_is_called(annotation):
    def build_lake(time_limit=3):
        return FrozenLake(time_limit=time_limit)

    build_lake.__annotations__ = {"return": annotation}
    for factory in (build_lake, functools.cache(build_lake), functools.partial(build_lake)):
        assert build_environment("lake", factory, {"time_limit": "4"}).time_limit == 4


@pytest.mark.parametrize("name", ["Lake", "build_lake"])
@pytest.mark.parametrize("header", ["from __future__ import annotations", ""])
def test_options_are_converted_despite_unresolvable_annotations(tmp_path, name, header):
    if not header and sys.version_info < (3, 14):
        pytest.skip("Annotations are lazy from Python 3.14.")
    (file := tmp_path / "lake.py").write_text(header + ANNOTATED_SOURCE)
    options = {"size": "3", "file": "a/b.txt", "rate": "0.25", "label": "x", "settings": "y"}
    assert envs_jax.make(f"{file}:{name}", **options).options == (3, "b.txt", 0.25, "x", "y")
    assert envs_jax.make(f"{file}:{name}", rate=[1]).options[2] == [1]
    assert list_options(find_factory(f"{file}:{name}"))[:3] == ["size", "file", "rate"]


@pytest.mark.parametrize("number_type", [np.int64, np.uint8, np.float32, np.array])
@pytest.mark.parametrize("base_class", [FrozenLake, gymnasium.Env])
def test_numpy_numbers_become_python_numbers(base_class, number_type):
    class Numbered(base_class):
        history, version, compatible_versions = number_type(2), number_type(3), (number_type(1),)

        def __init__(self, size: int, count=1, **options):
            super().__init__()
            self.time_limit, self.options = number_type(4), (size, count)

    env = build_environment("numbered", Numbered, dict.fromkeys(["size", "count"], number_type(5)))
    values = env.history, env.version, env.compatible_versions, env.time_limit, env.options
    assert json.dumps(values) == "[2, 3, [1], 4, [5, 5]]"


def test_a_fractional_time_limit_is_refused():
    with pytest.raises(EnvError, match=r"Bad time_limit of FrozenLake: 2\.5"):
        envs_jax.check_env(FrozenLake(time_limit=np.float32(2.5)))
