"""Moves a model's tensors to other memory, in place: storage first, and then class.

So ties, hooks, optimizers and anything else that holds a parameter are unaffected. Unlike
`storage.relocate`, which serves single calls, it copies only the bytes in use, and all or nothing.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import torch

from remotetensor import backend, interrupts, profiler, storage
from remotetensor.tensor import make_plain, make_remote
from remotetensor.torch_internals import is_shared_between_processes


def rehouse(tensors: Sequence[torch.Tensor], device: str | None) -> None:
    """To one of our devices, or with None to torch's own memory. Dispatch is off."""
    staying = {id(t): t for t in tensors if device in ("cpu", None) and _stays_on_host(t)}
    spans = _spans(tensor for tensor in tensors if id(tensor) not in staying)
    # All memory is claimed first, so running out changes nothing. Its pages are touched only as
    # the old ones are let go, so the process does not hold the model twice.
    # Within a GPU, where that would hold it twice, each span claims its memory in turn.
    targets = [None if span.stays_on_gpu(device) else span.claim(device) for span in spans]
    set_class = make_remote if device else make_plain
    for span, claimed in interrupts.between(zip(spans, targets, strict=True)):
        source = storage.device_of(span.tensors[0])
        target = span.claim(device) if claimed is None else claimed
        span.move_to(target)
        profiler.record_transfer(source, device or "cpu", target.nbytes())
        for tensor in span.tensors:
            set_class(tensor)
    for tensor in staying.values():
        set_class(tensor)
    backend.native.trim_heap()
    if spans and device and device.startswith("cuda"):
        backend.synchronize(device)  # Any stream may read the weights from now on.


def _stays_on_host(tensor: torch.Tensor) -> bool:
    """Moving shared memory would cut a tensor off from the other processes that write to it."""
    return storage.device_of(tensor) == "cpu" and (
        tensor.numel() == 0 or is_shared_between_processes(tensor.untyped_storage())
    )


@dataclasses.dataclass
class _Span:
    """Bytes of one storage that overlapping tensors use. They move together, to stay aliased."""

    start: int
    end: int
    tensors: list[torch.Tensor]

    def stays_on_gpu(self, device: str | None) -> bool:
        first = self.tensors[0]
        return first.is_cuda and device in (None, str(first.device))

    def claim(self, device: str | None) -> torch.UntypedStorage:
        size = self.end - self.start
        if device:
            return backend.allocate(device, size)
        return torch.UntypedStorage(size, device=self.tensors[0].device)

    def move_to(self, target: torch.UntypedStorage) -> None:
        size = self.end - self.start
        source = storage.bytes_of(self.tensors[0].untyped_storage(), self.start, size)
        storage.copy(storage.bytes_of(target, 0, size), source)
        for tensor in self.tensors:
            storage.put_on(tensor, target, self.start)
            if tensor.is_leaf and tensor.grad is not None and tensor.grad.device != tensor.device:
                tensor.grad = tensor.grad.to(tensor.device)


def _first_byte(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _spans(tensors: Iterable[torch.Tensor]) -> list[_Span]:
    by_storage: dict[torch.UntypedStorage, list[torch.Tensor]] = {}
    for tensor in tensors:
        by_storage.setdefault(tensor.untyped_storage(), []).append(tensor)
    spans: list[_Span] = []
    for sharers in by_storage.values():
        span = None
        for tensor in sorted(sharers, key=_first_byte):
            start = _first_byte(tensor)
            if span is None or start >= span.end:
                spans.append(span := _Span(start, start, []))
            span.start -= span.start % tensor.element_size()
            span.end = max(span.end, start + storage.span_bytes(tensor))
            span.tensors.append(tensor)
    return spans
