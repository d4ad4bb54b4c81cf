"""Counts the arithmetic in a plain torch call."""

from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def count_flops(call: Callable[[], object]) -> int:
    """FLOPs in matmuls, convolutions and attention, masked positions included.

    The counter scores torch's fused CPU kernels (attention, encoder layer, LSTM) as zero, so they
    are switched off for the count.
    """
    fast_path_was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            sdpa_kernel(SDPBackend.MATH),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
            FlopCounterMode(display=False) as counter,
        ):
            call()
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path_was_enabled)
    return int(counter.get_total_flops())
