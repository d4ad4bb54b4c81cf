"""Moves a model's tensors to other memory, in place: storage first, and then class.

So ties, hooks, optimizers and anything else that holds a parameter or a view of it are unaffected.
Unlike `storage.relocate`, which serves single calls, it copies only the bytes in use.
"""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Sequence

import torch

from remotetensor import backend, profiler
from remotetensor._torch.tensors import is_shared_between_processes
from remotetensor.backend import Device, device_of
from remotetensor.core import storage, views
from remotetensor.core.tensor import RemoteTensor, make_plain, make_remote


def move_in_place(
    tensors: Sequence[torch.Tensor],
    device: Device | None,
    run: Callable[[Callable[[], None]], None] = lambda step: step(),
) -> None:
    """To one of our devices, or with None to torch's own memory. Dispatch is off.

    Only the steps given to `run` change a tensor. One that was cut short can be run again.
    """
    on_host = _staying_on_host(tensors) if not device or device.is_host else []
    staying = {id(t): t for t in (*on_host, *(x for x in tensors if _stays_on_gpu(x, device)))}
    moving = {id(tensor): tensor for tensor in tensors if id(tensor) not in staying}
    followers = views.other_views(list(moving.values()))
    spans = _spans([*moving.values(), *followers])
    spans = [span for span in spans if any(id(tensor) in moving for tensor in span.tensors)]
    # All memory is claimed first, so running out changes nothing. Its pages are touched only as
    # the old ones are let go, so the process does not hold the model twice.
    targets = [span.claim(device) for span in spans]
    set_class = make_remote if device else make_plain
    for span, target in zip(spans, targets, strict=True):
        source = device_of(span.tensors[0])
        span.copy_to(target)
        profiler.record_transfer(source, device or backend.host(), target.nbytes())
        run(functools.partial(span.put_on, target, moving, set_class))
    for tensor in staying.values():
        run(functools.partial(set_class, tensor))
    backend.native.trim_heap()
    if spans and device:
        device.wait_for_queue()  # Any stream may read the weights from now on.


def _stays_on_gpu(tensor: torch.Tensor, device: Device | None) -> bool:
    """Ours and torch's tensors there have one allocator, so only the class has to change."""
    home = device_of(tensor)
    return home.is_discrete and device in (None, home)


def _staying_on_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Those that a move would cut off from a view, an array or a process that uses their memory.

    One that is mapped from a checkpoint does move, since that file may be overwritten.
    """
    on_host = [tensor for tensor in tensors if device_of(tensor).is_host]
    in_use, files = views.storages_used_elsewhere(on_host), views.private_file_mappings()

    def stays(tensor: torch.Tensor) -> bool:
        memory = tensor.untyped_storage()
        if tensor.numel() == 0 or is_shared_between_processes(memory):
            return True
        if memory.resizable():
            return memory in in_use
        address = memory.data_ptr()
        if address % tensor.element_size() or any(address in file for file in files):
            return False
        if not isinstance(tensor, RemoteTensor) and views.may_be_borrowed(memory):
            vars(memory)[views.BORROWED] = True  # As from `from_numpy`. `restore` must know too.
        return memory in in_use or views.BORROWED in vars(memory)

    return list(filter(stays, on_host))


@dataclasses.dataclass
class _Span:
    """Bytes of one storage that overlapping tensors use. They move together, to stay aliased."""

    start: int
    end: int
    tensors: list[torch.Tensor]

    def claim(self, device: Device | None) -> torch.UntypedStorage:
        size = self.end - self.start
        if device:
            return device.allocate(size)
        return torch.UntypedStorage(size, device=self.tensors[0].device)

    def copy_to(self, target: torch.UntypedStorage) -> None:
        size, old = self.end - self.start, self.tensors[0].untyped_storage()
        new = storage.bytes_of(target, 0, size)
        device_of(new).copy(new, storage.bytes_of(old, self.start, size))

    def put_on(
        self,
        target: torch.UntypedStorage,
        known: Container[int],
        set_class: Callable[[torch.Tensor], None],
    ) -> None:
        for tensor in self.tensors:
            if (old := tensor.untyped_storage()) is not target:
                if id(tensor) in known:
                    storage.put_on(tensor, target, self.start)
                else:
                    storage.follow(tensor, target, old, self.start)
            if tensor.is_leaf and tensor.grad is not None and tensor.grad.device != tensor.device:
                tensor.grad = tensor.grad.to(tensor.device)
            if id(tensor) in known:
                set_class(tensor)


def _spans(tensors: Iterable[torch.Tensor]) -> list[_Span]:
    by_storage: dict[torch.UntypedStorage, list[torch.Tensor]] = {}
    for tensor in tensors:
        by_storage.setdefault(tensor.untyped_storage(), []).append(tensor)
    spans: list[_Span] = []
    for sharers in by_storage.values():
        span = None
        for tensor in sorted(sharers, key=storage.first_byte):
            start = storage.first_byte(tensor)
            if span is None or start >= span.end:
                spans.append(span := _Span(start, start, []))
            span.start -= span.start % tensor.element_size()
            span.end = max(span.end, start + storage.span_bytes(tensor))
            span.tensors.append(tensor)
    return spans
