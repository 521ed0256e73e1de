"""The only code that knows earlier stored formats."""

import contextlib
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from bilevel_jax.models.backbone import Model
from envs_jax.common.files import parse_json
from rpo.llm.cache import adopt_unscoped_replies

FORMAT_VERSION = 3


def migrate_setup(values: dict[str, Any], version: int, run_path: epath.Path) -> dict[str, Any]:
    """Returns the contents of a `config.json` of `version` in the current format."""
    if version == 1:  # Its policies were trained without end tokens.
        values = {"terminate_prefixes": False, "env_fingerprint": {}, "questions": []} | values
        with contextlib.suppress(OSError, ValueError):  # A killed run has no summary.
            values["questions"] = parse_json((run_path / "summary.json").read_bytes())["questions"]
    if version <= 2:  # Only a weaned run acted alone.
        values |= {"keep_thoughts": values.get("wean") is None, "normalize_rewards": False}
    return values


def migrate_replies(run_directory: Path) -> None:
    """Lets a run of version 1 find its cached replies, which have no scope."""
    if parse_json((run_directory / "config.json").read_bytes())["format_version"] == 1:
        adopt_unscoped_replies(run_directory)


def find_model_changes(metadata: dict[str, Any], model: Model) -> list[str]:
    """Returns the parts of a model that differ from those in a checkpoint's `metadata`."""
    if "model" in metadata:
        return [k for k, value in model.fingerprint.items() if metadata["model"].get(k) != value]
    leaves = jax.tree.leaves_with_path(model.base_params)  # Version 1 recorded only the norms.
    norms = (np.asarray(leaf).tobytes() for path, leaf in leaves if "norm" in str(path))
    return [] if zlib.crc32(b"".join(norms)) == metadata["base"] else ["weights"]
