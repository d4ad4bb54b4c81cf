"""`accelerate(compile=True)`: puts graphs behind a model's `forward`, and takes them away."""

import contextlib
import gc
import weakref
from collections.abc import Iterator

import torch
from torch import nn

from remotetensor.backend import device_of
from remotetensor.core.growing import settle
from remotetensor.graph.frontends.tracer import thread
from remotetensor.model.captured_forward import CapturedForward, Shared, wrap, wrap_inside
from remotetensor.model.components import components_of
from remotetensor.model.parameters import attribute_tensors, named_tensors, require_module
from remotetensor.model.transaction import Transaction
from remotetensor.weights.offloaded.offloaded_weight import OffloadedWeight

# A collection takes about as long as loading this many weights.
_WORTH_COLLECTING = 1 << 22

_large_models = weakref.WeakSet[Shared]()


def captured_forwards(model: nn.Module) -> dict[str, CapturedForward]:
    forwards = ((name, CapturedForward.of(module)) for name, module in model.named_modules())
    return {name: forward for name, forward in forwards if forward}


def why_not_capturable(model: nn.Module) -> str | None:
    if isinstance(model, torch.jit.ScriptModule):
        return "it is TorchScript"
    if any(isinstance(x, OffloadedWeight) for x in model.parameters()):
        return "its weights are offloaded, and streaming them takes the time"
    placed = (x for x in model.parameters() if not nn.parameter.is_lazy(x))
    return next(filter(None, (device_of(x).supports_graphs().reason for x in placed)), None)


@contextlib.contextmanager
def paused(model: nn.Module) -> Iterator[None]:
    """For a change to a model. Calls run eagerly, and memory that graphs held is free for it."""
    require_module(model)
    for shared in {forward.shared for forward in captured_forwards(model).values()}:
        shared.freezer.thaw()
    for *_, tensor in (*named_tensors(model), *attribute_tensors(model)):
        settle(tensor)  # A module may keep a cache of its own.
    if _large_models:  # A captured model refers to itself, so one that was dropped lingers.
        gc.collect()
    passed_through = thread.passes_through
    try:
        thread.passes_through = True
        yield
    finally:
        thread.passes_through = passed_through


def start_afresh(transaction: Transaction, freeze: bool | None) -> None:
    """Once all else is committed. With None, it captures what was captured, and as that was."""
    model = transaction.model
    roots = [] if freeze is None else [(x, freeze) for x in components_of(model).values()]
    for forward in captured_forwards(model).values() if freeze is None else ():
        if forward.is_root:
            roots.append((forward.module, forward.shared.freezer.is_on))
    for root in roots:
        transaction.on_commit.callback(_install, *root)


def _install(model: nn.Module, freeze: bool) -> None:
    remove(model)
    if why_not_capturable(model):
        return
    shared = Shared(freeze)
    wrap(model, shared, is_root=True)
    wrap_inside(model, shared)
    sizes = (x.numel() for x in model.parameters() if not nn.parameter.is_lazy(x))
    if sum(sizes) >= _WORTH_COLLECTING:
        _large_models.add(shared)


def remove(model: nn.Module) -> None:
    for forward in captured_forwards(model).values():
        forward.detach()
        forward.shared.freezer.thaw()
