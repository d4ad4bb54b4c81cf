"""A weight that is on its device only while an operation uses it."""

import dataclasses
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from remotetensor import backend
from remotetensor._torch import disable_torch_function, inference_mode, modes_off
from remotetensor.backend import get_device
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor, wrap
from remotetensor.weights import Layout, Snapshot, WrappedWeight, Write
from remotetensor.weights.base import WeightView
from remotetensor.weights.offloaded.sources import InFile
from remotetensor.weights.offloaded.spill import Spilled
from remotetensor.weights.offloaded.streamer import Stored, Streamer
from remotetensor.weights.quantized import QuantizedWeight


def bytes_and_layout(values: Tensor) -> tuple[Tensor, Layout]:
    """A plain tensor on the host, flat: its own memory if that has no gaps and is all it holds."""
    values = values.detach().cpu()
    if values.untyped_storage().nbytes() != values.nbytes or 0 in values.stride():
        values = values.clone()
    with inference_mode(False):
        return storage.bytes_of(values.untyped_storage(), 0, values.nbytes), Layout.of(values)


class Packing(NamedTuple):
    """How the bytes of a quantized weight are read."""

    shape: tuple[int, ...]
    format: str
    transposed: bool


class OffloadedWeight(WrappedWeight):
    """A float or quantized weight that waits in host memory or on disk."""

    SETTINGS = ("stored", "streamer", "packing")

    stored: Stored
    streamer: Streamer
    packing: Packing | None

    @staticmethod
    def of(weight: Tensor, streamer: Streamer) -> "OffloadedWeight":
        """Offloads any weight. Dispatch is off."""
        if isinstance(weight, OffloadedWeight):
            weight = weight.on_host()
        packing = None
        if isinstance(weight, QuantizedWeight):
            packing = Packing(tuple(weight.packed.shape), weight.format, weight.transposed)
        values = weight.packed if isinstance(weight, QuantizedWeight) else weight
        # A RemoteTensor's buffer must go back to its device.
        data, layout = bytes_and_layout(
            values.detach().clone() if isinstance(values, RemoteTensor) else values
        )
        return OffloadedWeight.make(
            Layout.of(weight) if packing else layout,
            streamer.device.torch_device,
            stored=Stored(streamer.keep(data), len(data)),
            streamer=streamer,
            packing=packing,
        )

    @property
    def remote_device(self) -> str:
        return self.streamer.device.name

    @property
    def format(self) -> str | None:
        return self.packing.format if self.packing else None

    def _on(self, data: Tensor) -> Tensor:
        """The weight that these bytes hold: a plain tensor, or a quantized weight."""
        layout = Layout.of(self)
        if not self.packing:
            return data.view(layout.dtype).as_strided(layout.shape, layout.strides)
        shape, format, transposed = self.packing
        packed = wrap(data.view(shape))
        return QuantizedWeight.make(
            layout, data.device, packed=packed, format=format, transposed=transposed
        )

    def can_train(self) -> bool:
        return not self.packing

    def on_device(self) -> Tensor:
        """Streams it in. Dispatch is off, and the streamer's lock is held."""
        with inference_mode(False):
            weight = self._on(self.streamer.fetch(self.stored))
        return weight if self.packing else wrap(weight)

    def on_host(self) -> Tensor:
        """A copy that is not offloaded. Dispatch is off."""
        with modes_off(), inference_mode(False):
            data = torch.empty(self.stored.size, dtype=torch.uint8, device="cpu")
            self.stored.source.read_into(data)
            return self._on(data) if self.packing else self._on(data).detach()

    def aliased(self) -> Tensor | None:
        """Its floats where they wait, if they are there as they stand. Dispatch is off."""
        with inference_mode(False):
            data = None if self.packing else self.streamer.alias(self.stored)
            return None if data is None else self._on(data)

    def copy_of_values(self) -> Tensor:
        if self.shared.successor is not None:
            return super().copy_of_values()
        with disable_torch_function():
            values = self.on_host()
            return values.to_torch() if isinstance(values, QuantizedWeight) else values

    def lend(self) -> Tensor | None:
        source = self.stored.source
        if isinstance(source, InFile) and not isinstance(source.contents, Spilled):
            return None  # A checkpoint is never written to.
        with disable_torch_function():
            if (values := self.aliased()) is not None:
                self.shared.lent.add(values.untyped_storage())
        return values

    def state_entry(self) -> Tensor:
        if (lent := self.lend()) is not None:
            return lent
        with disable_torch_function():
            mapped = self.aliased()
        return super().state_entry() if mapped is None else Snapshot.of(self, mapped)

    def for_saving(self) -> Tensor:
        """A plain tensor, or a quantized weight."""
        with disable_torch_function():
            values = self.aliased()
            return self.on_host() if values is None else values

    def read_values(self) -> Tensor:
        return self.copy_of_values().to(self.device)

    def write_values(self, values: Tensor, write: Write) -> None:
        with self.streamer.lock, inference_mode(False), torch.no_grad():
            self.streamer.drop_prefetched()
            self.streamer.device.synchronize()  # A GPU may still be copying the old values.
            new = self.on_host()
            new = (
                new.updated(values, write)
                if isinstance(new, QuantizedWeight)
                else new.copy_(values)
            )
            if getattr(new, "format", None) != self.format:
                return self.widen(OffloadedWeight.of(new, self.streamer))
            data = bytes_and_layout(new.packed if isinstance(new, QuantizedWeight) else new)[0]
            if not self.stored.source.overwrite(data):
                self.stored.source = self.streamer.keep(data)
                self.stored.parts.clear()

    def holding(self, values: Tensor) -> "OffloadedWeight | None":
        with disable_torch_function():
            old = self.on_host() if self.packing else None
            if isinstance(old, QuantizedWeight):
                old.shared.widening = dataclasses.replace(self.shared.widening, overflow=None)
                weight = old.holding(values.cpu())
                self.shared.widening.has_warned = old.shared.widening.has_warned
            else:
                weight = values.clone()
            if weight is None or weight.dim() < 2 or not weight.numel():
                return None
            return self.hand_on(OffloadedWeight.of(weight, self.streamer))

    def copied(self, device: backend.DeviceName | None = None) -> Any:
        """On another device the copy is resident, since the budget is for this one."""
        target = self.streamer.device if device is None else get_device(device)
        with disable_torch_function():
            if target is self.streamer.device:
                return self.hand_on(OffloadedWeight.of(self, self.streamer))
            weight = self.on_host()
        if isinstance(weight, QuantizedWeight):
            return self.hand_on(weight.copied(target))
        return RemoteTensor.from_torch(weight, target)

    def flattened(self) -> NoReturn:
        raise RuntimeError(
            "torch.compile cannot take offloaded weights, which have no memory to compile "
            "against. Call the model as it is, or use rt.trace"
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        source = self.stored.source
        place = f"in {source.file.path}" if isinstance(source, InFile) else "in host memory"
        return (
            f"OffloadedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"format={self.format!r}, remote_device={self.remote_device!r}, {place})"
        )

    def viewed(self, layout: Layout) -> WrappedWeight:
        if layout == Layout.of(self) or layout.dtype != self.dtype:
            return super().viewed(layout)
        return OffloadedView.make(layout, self.device, source=self.alias())

    def fallback_reason(self) -> str:
        return "an offloaded weight is read on the host"


class OffloadedView(WeightView):
    source: OffloadedWeight

    def on_device(self) -> Tensor:
        """Streams only the bytes that it spans, such as one expert's of a stack of them."""
        source, (shape, strides, offset, dtype) = self.source, Layout.of(self)
        if source.packing or not self.numel():
            view: Tensor = source.on_device().as_strided(shape, strides, offset)
            return view if isinstance(view, RemoteTensor) else wrap(view)
        part = source.stored.part(offset * dtype.itemsize, storage.span_bytes(self))
        with inference_mode(False):
            return wrap(source.streamer.fetch(part).view(dtype).as_strided(shape, strides))
