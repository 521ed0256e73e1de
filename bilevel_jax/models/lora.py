"""LoRA (Hu et al., 2021) as a parameter tree apart from the frozen base."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import struct, traverse_util
from jax import Array

from bilevel_jax.errors import BilevelError
from bilevel_jax.types import Params


class Adapter(struct.PyTreeNode):
    """Adds `scale * b @ a` to some of the base's matrices.

    Attributes:
      factors: nested like the base, with `a` `[layers, rank, in]` and `b` `[layers, out, rank]`
        instead of each adapted `weight`.
      scale: alpha / rank.
    """

    factors: Params
    scale: float = struct.field(pytree_node=False)

    def get_scaled_factors(self) -> Params:
        """Returns the factors with the scale folded into `b`."""
        return traverse_util.path_aware_map(
            lambda path, factor: factor * self.scale if path[-1] == "b" else factor, self.factors
        )


def init_adapter(
    key: Array, base_params: Params, rank: int, alpha: float, targets: Sequence[str]
) -> Adapter:
    """Returns an adapter with no effect yet, on each matrix named in `targets`, in every layer.

    As in PEFT, `a` is uniform within 1 / sqrt(in) and `b` is zero.
    """
    weights = traverse_util.flatten_dict(base_params)
    matrices = sorted(path[:-1] for path in weights if path[-1] == "weight")
    names = sorted({path[-1] for path in matrices})
    if unknown := [target for target in targets if target not in names]:
        raise BilevelError(
            f"This model has no matrix {unknown[0]!r} to adapt. LoRA targets: {', '.join(names)}."
        )
    factors = {}
    for index, path in enumerate(matrices):
        if path[-1] in targets:
            layer_count, output_size, input_size = weights[*path, "weight"].shape
            uniform = jax.random.uniform(
                jax.random.fold_in(key, index), (layer_count, rank, input_size)
            )
            factors[*path, "a"] = (2 * uniform - 1) * input_size**-0.5
            factors[*path, "b"] = jnp.zeros((layer_count, output_size, rank))
    return Adapter(traverse_util.unflatten_dict(factors), alpha / rank)
