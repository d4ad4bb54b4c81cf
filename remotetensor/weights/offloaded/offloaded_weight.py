"""A weight that is on its device only while an operation uses it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.compiler import is_being_exported
from remotetensor._torch.modes import disable_torch_function, inference_mode, modes_off
from remotetensor.backend import DeviceName, get_device
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor, wrap
from remotetensor.weights.base import Encoding, WrappedWeight, copy_to, parts_of
from remotetensor.weights.layout import Layout, dense_strides
from remotetensor.weights.offloaded import streamed_experts
from remotetensor.weights.offloaded.sources import Source
from remotetensor.weights.offloaded.streamed_embedding import look_up
from remotetensor.weights.offloaded.streamed_matmul import MATMULS
from remotetensor.weights.offloaded.streamer import Stored, Streamer
from remotetensor.weights.routing import RoutedWeight, WeightView
from remotetensor.weights.writes import Write

PLAIN = Encoding(None, lambda data, to: data.view(to.dtype).as_strided(to.shape, to.strides), 1)


def _bytes_and_layout(values: Tensor) -> tuple[Tensor, Layout]:
    """A plain tensor on the host, flat: its own memory if that has no gaps and is all it holds."""
    values = values.detach().cpu()
    if values.untyped_storage().nbytes() != values.nbytes or 0 in values.stride():
        values = values.clone()
    with inference_mode(False):
        return storage.bytes_of(values.untyped_storage(), 0, values.nbytes), Layout.of(values)


def _share_memory(_: type, weight: "OffloadedWeight") -> Tensor:
    weight.streamer.share(weight.stored)
    return weight


def _address(_: type, weight: "OffloadedWeight") -> Any:
    """Libraries tell tied weights by it. It is that of the bytes where they wait."""
    stored = weight.stored
    if stored.addressed is None:
        stored.addressed = weight.streamer.alias(stored)
    return NotImplemented if stored.addressed is None else stored.addressed.data_ptr()


class OffloadedWeight(RoutedWeight):
    """The bytes of another weight, plain or wrapped, which wait in host memory or on disk.

    - Matmuls, convolutions and look-ups stream it to its device, also through views. Any other
      operation reads it on the host, as a fallback.
    - Writes and collectives take effect, but never in a checkpoint. A collective ends before it
      returns, even with `async_op`.
    - A `state_dict` entry is a host tensor, and a write to it reaches the weight. One that is
      mapped from a checkpoint does not survive a change to that file in place.
    - A backward pass streams it again. With `create_graph` it then stays, past the budget, as does
      a quantized one after `requires_grad_(True)`.
    - After a fork neither process sees the other's writes, unless `share_memory()` came first.
    - A write that finds the disk full raises OSError, and leaves it as it was.
    """

    SETTINGS = ("stored", "streamer", "stored_as")
    OPERATORS = streamed_experts.OPERATORS
    FUNCTIONS = MATMULS | {
        **streamed_experts.FUNCTIONS,
        F.embedding: look_up,
        Tensor.data_ptr: _address,
        Tensor.share_memory_: _share_memory,
        Tensor.is_shared: lambda _, weight: weight.stored.source.is_shared(),
    }
    IS_STREAMED, FALLBACK_REASON = True, "an offloaded weight is read on the host"

    stored: Stored
    streamer: Streamer
    stored_as: Encoding

    @staticmethod
    def of(weight: Tensor, streamer: Streamer) -> "OffloadedWeight":
        """Offloads any weight. Dispatch is off."""
        if isinstance(weight, OffloadedWeight):
            weight = weight.on_host()
        part = parts_of(weight)[0]
        # A RemoteTensor's buffer must go back to its device. A GPU's is copied in any case.
        part = part.detach().clone() if isinstance(part, RemoteTensor) and part.is_cpu else part
        (data, layout), encoding = _bytes_and_layout(part), PLAIN
        if isinstance(weight, WrappedWeight):
            layout, encoding = Layout.of(weight), weight.encoding()
        return OffloadedWeight.over(
            Stored(streamer.keep(data), len(data)), layout, encoding, streamer
        )

    @staticmethod
    def in_checkpoint(source: Source, like: Tensor, streamer: Streamer) -> "OffloadedWeight":
        """Of that tensor's shape and dtype, with its elements in order where they lie."""
        layout = Layout(tuple(like.shape), dense_strides(like.shape), 0, like.dtype)
        return OffloadedWeight.over(Stored(source, like.nbytes), layout, PLAIN, streamer)

    @staticmethod
    def over(
        stored: Stored, layout: Layout, encoding: Encoding, streamer: Streamer
    ) -> "OffloadedWeight":
        device = streamer.device.torch_device
        return OffloadedWeight.make(
            layout, device, stored=stored, streamer=streamer, stored_as=encoding
        )

    @property
    def remote_device(self) -> str:
        return self.streamer.device.name

    @property
    def format(self) -> str | None:
        return self.stored_as.format

    def can_train(self) -> bool:
        return self.stored_as is PLAIN

    def on_device(self) -> Tensor:
        """Streams it in. Dispatch is off, and the streamer's lock is held."""
        with inference_mode(False):
            weight = self.stored_as.decode(self.streamer.fetch(self.stored), Layout.of(self))
        return wrap(weight) if self.stored_as is PLAIN else weight

    def on_host(self) -> Tensor:
        """A copy that is not offloaded."""
        with disable_torch_function(), modes_off(), inference_mode(False):
            weight = self.stored_as.decode(self.stored.read(), Layout.of(self))
            return weight.detach() if self.stored_as is PLAIN else weight

    def mapped(self) -> Tensor | None:
        """Its floats where they wait, if they are there as they stand."""
        with disable_torch_function(), inference_mode(False):
            data = self.streamer.alias(self.stored) if self.stored_as is PLAIN else None
            return None if data is None else PLAIN.decode(data, Layout.of(self))

    def copy_of_values(self) -> Tensor:
        if self.shared.successor is not None:
            return super().copy_of_values()
        values = self.on_host()
        return values.copy_of_values() if isinstance(values, WrappedWeight) else values

    def plain_alias(self) -> Tensor | None:
        values = None if self.stored.source.is_checkpoint else self.mapped()
        if values is not None:
            self.shared.exported.add(values.untyped_storage())
        return values

    def state_entry(self, values: Tensor | None = None) -> Tensor:
        alias = self.plain_alias()
        return super().state_entry(self.mapped()) if alias is None else alias

    def read_values(self) -> Tensor:
        return self.copy_of_values().to(self.device)

    def _scratch_copy(self) -> Tensor:
        """As `on_host`. If that widens, it is for this weight to warn."""
        if isinstance(weight := self.on_host(), WrappedWeight):
            weight.shared.widening.has_warned = True
        return weight

    def write_values(self, values: Tensor, write: Write) -> None:
        with self.streamer.lock, inference_mode(False), torch.no_grad():
            self.streamer.drop_prefetched()
            self.streamer.device.wait_for_prefetches()  # A GPU may be copying the old values.
            new = self._scratch_copy()
            block_format = getattr(new, "block_format", None)
            if isinstance(new, WrappedWeight):
                new.write(values, write)
                new.catch_up()
            else:
                new.copy_(values)
            if getattr(new, "block_format", None) != block_format:
                is_wider = getattr(new, "format", None) != self.format
                return self.widen(OffloadedWeight.of(new, self.streamer), warns=is_wider)
            self.streamer.overwrite(self.stored, _bytes_and_layout(parts_of(new)[0])[0])

    def from_float(self, values: Tensor) -> "OffloadedWeight | None":
        with disable_torch_function():
            old = None if self.stored_as is PLAIN else self._scratch_copy()
            weight = (
                old.from_float(values.cpu()) if isinstance(old, WrappedWeight) else values.clone()
            )
            if weight is not None and getattr(weight, "format", None) != self.format:
                self.shared.widening.warn()
            if weight is None or weight.dim() < 2 or not weight.numel():
                return None
            return self.pass_attributes_to(OffloadedWeight.of(weight, self.streamer))

    def copied(self, device: DeviceName | None = None) -> Any:
        """On another device the copy is resident, since the budget is for this one."""
        target = self.streamer.device if device is None else get_device(device)
        if target is self.streamer.device:
            with disable_torch_function():
                return self.pass_attributes_to(OffloadedWeight.of(self, self.streamer))
        weight = copy_to(self.on_host(), target)
        return self.pass_attributes_to(weight) if isinstance(weight, WrappedWeight) else weight

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        if is_being_exported():
            return super().__tensor_flatten__()
        raise RuntimeError(
            "torch.compile cannot take offloaded weights, which have no memory to compile "
            "against. Call the model as it is, or use rt.trace"
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        place = f"in {file.path}" if (file := self.stored.source.file) else "in host memory"
        return (
            f"OffloadedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"format={self.format!r}, remote_device={self.remote_device!r}, {place})"
        )

    def viewed(self, layout: Layout) -> WrappedWeight:
        if layout == Layout.of(self) or layout.dtype != self.dtype:
            return super().viewed(layout)
        return OffloadedView.make(layout, self.device, source=self.alias())


