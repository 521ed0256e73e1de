"""The only module that maps over devices.

Every device of every host holds all state and steps every environment, which costs little. Only
the model's work is divided, chunk by chunk. So no array has a device axis, and the number of
devices changes nothing but the order of a sum. If the model's weights are sharded instead, XLA
divides each product.
"""

import functools
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from bilevel_jax.errors import OutOfMemoryError
from bilevel_jax.execution.compute import get_compiler_options, get_memory_limit
from bilevel_jax.types import DEVICE_AXIS, PyTree


def get_replicated_sharding() -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), DEVICE_AXIS), jax.P())


def replicate(tree: PyTree) -> PyTree:
    """Puts a tree on every device, as `pmap` returns it, so that passing it never recompiles.

    Sharded leaves stay as they are.
    """
    sharding = get_replicated_sharding()
    shardings = jax.tree.map(lambda leaf: leaf.sharding if _is_sharded(leaf) else sharding, tree)
    return jax.device_put(tree, shardings)


def _is_sharded(leaf: Any) -> bool:
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return is_concrete and not leaf.sharding.is_fully_replicated


def check_memory(byte_count: float, what: str) -> None:
    if byte_count > (limit := get_memory_limit()):
        raise OutOfMemoryError(
            f"{what} would take {byte_count / 1e9:,.1f} GB, but the device has {limit / 1e9:,.1f} "
            "GB. Lower num_envs, rollout_steps, epochs, lora.rank or chunk_tokens."
        )


class ReplicatedFunction:
    """A function of replicated arguments under `pmap`, whose axis is `DEVICE_AXIS`.

    With a sharded argument, it runs under `jit` alone, and must not use that axis.
    """

    def __init__(self, function: Callable[..., Any], donate_argnums: tuple[int, ...] = ()) -> None:
        # `jax.pmap` keeps each function that it has run, and its program, for the life of the
        # process. So it gets a weak reference, and the program belongs to a `jit` that is freed.
        self._function, proxy = function, weakref.proxy(function)
        mapped = jax.pmap(lambda _, xs: proxy(*xs), DEVICE_AXIS, in_axes=(0, None), out_axes=None)

        def call(*arguments: Any) -> Any:
            return mapped(np.arange(jax.local_device_count()), arguments)

        call.__name__ = getattr(function, "__name__", "call")  # For profiles.
        options: Any = {
            "donate_argnums": donate_argnums,
            "compiler_options": get_compiler_options() or None,
        }
        # Inside a `jit`, `pmap` would not reach the other hosts.
        self._call: Any = jax.jit(call, **options) if jax.process_count() == 1 else call
        self._sharded_call = None
        if jax.process_count() == 1 < jax.local_device_count():
            sharding = get_replicated_sharding()
            self._sharded_call = jax.jit(lambda *xs: proxy(*xs), out_shardings=sharding, **options)
        self._compilation: Future[jax.stages.Compiled] | None = None

    def precompile(self, *arguments: Any) -> PyTree:
        """Starts to compile in a thread, and returns the outputs' shapes if this call did that."""
        if self._compilation or jax.process_count() > 1:
            return None
        lowered, pool = self._select_call(arguments).lower(*arguments), ThreadPoolExecutor(1)
        self._compilation = pool.submit(_compile_checked, lowered)
        pool.shutdown(wait=False)
        sharding = get_replicated_sharding()
        return jax.tree.map(lambda x: x.update(sharding=sharding), lowered.out_info)

    def wait_for_compilation(self) -> None:
        if self._compilation:
            self._compilation.exception()

    def __call__(self, *arguments: Any) -> Any:
        if self._compilation:
            self._compilation.result()  # `jit` then finds the executable in its own cache.
        return self._select_call(arguments)(*arguments)

    def _select_call(self, arguments: PyTree) -> Any:
        is_sharded = self._sharded_call and any(map(_is_sharded, jax.tree.leaves(arguments)))
        return self._sharded_call if is_sharded else self._call


def _compile_checked(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    compiled = lowered.compile()
    if usage := compiled.memory_analysis():
        sizes = usage.argument_size_in_bytes, usage.temp_size_in_bytes, usage.output_size_in_bytes
        check_memory(sum(sizes) - usage.alias_size_in_bytes, "A step of training")
    return compiled


def map_over_runs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `function(shared, *arguments)` for arguments `[local devices, runs, ...]`."""

    def call_runs(shared: PyTree, arguments: PyTree) -> Any:
        return jax.vmap(functools.partial(function, shared))(*arguments)

    mapped = jax.pmap(call_runs, in_axes=(None, 0))
    return lambda shared, *arguments: mapped(shared, arguments)
