"""Selects the `ComputeConfig` for a device and a model. Nothing else inspects the hardware."""

import os
import re
from pathlib import Path

import jax

from bilevel_jax.compute_config import ComputeConfig
from bilevel_jax.models.backbone import Backbone
from bilevel_jax.models.placement import get_param_shapes

CPU_CHUNK_TOKENS, MAX_CHUNK_TOKENS, MIN_CHUNK_TOKENS = 1152, 32_768, 1024
ACCELERATOR_NUM_ENVS, SMALL_BATCH_SIZE = 256, 256
TOKEN_BLOCK_SIZE = 64
RESIDUAL_MEMORY_SHARE = 0.25  # Of an accelerator's free memory.


def is_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def has_fast_bfloat16() -> bool:
    """Returns whether the device multiplies in bfloat16. Emulation is slower than float32."""
    if is_accelerator():  # Every TPU does, and NVIDIA's GPUs since capability 8.
        capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
        return not re.fullmatch(r"[1-7]\.\d", capability)
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()


def get_compiler_options() -> dict[str, bool]:
    """On a GPU, products go to cuBLAS: XLA would compile and time Triton kernels for each shape."""
    return {"xla_gpu_enable_triton_gemm": False} if jax.default_backend() == "gpu" else {}


def get_memory_limit() -> int:
    """Returns the bytes that the first device can allocate; for a CPU, the physical memory."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit") or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def select_compute_config(
    backbone: Backbone,
    precision: str = "auto",
    chunk_tokens: int | None = None,
    has_few_inputs: bool = False,
    batch_size: int = 0,
    shard_weights: bool = False,
) -> ComputeConfig:
    """Returns the fastest known settings for the default device.

    With few possible inputs, a large chunk would seldom fill, and its copy of the model is left out
    of the programs. That shortens compiling.
    """
    bfloat16 = precision == "bfloat16" or (precision == "auto" and has_fast_bfloat16())
    length_bucket_count = 0 if has_few_inputs else 2
    if not is_accelerator():
        return ComputeConfig(  # Packed tokens have no padding, so they need no length buckets.
            length_bucket_count=0 if backbone.shares_prefixes else length_bucket_count,
            token_block_size=TOKEN_BLOCK_SIZE if backbone.shares_prefixes else None,
            shard_weights=shard_weights,
            precision="bfloat16" if bfloat16 else "float32",
            bfloat16_as_uint16=True,
            chunk_tokens=chunk_tokens or CPU_CHUNK_TOKENS,
            forward_divisors=(6,) if has_few_inputs else (2, 8),
            gradient_divisors=(4,) if has_few_inputs and batch_size <= SMALL_BATCH_SIZE else (1, 6),
        )
    element_size = 2 if bfloat16 else 4
    weight_bytes = element_size * sum(x.size for x in get_param_shapes(backbone).values())
    free_bytes = get_memory_limit() - weight_bytes / (
        jax.local_device_count() if shard_weights else 1
    )
    capacity = int(RESIDUAL_MEMORY_SHARE * free_bytes / element_size / backbone.count_residuals())
    return ComputeConfig(
        precision="bfloat16" if bfloat16 else "float32",
        bfloat16_activations=bfloat16,
        fuse_projections=True,
        rematerialization="selective" if capacity >= MIN_CHUNK_TOKENS else "full",
        chunk_tokens=chunk_tokens or min(MAX_CHUNK_TOKENS, max(capacity, MIN_CHUNK_TOKENS)),
        length_bucket_count=length_bucket_count,
        loss_block_size=2**16,
        shard_weights=shard_weights,
    )
