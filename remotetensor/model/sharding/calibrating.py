"""Calibrates shards on an unsharded copy of their model, which streams from the checkpoint.

A pass through the shards themselves would need collectives. It ends early, is repeated and may
fail, each for reasons of one rank's own, and that would hang the others.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from remotetensor.model.calibration.moments import Known


class OnUnsharded(NamedTuple):
    """Stands for `accelerate`'s `calibration`."""

    model: nn.Module
    calibration: Any


def for_shard(known: Known, dtensor: Any, transposed: bool) -> Known:
    """The part of a whole weight's moments that concerns this rank."""
    if known is None:
        return None
    cols = _indices(dtensor, dtensor.dim() - 1 - transposed)
    if isinstance(known, list):
        each = (known[expert] for expert in _indices(dtensor, 0).tolist())
        return [None if x is None else x[cols] for x in each]
    return known[cols] if known.dim() == 1 else known[cols[:, None], cols]


def _indices(dtensor: Any, dim: int) -> Tensor:
    """Those along one dimension that this rank holds."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    line = torch.arange(dtensor.size(dim), device="cpu")
    line = line.view([-1 if other == dim else 1 for other in range(dtensor.dim())])
    along = [
        x if hasattr(x, "dim") and x.dim % dtensor.dim() == dim else Replicate()
        for x in dtensor.placements
    ]
    cut = distribute_tensor(line, dtensor.device_mesh, along, src_data_rank=None)
    return cut.to_local().flatten()
