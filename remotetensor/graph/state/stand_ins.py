"""Classes that a module has only while it is traced.

Some of torch's modules take another path for a tracer, with other results. A stand-in gives the
usual results on any tensors, so other threads may call the module meanwhile.
"""

import contextlib
from collections.abc import Callable
from types import FrameType

import torch

from remotetensor.graph.state.snapshot import Snapshot

finders: list[Callable[[type], type]] = []
"""Each gives the stand-in for a class, or that class."""

MODULE_CALL = torch.nn.Module.__call__.__code__


def put_in(frame: FrameType, snapshot: Snapshot, until: contextlib.ExitStack) -> None:
    """For a frame of `MODULE_CALL`, which has yet to look up `forward`."""
    module = frame.f_locals["self"]
    for find in finders:
        if (stand_in := find(type(module))) is not type(module):
            snapshot.include(stand_in)
            until.callback(object.__setattr__, module, "__class__", type(module))
            object.__setattr__(module, "__class__", stand_in)
