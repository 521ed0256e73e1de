"""The settings that `execution/compute.py` selects for a device."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class ComputeConfig:
    """What depends on the device, and not on the experiment. The defaults are the portable path.

    Attributes:
      precision: of the frozen matrices, the inputs of their products and the saved residuals. The
        residual stream, norms, softmax and the adapters' parameters are always float32.
      bfloat16_as_uint16: store bfloat16 arrays as their bits. XLA's CPU compiler otherwise
        converts a whole stack of layers to float32 to read or write one of them.
      bfloat16_activations: also round the products' results, which halves the memory traffic.
      attention: the implementation of the encoder's attention. `cudnn` needs bfloat16 on a GPU.
      fuse_projections: compute q, k and v in one product, and likewise the gated MLP's inputs.
      rematerialization: what the backward pass recomputes: nothing, all but the products'
        results, or each whole layer.
      scan_layers: compile one layer and loop over it. Otherwise the loop is unrolled.
      executor: whether equal inputs are computed once.
      chunk_tokens: the most input tokens that the model gets at once.
      forward_divisors: each gives a chunk size for forward passes, and a copy of the model in the
        program. Small chunks take what would leave a large one mostly padding.
      gradient_divisors: the same for gradients.
      length_bucket_count: the most narrower widths for short inputs, up to 3. Each is a copy too.
      loss_block_size: the most samples whose loss is computed at once.
      token_block_size: if set, a decoder multiplies only the distinct prefixes of a chunk, in a
        loop over blocks of so many tokens.
      shard_weights: divide the frozen matrices among the devices, instead of the chunks.
    """

    precision: Literal["float32", "bfloat16"] = "float32"
    bfloat16_as_uint16: bool = False
    bfloat16_activations: bool = False
    attention: Literal["xla", "cudnn"] = "xla"
    fuse_projections: bool = False
    rematerialization: Literal["none", "selective", "full"] = "selective"
    scan_layers: bool = True
    executor: Literal["deduplicating", "dense"] = "deduplicating"
    chunk_tokens: int = 1152
    forward_divisors: tuple[int, ...] = (1,)
    gradient_divisors: tuple[int, ...] = (1,)
    length_bucket_count: int = 0
    loss_block_size: int = 512
    token_block_size: int | None = None
    shard_weights: bool = False
