"""One capture of a plan's launches, at fixed addresses, and the copies into and out of those."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from remotetensor.backend import GraphPool
from remotetensor.core import storage
from remotetensor.dispatch.call_info import tensors_in

Sources = tuple[Any, ...]
Run = Callable[[Sources], list[Any]]

# Gives one result, from a call's sources and its copies of the memory that several results share.
_Maker = Callable[[Sources, list[UntypedStorage]], Any]


class NotReplayable(Exception):
    """Its text says why."""


class DeviceGraph:
    """It holds none of the caller's tensors. Use it in the pool's turn, with dispatch off."""

    def __init__(
        self,
        pool: GraphPool,
        run: Run,
        sources: Sources,
        copied: Sequence[int],
        in_place: Sequence[int],
    ) -> None:
        """By position, `copied` may lie elsewhere in each call, and `in_place` may not.

        The other sources are not read, and may be anything.
        """
        copied = [at for at in copied if isinstance(sources[at], Tensor)]

        def run_at_fixed_addresses() -> tuple[list[Any], list[Any]]:
            fixed = [_blank_like(x) if at in copied else x for at, x in enumerate(sources)]
            return fixed, run(tuple(fixed))

        self._launch, (fixed, results) = pool.capture(run_at_fixed_addresses)
        with torch.inference_mode(False):
            self._inputs = [(at, _span_of(fixed[at])) for at in copied]
        self._shared: list[Tensor] = []
        distinct = list({id(x): x for x in results}.values())
        read = {at: fixed[at] for at in (*copied, *in_place)}
        self._makers = [self._maker(x, distinct, read) for x in distinct]
        self._order = [list(map(id, distinct)).index(id(x)) for x in results]

    def __call__(self, sources: Sources) -> list[Any]:
        for at, fixed in self._inputs:
            span = _span_of(sources[at])
            fixed.copy_(span.detach() if span.requires_grad else span)
        self._launch()
        copies = [x.clone().untyped_storage() for x in self._shared]
        made = [make(sources, copies) for make in self._makers]
        return [made[at] for at in self._order]

    def _maker(self, result: Any, results: list[Any], read: dict[int, Any]) -> _Maker:
        if not isinstance(result, Tensor):
            return lambda *_: result  # It follows from sizes, which are the same in each replay.
        for at, source in read.items():
            if source is result:
                return functools.partial(_source, at)
        memory = result.untyped_storage()
        if bases := [at for at, source in read.items() if _memory_of(source) is memory]:
            # Neighbours in one storage now may each have their own later, at the same addresses.
            at = max(bases, key=lambda at: _lies_within(result, read[at]))
            start = storage.first_byte(result) - storage.first_byte(read[at])
            layout = result.dtype, result.shape, result.stride()
            return functools.partial(_view_of_source, at, start, *layout)
        is_alone = [_memory_of(x) for x in results].count(memory) == 1
        if is_alone and result.is_contiguous() and result.nbytes == memory.nbytes():
            return lambda *_: result.clone()
        if memory not in (shared := [x.untyped_storage() for x in self._shared]):
            self._shared.append(storage.bytes_of(memory, 0, memory.nbytes()))
            shared.append(memory)
        index = shared.index(memory)
        return lambda _, copies: storage.view_like(result, copies[index])


def bytes_to_copy(sources: Sources, copied: Sequence[int], results: list[Any]) -> int:
    """In each replay. It raises NotReplayable for results that cannot be copied."""
    for result in results:
        if not isinstance(result, Tensor):
            if tensors_in(result):
                raise NotReplayable("a result is a container of tensors")
        elif not storage.has_storage(result) or result.is_conj() or result.is_neg():
            raise NotReplayable("a result is not an ordinary tensor")
    own = set(map(_memory_of, results)) - set(map(_memory_of, sources))
    given = tensors_in([sources[at] for at in copied])
    return sum(map(storage.span_bytes, given)) + sum(x.nbytes() for x in own if x is not None)


def _memory_of(value: Any) -> UntypedStorage | None:
    is_stored = isinstance(value, Tensor) and storage.has_storage(value)
    return value.untyped_storage() if is_stored else None


def _lies_within(view: Tensor, base: Tensor) -> bool:
    start = storage.first_byte(view) - storage.first_byte(base)
    return 0 <= start <= storage.span_bytes(base) - storage.span_bytes(view)


def _blank_like(x: Tensor) -> Tensor:
    """Unlike `torch.empty` under deterministic algorithms, it launches no fill to be captured."""
    with torch.inference_mode(False):
        memory = UntypedStorage(storage.span_bytes(x), device=x.device)
        return storage.view_of(memory, x.dtype, 0, x.shape, x.stride())


def _span_of(x: Tensor) -> Tensor:
    """One that can be copied to, even if its elements overlap."""
    if x.is_contiguous():
        return x
    return x.as_strided([storage.span_bytes(x) // x.element_size()], [1])


def _source(at: int, sources: Sources, _: object) -> Any:
    return sources[at]


def _view_of_source(
    at: int, start: int, dtype: torch.dtype, shape: Any, strides: Any, sources: Sources, _: object
) -> Tensor:
    source: Tensor = sources[at]
    offset = (storage.first_byte(source) + start) // dtype.itemsize
    if dtype == source.dtype:  # So that they share a version counter.
        return source.as_strided(shape, strides, offset).detach()
    return storage.view_of(source.untyped_storage(), dtype, offset, shape, strides)
