"""Orbax checkpoints: the training state as named arrays, and the run's progress as JSON.

The frozen model is left out, but for its fingerprint. No array has a device axis.
"""

import asyncio
import json
import logging
import re
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from bilevel_jax.errors import BilevelError
from bilevel_jax.execution.parallel import replicate
from bilevel_jax.execution.processes import run_on_primary_process
from bilevel_jax.models.backbone import Model
from bilevel_jax.runs import formats
from bilevel_jax.runs.migrations import find_model_changes
from bilevel_jax.runs.progress import TrainingProgress
from bilevel_jax.types import TrainState
from envs_jax.common.errors import summarize_error

LATEST_DIRECTORY, BEST_DIRECTORY = "checkpoints", "best"

# Orbax warns of these at every save that doesn't use OCDBT, and at every read.
ROUTINE_WARNING = re.compile("Skipping merge of OCDBT|read_only=True|is read only")
logging.getLogger("absl").addFilter(lambda record: not ROUTINE_WARNING.search(str(record.msg)))


class _ArrayHandler(ocp.type_handlers.NumpyHandler):
    """Awaits every read before it raises. Orbax would close its event loop on the pending ones."""

    async def deserialize(self, infos: Any, args: Any) -> list[np.ndarray]:
        read = super().deserialize
        reads = (read([info], [options]) for info, options in zip(infos, args, strict=True))
        arrays = []
        for result in await asyncio.gather(*reads, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            arrays += result
        return arrays


class Checkpoint(NamedTuple):
    path: epath.Path
    arrays: dict[str, np.ndarray]
    progress: TrainingProgress

    def restore(self, state: TrainState, prefixes: tuple[str, ...] = ("",)) -> TrainState:
        """Returns `state` with the stored arrays whose keys begin with one of `prefixes`.

        With `prefixes`, optimisers stay as they are, and so does a bias for other questions.
        """
        leaves, treedef = jax.tree.flatten(state)
        for index, key in enumerate(formats.list_array_keys(state)):
            is_skipped = any(prefixes) and key.startswith(("prompt.optimizer", "action.optimizer"))
            if key.startswith(prefixes) and (leaf := leaves[index]).size and not is_skipped:
                array: Any = self.arrays.get(key)
                if array is None or array.shape != _get_key_data(leaf).shape:
                    if any(prefixes) and key == formats.QUESTION_BIAS_KEY:
                        continue
                    raise BilevelError(
                        f"The checkpoint {self.path} doesn't fit these options: "
                        f"it has no {key} of shape {leaf.shape}."
                    )
                leaves[index] = jax.random.wrap_key_data(array) if is_random_key(leaf) else array
        return replicate(jax.tree.unflatten(treedef, leaves))

    def restore_iteration(self, state: TrainState, prefixes: tuple[str, ...] = ("",)) -> TrainState:
        """Like `restore`, but also sets the iteration count."""
        return self.restore(state._replace(iteration=np.int32(self.progress.iteration)), prefixes)  # type: ignore[arg-type]


class CheckpointStore:
    """The directory `name` of a run on `model`, with a subdirectory for each iteration."""

    def __init__(self, run_path: epath.Path, model: Model, name: str = LATEST_DIRECTORY) -> None:
        self._path, self._model = run_path / name, model

    @run_on_primary_process
    def save(self, state: TrainState, progress: TrainingProgress, max_count: int) -> None:
        """Writes a checkpoint, which appears complete or not at all, and then deletes old ones."""
        pairs = zip(formats.list_array_keys(state), jax.tree.leaves(state), strict=False)
        arrays = {key: np.asarray(_get_key_data(leaf)) for key, leaf in pairs if leaf.size}
        values = formats.encode_progress(progress)
        checksum = _compute_checksum(arrays, values)
        metadata = {"tally": values, "model": self._model.fingerprint, "checksum": checksum}
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(arrays), notes=ocp.args.JsonSave(metadata)
        )
        try:
            self._path.mkdir(exist_ok=True)
            with self._open_manager(max_to_keep=max_count, cleanup_tmp_directories=True) as manager:
                manager.save(progress.iteration, args=items, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise BilevelError(f"Can't write {self._path}: {summarize_error(error)}") from error

    def list_iterations(self) -> list[int]:
        if not self._path.exists():
            return []
        try:
            with self._open_manager(read_only=True) as manager:
                return sorted(manager.all_steps())
        except (OSError, ValueError) as error:
            raise BilevelError(f"Can't read {self._path}: {summarize_error(error)}") from error

    def read_latest(self) -> Checkpoint | None:
        """Returns the newest checkpoint, verified, or None if there is none yet."""
        iterations = self.list_iterations()
        return self.read(iterations[-1]) if iterations else None

    def read(self, iteration: int) -> Checkpoint:
        """Returns the checkpoint of `iteration`, verified."""
        path = self._path / str(iteration)
        items = {"state": ocp.args.PyTreeRestore(), "notes": ocp.args.JsonRestore()}
        try:
            with self._open_manager(read_only=True) as manager:
                restored = manager.restore(iteration, args=ocp.args.Composite(**items))
            arrays = {key: np.asarray(array) for key, array in restored["state"].items()}
            metadata = restored["notes"]
            if _compute_checksum(arrays, metadata["tally"]) != metadata["checksum"]:
                raise ValueError("its checksum is wrong")
        except Exception as error:  # Orbax and TensorStore share no narrower class.
            message = f"The checkpoint {path} is damaged ({summarize_error(error)})."
            if earlier := [other for other in self.list_iterations() if other < iteration]:
                message += f" Move it away to go back to iteration {earlier[-1]}."
            elif self._path.name == BEST_DIRECTORY:
                message += " Move it away to select the best of the remaining iterations."
            raise BilevelError(message) from error
        if changes := find_model_changes(metadata, self._model):
            raise BilevelError(
                f"The checkpoint {path} was trained on another model's {' and '.join(changes)}."
            )
        return Checkpoint(path, arrays, formats.decode_progress(metadata["tally"]))

    def require_latest(self) -> Checkpoint:
        if (checkpoint := self.read_latest()) is None:
            raise BilevelError(f"There is no checkpoint in {self._path}.")
        return checkpoint

    def _open_manager(self, **options: Any) -> ocp.CheckpointManager:
        # Each host holds all of the state, so Orbax needn't make them wait for each other.
        index = jax.process_index()
        local = {"multiprocessing_options": ocp.options.MultiprocessingOptions(index, {index})}
        arrays = ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, _ArrayHandler()),
            (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),
        )
        # Orbax globs for OCDBT's parts, and in a directory such as `lr[1]` it silently finds none.
        handlers = ocp.handlers.create_default_handler_registry(
            state=ocp.PyTreeCheckpointHandler(
                use_ocdbt=False, type_handler_registry=arrays, **local
            ),
            notes=ocp.JsonCheckpointHandler(**local),
        )
        options |= local | {"create": False, "enable_async_checkpointing": False}
        options |= {"save_root_metadata": False, "lightweight_initialize": True}
        manager_options = ocp.CheckpointManagerOptions(**options)
        return ocp.CheckpointManager(self._path, options=manager_options, handler_registry=handlers)


def select_checkpoint(run_path: epath.Path, model: Model, name: str | int) -> Checkpoint:
    """Returns the checkpoint `latest`, `best`, or that of an iteration."""
    latest, best = (CheckpointStore(run_path, model, n) for n in (LATEST_DIRECTORY, BEST_DIRECTORY))
    if (text := str(name).lower()) == "latest":
        return latest.require_latest()
    stores = {str(i): store for store in (best, latest) for i in store.list_iterations()}
    if text == "best" and (checkpoint := best.read_latest()):
        return checkpoint
    if text not in stores:
        names = ["latest", *["best"] * bool(best.list_iterations()), *sorted(stores, key=int)]
        raise BilevelError(f"{run_path} has no checkpoint {name!r}. It has {', '.join(names)}.")
    return stores[text].read(int(text))


def is_random_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _get_key_data(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if is_random_key(leaf) else leaf


def _compute_checksum(arrays: dict[str, np.ndarray], progress: dict[str, Any]) -> int:
    checksum = zlib.crc32(b"".join(arrays[key].tobytes() for key in sorted(arrays)))
    return zlib.crc32(json.dumps(progress, sort_keys=True).encode(), checksum)
