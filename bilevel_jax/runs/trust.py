"""A stored run may name code or a paid service only with the user's consent.

`train` signs such options with a secret of this user on this machine. Options that were edited
afterwards, or that come from someone else, have no valid signature.
"""

import contextlib
import hmac
import json
import os
import secrets
from pathlib import Path

from bilevel_jax.config import LLM_PREFIX, Config
from bilevel_jax.errors import BilevelError
from bilevel_jax.runs.directory import RunDirectory

SIGNATURE_FILE = "signature.txt"


def sign_options(directory: RunDirectory, config: Config) -> None:
    """Records that this user gave these options. With a read-only home, nothing is recorded."""
    if effects := _list_effects(config):
        with contextlib.suppress(OSError):
            path = _get_secret_path()
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                with os.fdopen(descriptor, "w") as file:
                    file.write(secrets.token_hex())
            lines = [f"{_compute_signature(effect)}\n" for effect in effects.values()]
            directory.write_text(SIGNATURE_FILE, "".join(lines))


def check_trust(
    directory: RunDirectory, config: Config, trust_code: bool, replaced: tuple[str, ...] = ()
) -> None:
    """Refuses unsigned effects of a stored `config`, but for those of the options `replaced`."""
    signatures = directory.read_lines(SIGNATURE_FILE)
    unsigned = [
        effect
        for option, effect in _list_effects(config).items()
        if option not in replaced and not (trust_code or _compute_signature(effect) in signatures)
    ]
    if unsigned:
        raise BilevelError(
            f"The run in {directory.path} would {', and '.join(unsigned)}. You did not give these "
            "options to `train` on this machine. If you trust them, pass --trust-code "
            "(trust_code=True in Python)."
        )


def _list_effects(config: Config) -> dict[str, str]:
    effects = {}
    if isinstance(config.env, str) and ":" in config.env:
        options = json.dumps(config.env_options, sort_keys=True)
        effects["env"] = f"run the code {config.env!r} with the options {options}"
    if str(config.thoughts).startswith(LLM_PREFIX):
        effects["thoughts"] = f"call {config.thoughts!r} at $OPENAI_BASE_URL with your API key"
    if config.logger == "wandb":
        effects["logger"] = "upload its options and metrics to your account at Weights & Biases"
    return effects


def _compute_signature(effect: str) -> str | None:
    try:
        secret = _get_secret_path().read_bytes()
    except OSError:
        return None
    return hmac.new(secret, effect.encode(), "sha256").hexdigest() if secret else None


def _get_secret_path() -> Path:
    state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state_home, "bilevel-jax", "secret")
