"""Rotary position embeddings (Su et al., 2021), with their variants for longer contexts."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class Rope(NamedTuple):
    """The radians per position of each pair of features, and a factor for queries and keys.

    Past `max_length`, the variant would change its frequencies, which is not implemented.
    """

    frequencies: tuple[float, ...]
    gain: float = 1.0
    max_length: float = math.inf

    def compute_rotations(self, positions: Array) -> Array:
        """Returns `[2, *positions.shape, head_size / 2]` the cosines and the sines."""
        angles = positions[..., None] * np.array(self.frequencies, np.float32)
        return self.gain * jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def rotate_features(x: Array, rotations: Array) -> Array:
    """Rotates feature i of `x` `[tokens, heads, head_size]` with feature i + head_size / 2."""
    (cos, sin), (first, second) = rotations[:, :, None], jnp.split(x, 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x.dtype)


def build_rope(values: Mapping[str, Any], head_size: int, context_length: int) -> Rope:
    """`values` are the `rope_parameters` of `config.json`."""
    if values.get("partial_rotary_factor", 1) != 1:
        raise ValueError("partial_rotary_factor is not supported")
    theta, indices = values["rope_theta"], np.arange(head_size // 2)
    frequencies = float(theta) ** (-2 * indices / head_size)
    original_length = values.get("original_max_position_embeddings", context_length)
    factor = values.get("factor") or context_length / original_length
    turns = original_length * frequencies / (2 * math.pi)  # Within the original context.

    def interpolate(share: Any) -> tuple[float, ...]:
        """Divides the frequencies by `factor`, each to its `share` from 0 to 1."""
        return tuple((frequencies * (1 - np.clip(share, 0, 1) * (1 - 1 / factor))).tolist())

    match rope_type := values.get("rope_type", values.get("type", "default")):
        case "default" | "linear":
            return Rope(interpolate(rope_type == "linear"))
        case "dynamic":
            return Rope(interpolate(0), max_length=context_length)
        case "llama3":
            low, high = values["low_freq_factor"], values["high_freq_factor"]
            return Rope(interpolate((high - turns) / (high - low)))
        case "yarn":
            limits = np.array([values.get("beta_fast") or 32, values.get("beta_slow") or 1])
            first, last = head_size / 2 * np.log(turns[0] / limits) / math.log(theta)
            if values.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_size - 1)
            scales = values.get("mscale"), values.get("mscale_all_dim")
            gains = 1 + 0.1 * np.array(scales if all(scales) else (1, 0)) * max(math.log(factor), 0)
            gain = values.get("attention_factor") or float(gains[0] / gains[1])
            return Rope(interpolate((indices - first) / (last - first or 1e-3)), gain)
        case "longrope":
            gain = math.sqrt(1 + max(math.log(factor), 0) / math.log(original_length))
            scaled = tuple((frequencies / values["short_factor"]).tolist())
            return Rope(scaled, values.get("attention_factor") or gain, original_length)
    raise ValueError(f"rope_type={rope_type!r} is not supported")
