"""Counts the multiply-adds of a call that falls back."""

import re
from typing import Any

import torch

from remotetensor.calls import Function, name_of
from remotetensor.torch_internals import tree_map_only

_PRODUCTS = re.compile(r"linear|matmul|mm$|conv(\d|_|olution)|attention|einsum|dot$|lstm|gru|^rnn")


def multiply_adds(function: Function, args: Any, kwargs: dict[str, Any]) -> int:
    """By torch's own count, on a rehearsal without data. Zero if torch cannot rehearse the call."""
    if not _PRODUCTS.search(name_of(function)):
        return 0
    from torch.utils.flop_counter import FlopCounterMode  # It takes a second to import.

    try:
        args, kwargs = tree_map_only(torch.Tensor, _without_data, (args, kwargs))
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            function(*args, **kwargs)
    except RuntimeError:
        return 0
    return int(counter.get_total_flops()) // 2


def _without_data(tensor: torch.Tensor) -> torch.Tensor:
    # Integers here are sizes, such as a packed sequence's.
    return torch.empty_like(tensor, device="meta") if tensor.dtype != torch.int64 else tensor
