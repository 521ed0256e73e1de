"""Measures the devices' peak FLOP/s, on nothing but large products."""

import jax
import jax.numpy as jnp
from jax import Array

from bilevel_jax.benchmarks.timing import time_call
from bilevel_jax.compute_config import ComputeConfig
from bilevel_jax.execution.compute import is_accelerator
from bilevel_jax.execution.parallel import ReplicatedFunction, replicate
from bilevel_jax.models.matmul import frozen_matmul, get_activation_dtype, to_storage
from bilevel_jax.types import DEVICE_AXIS

# Rows and matrix sizes. The first suits a CPU's caches, and the last fills an accelerator.
CPU_SHAPES, ACCELERATOR_SHAPES = ((2048, 512), (2048, 1024)), ((8192, 8192),)
PRODUCT_COUNT = 16


def measure_peak_flops(compute: ComputeConfig) -> float:
    """Returns the FLOP/s of all devices together: the best of a few shapes."""

    @ReplicatedFunction
    def multiply(x: Array, matrix: Array) -> Array:
        x += jax.lax.axis_index(DEVICE_AXIS)  # So that no device can leave the work to another.
        x = jax.lax.fori_loop(0, PRODUCT_COUNT, lambda _, x: frozen_matmul(x, matrix), x)
        return jax.lax.psum(x[0], DEVICE_AXIS)

    def measure_shape(row_count: int, size: int) -> float:
        matrix = to_storage(jax.random.normal(jax.random.key(0), (size, size)) / size**0.5, compute)
        x = jnp.resize(jax.random.normal(jax.random.key(1), (size, size)), (row_count, size))
        arguments = replicate((x.astype(get_activation_dtype(compute)), matrix))
        seconds = time_call(lambda: multiply(*arguments)).seconds
        return 2 * PRODUCT_COUNT * row_count * size**2 * jax.device_count() / seconds

    return max(
        measure_shape(*shape) for shape in (ACCELERATOR_SHAPES if is_accelerator() else CPU_SHAPES)
    )
