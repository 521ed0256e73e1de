"""As a script, it trains with a sharded model, and prints how much of the weights a device has."""

import json
import math
import sys

import jax

import bilevel_jax
from bilevel_jax import ComputeConfig, Config
from bilevel_jax.models.decoder import Decoder
from bilevel_jax.models.placement import get_param_shapes

LLAMA_7B = {"model_type": "llama", "vocab_size": 32_000, "hidden_size": 4096}
LLAMA_7B |= {"intermediate_size": 11_008, "num_hidden_layers": 32, "num_attention_heads": 32}


def train(model_directory, out, shard_model):
    """Returns the config."""
    config = Config(
        env_options={"map": "SFF/FHG", "time_limit": 6},
        method="gflan",
        model=model_directory,
        iterations=2,
        eval_episodes=20,
        precision="float32",
        shard_model=shard_model,
    )
    bilevel_jax.train(config, out, quiet=True)
    return config


def count_device_bytes(leaves):
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


if __name__ == "__main__":
    leaves = jax.tree.leaves(bilevel_jax.build_algorithm(train(*sys.argv[1:], True))[1])
    compute = ComputeConfig(precision="bfloat16", shard_weights=True)
    shapes = get_param_shapes(Decoder.from_config(LLAMA_7B).with_compute(compute))
    counts = {
        "loaded_share": count_device_bytes(leaves) / sum(leaf.nbytes for leaf in leaves),
        "llama_7b_bytes": count_device_bytes(shapes.values()),
    }
    print(json.dumps(counts))