class OffloadedView(WeightView):
    IS_STREAMED, FUNCTIONS = True, MATMULS | streamed_experts.FUNCTIONS

    source: OffloadedWeight

    def read_values(self) -> Tensor:
        source, (shape, strides, offset, dtype) = self.source, Layout.of(self)
        if source.stored_as is not PLAIN or not self.numel():
            return super().read_values()
        part = source.stored.part(offset * dtype.itemsize, storage.span_bytes(self))
        with modes_off(), inference_mode(False):
            return part.read().view(dtype).as_strided(shape, strides)

    def on_device(self) -> Tensor:
        """Streams only the bytes that it spans, such as one expert's of a stack of them."""
        source, (shape, strides, offset, dtype) = self.source, Layout.of(self)
        if source.stored_as is not PLAIN or not self.numel():
            spanned, start = self._experts_spanned() or (source, 0)
            view: Tensor = spanned.on_device().as_strided(shape, strides, offset - start)
            return view if isinstance(view, RemoteTensor) else wrap(view)
        part = source.stored.part(offset * dtype.itemsize, storage.span_bytes(self))
        with inference_mode(False):
            return wrap(source.streamer.fetch(part).view(dtype).as_strided(shape, strides))

    def _experts_spanned(self) -> tuple[OffloadedWeight, int] | None:
        """Of a stack whose experts can be decoded apart. With the offset of the first."""
        source, offset = self.source, Layout.of(self).offset
        if source.stored_as.rows_together != 1 or not self.numel():
            return None
        elements, size = source.numel() // len(source), source.stored.size // len(source)
        last = offset + storage.span_bytes(self) // self.element_size() - 1
        first, count = offset // elements, last // elements - offset // elements + 1
        part, layout = (
            source.stored.part(first * size, count * size),
            Layout.of(source).stacked((count,)),
        )
        return source.over(part, layout, source.stored_as, source.streamer), first * elements
