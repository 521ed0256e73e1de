"""The persistent compilation cache."""

from typing import Any

import jax
from etils import epath
from jax._src import compilation_cache as cache_internals
from jax.experimental.compilation_cache import compilation_cache

from envs_jax.common.files import get_cache_directory

_read_entry = cache_internals.get_executable_and_time


def enable_compilation_cache() -> None:
    """Keeps compiled programs between processes, unless the user has chosen a cache already."""
    cache_internals.get_executable_and_time = _read_or_delete_entry
    if jax.config.values["jax_compilation_cache_dir"] is None:
        compilation_cache.set_cache_dir(str(get_cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()  # JAX looks for a cache only once, at its first compile.


def _read_or_delete_entry(cache_key: str, *arguments: Any, **keywords: Any) -> Any:
    # JAX never overwrites an entry, so one that a kill truncated would be recompiled for ever.
    try:
        return _read_entry(cache_key, *arguments, **keywords)
    except Exception:
        directory = epath.Path(jax.config.values["jax_compilation_cache_dir"])
        (directory / f"{cache_key}-cache").unlink(missing_ok=True)
        return None, None
