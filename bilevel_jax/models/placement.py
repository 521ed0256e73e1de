"""Puts a model's frozen weights on one device, or divides them among all local devices."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from flax import traverse_util
from jax import Array

from bilevel_jax.models.backbone import Backbone
from bilevel_jax.types import DEVICE_AXIS, Params

LOADING_THREADS = 4
MAX_PARALLEL_ELEMENTS = 2**27  # A larger leaf is loaded alone, to cap the memory of its copies.


def get_weight_sharding(shape: tuple[int, ...], is_matrix: bool) -> jax.NamedSharding:
    """Divides a matrix by its rows or else its columns, if the device count divides them."""
    mesh = jax.sharding.Mesh(jax.local_devices(), DEVICE_AXIS)
    axes = [len(shape) - n for n in (2, 1) if is_matrix and shape[-n] % mesh.size == 0]
    return jax.NamedSharding(mesh, jax.P(*[None] * axes[0], DEVICE_AXIS) if axes else jax.P())


def get_param_shapes(backbone: Backbone) -> dict[tuple[str, ...], jax.ShapeDtypeStruct]:
    """Returns each leaf's shape and dtype, by its path, and with `shard_weights` its sharding."""
    shapes = traverse_util.flatten_dict(jax.eval_shape(backbone.init_params, jax.random.key(0)))
    if not backbone.compute.shard_weights:
        return shapes
    return {
        path: like.update(
            sharding=get_weight_sharding(like.shape, path[-1] in ("weight", "embedding", "head"))
        )
        for path, like in shapes.items()
    }


def load_leaves(
    backbone: Backbone, load_leaf: Callable[[tuple[str, ...], tuple[int, ...]], np.ndarray]
) -> Params:
    """Returns the params whose leaves `load_leaf(path, shape)` reads. No device gets them all."""
    shapes = get_param_shapes(backbone)

    def place_leaf(path: tuple[str, ...]) -> Array:
        array = load_leaf(path, shapes[path].shape)
        sharding = shapes[path].sharding if backbone.compute.shard_weights else None
        return jax.device_put(array, sharding).block_until_ready()

    is_small = max(like.size for like in shapes.values()) <= MAX_PARALLEL_ELEMENTS
    with ThreadPoolExecutor(LOADING_THREADS if is_small else 1) as pool:
        arrays = pool.map(place_leaf, shapes)
        return traverse_util.unflatten_dict(dict(zip(shapes, arrays, strict=True)))
