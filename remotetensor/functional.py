"""Operations that torch lacks, composed of native ones. They take plain tensors too."""

import torch


def grn(x: torch.Tensor, bias: float = 1e-12) -> torch.Tensor:
    """Global response normalization: `x / sqrt(sum(x * x, dim=1, keepdim=True) + bias)`."""
    return x / ((x * x).sum(dim=1, keepdim=True) + bias).sqrt()


def normalize_sum(x: torch.Tensor, dim: int | tuple[int, ...]) -> torch.Tensor:
    """Scales `x` so that it sums to one along `dim`."""
    return x / x.sum(dim, keepdim=True)
