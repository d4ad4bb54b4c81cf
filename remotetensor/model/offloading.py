"""Decides which of a model's weights are offloaded, and replaces them."""

import dataclasses
from pathlib import Path

from torch import Tensor, nn

from remotetensor._torch import inference_mode
from remotetensor.backend import Device, device_of
from remotetensor.backend.cpu.host_memory import held_memory
from remotetensor.core import storage
from remotetensor.core.tensor import wrap
from remotetensor.model.offload_plan import Item, least_budget, plan
from remotetensor.model.state_dict import is_trainable, set_trainable, wrapped_weights
from remotetensor.model.tensors import Ties, is_partly_frozen, overlapping, ties_in
from remotetensor.model.transaction import Transaction
from remotetensor.weights import Layout, WrappedWeight
from remotetensor.weights.offloaded.files import SpillFile
from remotetensor.weights.offloaded.offloaded_weight import OffloadedWeight
from remotetensor.weights.offloaded.sources import InFile
from remotetensor.weights.offloaded.streamer import Streamer
from remotetensor.weights.quantized import QuantizedWeight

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
    ties = ties_in(model)
    items = _items(model, ties, earlier)
    budget = _budget(items, ties, device, max_memory)
    chosen = plan(items, budget, device.name, prefetch=not device.is_host)
    streamer = Streamer(device, max_memory, folder)
    streamer.window, streamer.names = chosen.window, frozenset(ties)
    transaction.on_failure.callback(streamer.remove_files)
    if chosen.streamed or max_memory is not None:
        spare = (max_memory or 0) - sum(item.size for item in items)
        transaction.widening.overflow = _Overflow(streamer, 0 if chosen.streamed else spare)

    replacements = []
    for name, tensors in ties.items():
        if name in chosen.streamed:
            new = _offloaded(tensors[0], streamer)
        elif isinstance(tensors[0], OffloadedWeight):
            new = _read_in(tensors[0], device)
        else:
            continue
        set_trainable(new, any(map(is_trainable, tensors)))
        replacements += [(tensor, new) for tensor in tensors]
    transaction.replace(replacements)


@dataclasses.dataclass
class _Overflow:
    streamer: Streamer
    spare: int
    """The bytes of the budget that nothing uses."""

    def __call__(self, weight: Tensor, wider: Tensor) -> Tensor | None:
        if device_of(weight) != self.streamer.device:
            return None
        if (growth := _size(wider) - _size(weight)) <= max(self.spare, 0):
            self.spare -= growth
            return None
        # Floats may be the user's own tensor.
        own = wider if isinstance(wider, QuantizedWeight) else wider.clone()
        return OffloadedWeight.of(own, self.streamer)


def _read_in(weight: OffloadedWeight, device: Device) -> Tensor:
    if weight.packing or not (device.is_host and device_of(weight).is_host):
        return weight.on_host()
    # Straight into the device's memory: there may be no room for a copy on the way.
    with weight.streamer.lock, inference_mode(False):
        return wrap(weight.on_device().detach())


def _offloaded(weight: Tensor, streamer: Streamer) -> Tensor:
    if not isinstance(weight, OffloadedWeight) or not _may_stay_where_it_waits(weight, streamer):
        return OffloadedWeight.of(weight, streamer)
    fields = weight.fields() | {"streamer": streamer}
    return OffloadedWeight.make(Layout.of(weight), streamer.device.torch_device, **fields)


def _may_stay_where_it_waits(weight: OffloadedWeight, streamer: Streamer) -> bool:
    source, earlier = weight.stored.source, weight.streamer
    if not isinstance(source, InFile):
        return (earlier.device, earlier.folder) == (streamer.device, streamer.folder)
    is_checkpoint = not isinstance(source.file, SpillFile)
    return is_checkpoint or earlier.folder == streamer.folder


def _size(tensor: Tensor) -> int:
    if isinstance(tensor, OffloadedWeight):
        size = tensor.stored.size
    else:
        size = storage.span_bytes(tensor.packed if isinstance(tensor, QuantizedWeight) else tensor)
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _items(model: nn.Module, ties: Ties, earlier: Streamer | None) -> list[Item]:
    entangled, partly_frozen = overlapping(model, ties), is_partly_frozen(model, is_trainable)

    def may_stream(name: str, tensor: Tensor) -> bool:
        is_known = earlier is None or name in earlier.names or isinstance(tensor, OffloadedWeight)
        is_added = not is_known  # Such as an adapter.
        return (
            isinstance(tensor, nn.Parameter)
            and tensor.dim() >= 2
            and tensor.numel() > 0
            and name not in entangled
            and not (tensor.requires_grad and (partly_frozen or is_added))
        )

    return [
        Item(name, _size(tensors[0]), not all(may_stream(name, tensor) for tensor in tensors))
        for name, tensors in ties.items()
    ]


def _budget(items: list[Item], ties: Ties, device: Device, max_memory: int | None) -> int:
    def is_there(tensor: Tensor) -> bool:
        held = tensor.packed if isinstance(tensor, QuantizedWeight) else tensor
        return not isinstance(held, WrappedWeight) and device_of(held) == device

    present = [item for item in items if is_there(ties[item.name][0])]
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
