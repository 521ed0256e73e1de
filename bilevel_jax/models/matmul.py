"""Products with frozen matrices, and the residuals that their backward pass saves.

This is the only module that knows how `ComputeConfig` stores numbers.
"""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from bilevel_jax.compute_config import ComputeConfig

RESIDUAL = "residual"
REMATERIALIZATION_POLICIES = {
    "none": jax.checkpoint_policies.everything_saveable,
    "selective": jax.checkpoint_policies.save_only_these_names(RESIDUAL),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def get_activation_dtype(compute: ComputeConfig) -> Any:
    return jnp.bfloat16 if compute.bfloat16_activations else jnp.float32


def to_storage[Matrix: (np.ndarray, Array)](matrix: Matrix, compute: ComputeConfig) -> Matrix:
    """Converts a frozen matrix or a residual to the type that it is stored in."""
    if compute.precision == "float32":
        return matrix.astype(np.float32, copy=False)
    rounded = matrix.astype(jnp.bfloat16, copy=False)
    return rounded.view(np.uint16) if compute.bfloat16_as_uint16 else rounded


def from_storage(matrix: Array) -> Array:
    """Returns a stored matrix, or a part of one, as floats."""
    return matrix.view(jnp.bfloat16) if matrix.dtype == jnp.uint16 else matrix


def to_compact_storage(matrix: np.ndarray, compute: ComputeConfig) -> np.ndarray:
    """Like `to_storage`, but a matrix that is published in bfloat16 stays so, which is exact."""
    is_narrow = matrix.dtype == jnp.bfloat16
    return to_storage(
        matrix, dataclasses.replace(compute, precision="bfloat16") if is_narrow else compute
    )


def widen_matrix(matrix: Array, compute: ComputeConfig) -> Array:
    """Converts a matrix of `to_compact_storage` to the precision of its products."""
    return from_storage(matrix).astype(jnp.float32) if compute.precision == "float32" else matrix


def get_matrix(module: nn.Module, name: str, compute: ComputeConfig, *shape: int) -> Array:
    """Returns a frozen matrix of `module`, as it is stored."""

    def init_matrix(key: Array) -> Array:
        return to_storage(jax.random.normal(key, shape) * shape[1] ** -0.5, compute)

    # `param` alone would trace `init_matrix` on every call, to check the shape.
    if module.has_variable("params", name):
        return module.get_variable("params", name)
    return module.param(name, init_matrix)


def _multiply_rows(subscripts: str, x: Array, matrix: Array, dtype: Any) -> Array:
    matrix = from_storage(matrix)
    rows = x.reshape(-1, x.shape[-1]).astype(matrix.dtype)
    y = jnp.einsum(subscripts, rows, matrix, preferred_element_type=dtype)
    return y.reshape(*x.shape[:-1], -1)


# JAX's own derivative would multiply a float32 cotangent, and so at float32's speed.
@jax.custom_vjp
def frozen_matmul(x: Array, matrix: Array) -> Array:
    """Returns `x @ matrix.T` in `x`'s dtype, computed in that of `matrix`, which is frozen."""
    return _multiply_rows("ni,oi->no", x, matrix, x.dtype)


def multiply_cotangent(matrix: Array, cotangent: Array) -> Array:
    return _multiply_rows("no,oi->ni", cotangent, matrix, cotangent.dtype)


frozen_matmul.defvjp(
    lambda x, matrix: (frozen_matmul(x, matrix), matrix),
    lambda matrix, cotangent: (multiply_cotangent(matrix, cotangent), None),
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def save_residual(x: Array, compute: ComputeConfig) -> Array:
    """Marks `x` as saved for the backward pass, at the precision of `compute`."""
    return from_storage(checkpoint_name(to_storage(x, compute), RESIDUAL)).astype(x.dtype)


save_residual.defjvp(lambda compute, x, tangents: (save_residual.fun(*x, compute), tangents[0]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def softmax_with_residual(scores: Array, compute: ComputeConfig) -> Array:
    """A softmax whose derivative needs only its result, which is saved."""
    return save_residual(jax.nn.softmax(scores), compute)


@softmax_with_residual.defjvp
def _softmax_jvp(
    compute: ComputeConfig, scores: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    weights, (tangent,) = save_residual.fun(jax.nn.softmax(*scores), compute), tangents
    return weights, weights * (tangent - jnp.sum(weights * tangent, axis=-1, keepdims=True))
