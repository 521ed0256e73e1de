"""Reads the TOML file of `--config`."""

from typing import Any

from bilevel_jax.errors import BilevelError
from envs_jax.common.files import PathLike, parse_toml, read_text

MAX_CONFIG_MEGABYTES = 1
CASE_INSENSITIVE = {"method", "precision", "executor", "normalization", "estimator", "reward"}
CASE_INSENSITIVE |= {"algorithm", "schedule", "logger"}


def read_config_file(path: PathLike) -> dict[str, Any]:
    """Returns a TOML file's values. Keys may be written as flags are, with hyphens, in any case."""

    def normalize_table(table: dict[str, Any], section: str | None = None) -> dict[str, Any]:
        table = {key.lower().replace("-", "_"): value for key, value in table.items()}
        for key, value in table.items():
            if section is None and isinstance(value, dict):
                table[key] = normalize_table(value, key)
            elif section != "env_options" and key in CASE_INSENSITIVE and isinstance(value, str):
                table[key] = value.lower()
        return table

    text = read_text(path, MAX_CONFIG_MEGABYTES)
    try:
        return normalize_table(parse_toml(text))
    except ValueError as error:
        raise BilevelError(f"Can't read the config {path} as UTF-8 TOML: {error}") from error
