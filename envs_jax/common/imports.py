"""Imports an object by its name."""

import importlib
import runpy
import sys
from pathlib import Path
from typing import Any

from envs_jax.common.errors import BilevelError


def import_object(reference: str) -> Any:
    """Returns what `file.py:name` or `package.module:name` refers to. This runs the module."""
    source, _, name = reference.rpartition(":")
    if source.endswith(".py"):
        if not Path(source).is_file():
            raise BilevelError(f"There is no file {source}.")
        if (directory := str(Path(source).resolve().parent)) not in sys.path:
            sys.path.append(directory)  # For the modules beside the file.
        target = runpy.run_path(source).get(name)
    else:
        try:
            target = getattr(importlib.import_module(source), name, None)
        except (ImportError, TypeError, ValueError) as error:
            raise BilevelError(f"Can't import {source}: {error}.") from error
    if target is None:
        raise BilevelError(f"{source} has no {name!r}.")
    return target
