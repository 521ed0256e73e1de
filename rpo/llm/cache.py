"""Cached replies. A scope is the set of runs that may reuse one.

The scope is the model's identity if its server reports one, and otherwise a random id that a run
keeps in its directory.
"""

import contextlib
import json
import threading
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from envs_jax.common import files
from envs_jax.common.errors import RpoError, summarize_error
from rpo.errors import ServerFault
from rpo.llm.identity import fetch_identity
from rpo.llm.responses import Reply, strip_reasoning
from rpo.llm.server import Server

SCOPES_FILE_NAME = "cache_scopes.json"
STORED_KEYS = "text", "cut", "prompt_tokens", "completion_tokens", "estimated"  # Reply's fields.

_REPLY_ADAPTER = pydantic.TypeAdapter(Reply)


class _ModelScopes(pydantic.BaseModel):
    run_id: str = pydantic.Field(default_factory=lambda: uuid.uuid4().hex)
    identity: str | None = None
    reads_unscoped: bool = False


class _RunScopes(pydantic.BaseModel):
    """The content of `SCOPES_FILE_NAME`. `models` is keyed by model name and address."""

    models: dict[str, _ModelScopes] = {}
    reads_unscoped: bool = False


class _Scopes(NamedTuple):
    stored: _ModelScopes
    reported_identity: str | None


class ReplyCache:
    """Stores the replies of one client in `directory`, one JSON file for each request."""

    def __init__(self, directory: Path | None) -> None:
        self.directory = Path(directory or files.get_cache_directory() / "llm").expanduser()
        self._scopes: dict[tuple[Server, Path | None], _Scopes] = {}
        self._transient_replies: dict[Path, Reply] = {}  # Those that no later run could look up.
        self._lock = threading.Lock()

    def read_reply(self, server: Server, run_directory: Path | None, key: list) -> Reply | None:
        """Returns the reply to the request `key`, or None if it is missing or corrupt."""
        scopes = self._get_scopes(server, run_directory).stored
        # Unscoped entries have the token cap under the name that was sent, and may hold reasoning.
        for cap_name in ("max_tokens", "max_completion_tokens") * scopes.reads_unscoped:
            settings = {cap_name if n == "max_tokens" else n: v for n, v in server.settings.items()}
            if reply := self._read_entry([server.address, settings, *key]):
                return reply._replace(text=strip_reasoning(reply.text))
        for scope in filter(None, [scopes.run_id, scopes.identity]):
            if reply := self._read_entry([server.address, server.settings, *key, scope]):
                return reply
        return None

    def write_reply(
        self, server: Server, run_directory: Path | None, key: list, reply: Reply
    ) -> None:
        scopes, identity = self._get_scopes(server, run_directory)
        key = [server.address, server.settings, *key, identity or scopes.run_id]
        path = files.get_cache_path(self.directory, key)
        if identity or run_directory:
            entry = dict(zip(STORED_KEYS, reply, strict=True))
            files.write_text_atomic(path, json.dumps(entry))
        else:
            self._transient_replies[path] = reply

    def _read_entry(self, key: Any) -> Reply | None:
        path = files.get_cache_path(self.directory, key)
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            entry = files.parse_json(path.read_bytes())
            return _REPLY_ADAPTER.validate_python([entry[name] for name in STORED_KEYS])
        return self._transient_replies.get(path)

    def _get_scopes(self, server: Server, run_directory: Path | None) -> _Scopes:
        with self._lock:
            if (server, run_directory) not in self._scopes:
                self._scopes[server, run_directory] = _resolve_scopes(server, run_directory)
            return self._scopes[server, run_directory]


def adopt_unscoped_replies(run_directory: Path) -> None:
    """Migrates a run that began before replies had scopes, so that it still finds its own."""
    if not (run_directory / SCOPES_FILE_NAME).exists():
        _write_scopes(run_directory, _RunScopes(reads_unscoped=True))


def _resolve_scopes(server: Server, run_directory: Path | None) -> _Scopes:
    run_scopes, name = _read_scopes(run_directory), f"{server.llm.model} at {server.address}"
    stored = run_scopes.models.get(name)
    scopes = stored or _ModelScopes(reads_unscoped=run_scopes.reads_unscoped)
    identity = None
    with contextlib.suppress(ServerFault):  # A run can be replayed while its server is down.
        identity = fetch_identity(server.llm.model, server.fetch_json)
        scopes = scopes if scopes.identity in (None, identity) else _ModelScopes()
        scopes = scopes.model_copy(update={"identity": identity})
    if run_directory and scopes != stored:
        run_scopes.models[name] = scopes
        _write_scopes(run_directory, run_scopes)
    return _Scopes(scopes, identity)


def _read_scopes(run_directory: Path | None) -> _RunScopes:
    if not (run_directory and (path := run_directory / SCOPES_FILE_NAME).exists()):
        return _RunScopes()
    try:
        return _RunScopes.model_validate(files.parse_json(files.read_text(path, max_megabytes=1)))
    except ValueError as error:
        raise RpoError(f"{path} is corrupt: {summarize_error(error)}") from error


def _write_scopes(run_directory: Path, scopes: _RunScopes) -> None:
    files.write_text_atomic(run_directory / SCOPES_FILE_NAME, scopes.model_dump_json(indent=2))
