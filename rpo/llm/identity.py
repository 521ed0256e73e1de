"""The identity of the weights behind a model name, as far as the server reports it."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any


def fetch_identity(model: str, fetch_json: Callable[[str], Any]) -> str | None:
    """Returns a hash of what identifies `model`, or None if its weights could change unnoticed.

    `fetch_json` returns the body of a GET of a path below the base URL, or None.
    """
    match fetch_json("/models"):
        case {"data": list(data)}:
            cards = [card for card in data if isinstance(card, dict)]
        case _:
            return None
    matches = [card for card in cards if card.get("id") in (model, f"{model}:latest")]
    # `created` is the time of the request in llama.cpp and vLLM, and a constant in some proxies.
    match matches or cards:
        case [{"owned_by": "llamacpp", "meta": dict(metadata)} as card]:  # It ignores the name.
            properties = fetch_json("/../props")  # With --alias, only this has the file's path.
            model_path = properties.get("model_path") if isinstance(properties, dict) else None
            fields = [card.get("id"), metadata, _read_file_versions(model_path or card.get("id"))]
        case _ if not matches:
            return None
        case [{"root": str(root)} as card] if root != model or card.get("owned_by") == "vllm":
            # For an adapter, `parent` names the card of its base model.
            bases = [base.get("root") for base in cards if base.get("id") == card.get("parent")]
            fields = [_read_file_versions(path) for path in (root, *bases)]
        case [{"owned_by": "library", "created": int(modification_time)}]:  # Ollama.
            fields = [modification_time]
        case _ if re.search(r"-20\d\d-?\d\d-?\d\d$", model):  # A hosted, immutable snapshot.
            fields = [model]
        case _:
            return None
    if None in fields:
        return None
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _read_file_versions(path: object) -> list[object] | None:
    """Returns `path`, then the size and modification time of each local file at or directly in it.

    Servers report no hash of the weights, so only these distinguish an overwritten file. Returns
    None if there is no such file, as for a remote server's path or a hub name.
    """
    if not (isinstance(path, str) and path):
        return None
    # On Python 3.12, Path's predicates raise PermissionError for another user's directory.
    children = sorted(Path(path).glob("*")) if os.path.isdir(path) else []  # noqa: PTH112
    statuses = [file.stat() for file in (Path(path), *children) if os.path.isfile(file)]  # noqa: PTH113
    return [path, *((s.st_size, s.st_mtime_ns) for s in statuses)] if statuses else None
