"""Decides which of a model's weights are offloaded, and replaces them."""

import dataclasses
from pathlib import Path

from torch import Tensor, nn

from remotetensor.backend import Device, device_of
from remotetensor.backend.cpu.host_memory import held_memory
from remotetensor.core import storage
from remotetensor.core.tensor import wrap
from remotetensor.model import parameters
from remotetensor.model.components import components_of
from remotetensor.model.offload_plan import Item, least_budget, plan
from remotetensor.model.parameters import Ties, is_trainable, wrapped_weights
from remotetensor.model.transaction import Transaction
from remotetensor.weights.base import WrappedWeight, parts_of
from remotetensor.weights.layout import Layout
from remotetensor.weights.offloaded.offloaded_weight import OffloadedWeight
from remotetensor.weights.offloaded.streamer import Streamer

# The share of a device's free memory that is left to activations, unless `max_memory` says.
_ACTIVATIONS = 0.25
_ALIGNMENT = 64


def streamer_of(model: nn.Module) -> Streamer | None:
    offloaded = (w for w in wrapped_weights(model) if isinstance(w, OffloadedWeight))
    return next((weight.streamer for weight in offloaded), None)


def arrange_weights(
    transaction: Transaction, device: Device, max_memory: int | None, folder: Path | None
) -> None:
    """Offloads what does not fit the device, and reads in the offloaded weights that now do.

    Those are left on the host.
    """
    model = transaction.model
    earlier = streamer_of(model)
    if earlier:
        earlier.drop_prefetched()
    ties = parameters.ties_in(model)
    items = _items(model, ties)
    budget = _budget(items, ties, device, max_memory)
    streamed, window = plan(items, budget, device.name, prefetch=not device.is_host)
    streamer = Streamer(device, max_memory, folder)
    streamer.window, streamer.names = window, frozenset(ties)
    if streamed or max_memory is not None:
        unused = (max_memory or 0) - sum(item.size for item in items)
        transaction.widening.overflow = _Overflow(streamer, 0 if streamed else unused)

    replacements = []
    for name, tensors in ties.items():
        if name in streamed:
            new = _offloaded(tensors[0], streamer)
        elif isinstance(tensors[0], OffloadedWeight):
            new = _read_in(tensors[0], device)
        else:
            continue
        parameters.set_trainable(new, any(map(is_trainable, tensors)))
        replacements += [(tensor, new) for tensor in tensors]
    transaction.replace(replacements)


@dataclasses.dataclass
class _Overflow:
    streamer: Streamer
    unused: int
    """The bytes of the budget that nothing uses."""

    def __call__(self, weight: Tensor, wider: Tensor) -> Tensor | None:
        if device_of(weight) != self.streamer.device:
            return None
        if (growth := _size(wider) - _size(weight)) <= max(self.unused, 0):
            self.unused -= growth
            return None
        # Floats may be the user's own tensor.
        own = wider if isinstance(wider, WrappedWeight) else wider.clone()
        return OffloadedWeight.of(own, self.streamer)


def _read_in(weight: OffloadedWeight, device: Device) -> Tensor:
    if weight.format or not (device.is_host and device_of(weight).is_host):
        return weight.on_host()
    # Straight into the device's memory: there may be no room for a copy on the way.
    with weight.streamer.lock:
        return wrap(weight.on_device().detach())


def _offloaded(weight: Tensor, streamer: Streamer) -> Tensor:
    """Bytes that already wait where the streamer would put them, or in a checkpoint, stay there."""
    if isinstance(weight, OffloadedWeight):
        source, earlier = weight.stored.source, weight.streamer
        is_reachable = source.file is not None or earlier.device == streamer.device
        if source.is_checkpoint or (is_reachable and earlier.folder == streamer.folder):
            return weight.over(weight.stored, Layout.of(weight), weight.stored_as, streamer)
    return OffloadedWeight.of(weight, streamer)


def _size(tensor: Tensor) -> int:
    parts = sum(map(storage.span_bytes, parts_of(tensor)))
    size = tensor.stored.size if isinstance(tensor, OffloadedWeight) else parts
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _items(model: nn.Module, ties: Ties) -> list[Item]:
    entangled = parameters.overlapping(model, ties)
    trained = parameters.being_trained(model, is_trainable)
    streamers = ((part, streamer_of(part)) for part in components_of(model).values())
    planned = {id(x): found for part, found in streamers if found for x in part.parameters()}

    def may_stream(name: str, tensor: Tensor) -> bool:
        earlier = planned.get(id(tensor))
        # Such as an adapter.
        is_added = earlier and name not in earlier.names and not isinstance(tensor, OffloadedWeight)
        return (
            isinstance(tensor, nn.Parameter)
            and tensor.dim() >= 2
            and tensor.numel() > 0
            and name not in entangled
            and id(tensor) not in trained
            and not (tensor.requires_grad and is_added)
        )

    return [
        Item(name, _size(tensors[0]), not all(may_stream(name, tensor) for tensor in tensors))
        for name, tensors in ties.items()
    ]


def _budget(items: list[Item], ties: Ties, device: Device, max_memory: int | None) -> int:
    present = [x for x in items if set(map(device_of, parts_of(ties[x.name][0]))) == {device}]
    there = sum(item.size for item in present)
    free = device.free_memory() + there
    if device.is_host:
        # Weights that are mapped from a file are not in memory yet, and may not fit it.
        movable = sum(item.size for item in present if not item.must_stay)
        free -= max(movable - (held_memory() or movable), 0)
        if sum(item.size for item in items) == there <= min(free, max_memory or free):
            return there  # A model that is in memory already stays there.
    if max_memory is not None and max_memory <= free:
        return max_memory
    return max(int(free * (1 - _ACTIVATIONS)), min(least_budget(items), free), 0)
