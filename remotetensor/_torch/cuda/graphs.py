"""What graphs need of a real GPU's runtime."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.lookup import needed_for

_GRAPHS = "Graphs on a GPU"


@needed_for(_GRAPHS)
def kernel_settings() -> tuple[Any, ...]:
    """Those by which torch chooses a GPU's kernels, and their precision."""
    state = torch._C
    # The older getters of TF32 raise once a program has used the newer setters.
    precision = state._get_fp32_precision_getter
    return (
        torch.get_default_dtype(),
        *(precision("cuda", "matmul"), precision("cuda", "conv"), precision("cuda", "rnn")),
        state._get_cublas_allow_fp16_reduced_precision_reduction(),
        state._get_cublas_allow_bf16_reduced_precision_reduction(),
        state._get_cublas_allow_fp16_accumulation(),
        state._get_blas_preferred_backend(),
        *(state._get_cudnn_enabled(), state._get_cudnn_benchmark()),
        *(state._get_cudnn_deterministic(), state._get_deterministic_algorithms()),
        *(state._get_flash_sdp_enabled(), state._get_mem_efficient_sdp_enabled()),
        *(state._get_math_sdp_enabled(), state._get_cudnn_sdp_enabled()),
        state._get_math_sdp_allow_fp16_bf16_reduction(),
        *state._get_sdp_priority_order(),
    )


@needed_for(_GRAPHS)
def abandon_pool(index: int, pool: Any) -> None:
    """Undoes what `capture_begin` did to the allocator."""
    with contextlib.suppress(RuntimeError):  # Newer versions have done this much.
        torch._C._cuda_endAllocateToPool(index, pool)
    torch._C._cuda_releasePool(index, pool)


@needed_for(_GRAPHS)
def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None
) -> Tensor:
    return torch._scaled_dot_product_flash_attention(
        query, key, value, 0.0, is_causal, scale=scale
    )[0]
