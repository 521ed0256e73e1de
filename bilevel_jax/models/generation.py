"""Greedy decoding of a batch, with a cache of keys and values."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bilevel_jax.models.candidates import build_tree, repeat_tree
from bilevel_jax.models.decoder import Decoder
from bilevel_jax.models.decoder_layers import Transformer
from bilevel_jax.models.matmul import frozen_matmul, widen_matrix
from bilevel_jax.models.packing import NoPacking
from bilevel_jax.types import PAD_TOKEN, Params


@functools.partial(jax.jit, static_argnames=("decoder", "max_tokens"))
def generate_tokens(
    decoder: Decoder, base_params: Params, prompts: Array, stop_tokens: Array, max_tokens: int
) -> Array:
    """Returns `[B, max_tokens]` the continuations of `prompts` `[B, L]`, up to a stop token.

    Both have `PAD_TOKEN` at the end. The stop token is not returned.
    """
    (row_count, width), is_token = prompts.shape, prompts != PAD_TOKEN
    roots = repeat_tree(build_tree(["root"], [[0]]), row_count)
    states, head, cache = decoder.run_tree(base_params, None, prompts, roots)
    head, steps = widen_matrix(head, decoder.compute), jnp.arange(max_tokens)
    cache = jax.tree.map(lambda x: jnp.pad(x, [(0, 0)] * 3 + [(0, max_tokens), (0, 0)]), cache)
    new_positions = is_token.sum(axis=1, keepdims=True) + steps
    positions = jnp.hstack([jnp.tile(jnp.arange(width), (row_count, 1)), new_positions])

    def select_tokens(states: Array, previous: Array) -> Array:
        tokens = frozen_matmul(states, head).argmax(axis=-1)
        return jnp.where((previous == PAD_TOKEN) | jnp.isin(tokens, stop_tokens), PAD_TOKEN, tokens)

    def is_running(carry: Any) -> Array:
        step, outputs, _ = carry
        return (step < max_tokens - 1) & jnp.any(outputs[:, step] != PAD_TOKEN)

    def decode(carry: Any) -> Any:
        step, outputs, cache = carry
        tokens, is_earlier = outputs[:, step, None], jnp.append(steps < step, True)
        mask = jnp.hstack([is_token, jnp.tile(is_earlier, (row_count, 1))])[:, None]
        arguments = tokens, new_positions[:, step, None], mask, NoPacking(tokens), cache, positions
        results: Any = Transformer(decoder).apply({"params": base_params}, *arguments)
        insert = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=3)
        cache = jax.tree.map(lambda old, new: insert(old, new, width + step), cache, results[2])
        return step + 1, outputs.at[:, step + 1].set(select_tokens(results[0], tokens[:, 0])), cache

    outputs = jnp.full((row_count, max_tokens), PAD_TOKEN)
    outputs = outputs.at[:, 0].set(select_tokens(states[:, 0], prompts[:, 0]))
    return jax.lax.while_loop(is_running, decode, (jnp.int32(0), outputs, cache))[1]
