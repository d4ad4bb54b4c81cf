"""Gives all of Dynamo's graphs for one result of `torch.compile` one copy of the weights.

Dynamo shares graphs among models and among equal calls of `torch.compile`, and keeps them for good.
So a copy is found anew in each call, and refers to its weights weakly.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.compiler import CompiledCall
from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.tensors import base_of, read_version
from remotetensor.backend import Device, device_of
from remotetensor.graph.frontends import stamps
from remotetensor.graph.passes.freezing import FrozenConstants
from remotetensor.graph.runtime.cache import GraphCache
from remotetensor.graph.runtime.runner import Capture, Runner
from remotetensor.graph.state import objects
from remotetensor.graph.state.variables import find_variables


def _reading(weight: Tensor) -> Any:
    """What a write changes. Dispatch is off."""
    size = weight.numel() * weight.element_size()
    is_small = size <= stamps.SMALL_BYTES and not isinstance(weight, torch.nn.Parameter)
    return not weight.is_inference() and read_version(weight), is_small and stamps.checksum(weight)


def _form(weight: Tensor) -> Any:
    return weight.shape, weight.dtype, weight.layout == torch.strided and weight.stride()


class _Known(weakref.ref[Tensor]):
    """A weight that has been frozen."""

    __slots__ = ("form", "is_parameter", "reading")
    form: Any
    is_parameter: bool
    reading: Any

    def was_written(self) -> bool:
        return (weight := self()) is not None and _reading(weight) != self.reading


class _Copy:
    def __init__(self) -> None:
        self.live = weakref.WeakValueDictionary[int, Tensor]()
        self.replaced: dict[Piece, set[int]] = {}
        """The inputs that are buffers, but other tensors from call to call."""
        self.lock = threading.RLock()
        self.thaw()

    def thaw(self) -> None:
        self.graphs: dict[Piece, GraphCache] = {}
        self.constants: dict[Device, FrozenConstants] = {}
        self.known: dict[int, _Known] = {}
        self.is_outdated = False
        self._served: list[tuple[Piece, dict[int, _Known]]] = []

    def keep_live(self, written: list[Tensor]) -> None:
        self.live.update((id(x), x) for x in written)
        for constants in list(self.constants.values()):
            constants.keep_live(written)

    def follow_state(self, buffers: list[Tensor]) -> None:
        """One that changes while the parameters do not may have been written between graphs."""
        known = [self.known.get(id(x)) for x in buffers if id(x) not in self.live]
        if written := [x for x in known if x and x.was_written()]:
            everything = list(self.known.values())
            if not any(x.is_parameter and x.was_written() for x in everything):
                return self.keep_live([y for x in written if (y := x()) is not None])
            for each in everything:  # A model was loaded, which is not seen.
                each.reading = (weight := each()) is not None and _reading(weight)
            self.is_outdated = True
        return None

    def catch_up(self, weights: list[Tensor]) -> None:
        """Starts again if copies of these would not go with those that it has."""
        served, self._served = self._served, []
        is_torn = False
        for piece, held in served:
            gone = {i for i, x in held.items() if x() is None}
            if not gone:
                self._served.append((piece, held))
            elif all(piece.homes[i] == "buffers" for i in gone):
                self.replaced.setdefault(piece, set()).update(gone)
            elif any(piece.homes[i] == "parameters" for i in gone):
                is_torn |= any(x.is_parameter and x() is not None for x in held.values())
        known = [(x, self.known.get(id(x))) for x in weights if id(x) not in self.live]
        is_torn |= any(before.form != _form(x) for x, before in known if before)
        if not is_torn and any(not y and isinstance(x, torch.nn.Parameter) for x, y in known):
            earlier = list(self.known.values())
            is_torn = self.is_outdated or any(x.is_parameter and x.was_written() for x in earlier)
        if is_torn:
            self.thaw()

    def note(self, piece: "Piece", weights: dict[int, Tensor]) -> None:
        for key, weight in ((id(x), x) for x in weights.values() if id(x) not in self.known):
            known = _Known(weight, functools.partial(_let_go, weakref.ref(self), key))
            known.form, known.reading = _form(weight), _reading(weight)
            known.is_parameter = isinstance(weight, torch.nn.Parameter)
            self.known[key] = known
        self._served.append((piece, {index: self.known[id(x)] for index, x in weights.items()}))


def _let_go(owner: "weakref.ref[_Copy]", key: int, _: object) -> None:
    """A weight has died. Its id may be used again, and is in the keys of graphs."""
    if copy := owner():
        copy.known.pop(key, None)
        for cache in list(copy.graphs.values()):
            cache.discard(lambda runner: key in runner.source)
        for constants in list(copy.constants.values()):
            constants.forget(key)


_copies = weakref.WeakKeyDictionary[Any, _Copy]()


def reset() -> None:
    """`torch.compiler.reset` calls it."""
    _copies.clear()


class Piece:
    """One of Dynamo's graphs."""

    def __init__(
        self, homes: dict[int, str | None], returned: list[int], ends_in_a_break: bool, show: bool
    ) -> None:
        """`homes` has each input that may be a weight, with the table of a module that holds it.

        The graph gives views of those in `returned`.
        """
        self.homes, self._returned = homes, returned
        self._ends_in_a_break, self._show = ends_in_a_break, show
        self._buffers = [index for index, home in homes.items() if home == "buffers"]
        self._loose = [index for index, home in homes.items() if home is None]
        self._unseen: list[int] | None = None
        """Buffers that eager code between graphs could write without our knowing."""

    def _copy_for(self, call: CompiledCall) -> _Copy:
        owner = call.owner or Piece
        return _copies.get(owner) or _copies.setdefault(owner, _Copy())

    @contextlib.contextmanager
    def noting_writes(self, inputs: Sequence[Any]) -> Iterator[None]:
        """For a call that torch runs, whose graph may never have been read to its end."""
        buffers = [inputs[index] for index in self._buffers]
        with disable_torch_function():
            before = list(map(_reading, buffers))
        yield
        with disable_torch_function():
            written = [x for x, was in zip(buffers, before, strict=True) if _reading(x) != was]
        if written:
            self._copy_for(CompiledCall()).keep_live(written)

    def runner(
        self, inputs: Sequence[Any], device: Device, capture: Callable[..., Capture]
    ) -> Runner:
        """`capture` takes the inputs, the frozen constants and the positions to freeze."""
        call = CompiledCall()
        copy = self._copy_for(call)
        is_a_part = self._ends_in_a_break or call.depth > 1
        if self._buffers and is_a_part:
            with disable_torch_function():
                copy.follow_state([inputs[index] for index in self._buffers])
        while True:
            weights = self._weights(inputs, call, copy)
            key = (device, tuple(weights), *map(id, weights.values()))
            if runner := (cache := copy.graphs.get(self)) and cache.find(key, inputs):
                return runner
            with copy.lock:
                with disable_torch_function():
                    copy.catch_up(list(weights.values()))
                    if weights.keys() != self._weights(inputs, call, copy).keys():
                        continue
                    copy.note(self, weights)
                if is_a_part:  # The code that follows may write through the view.
                    copy.keep_live([inputs[index] for index in self._returned])
                frozen = copy.constants.setdefault(device, FrozenConstants(device, copy.live))
                captured = capture(inputs, frozen, list(weights))
                captured.source = set(map(id, weights.values()))
                runner = copy.graphs.setdefault(self, GraphCache(show=self._show)).add(
                    key, captured
                )
                with disable_torch_function():  # Eager code may have taken a view of a weight.
                    written = [base_of(inputs[index]) for index in runner.written_inputs]
                copy.keep_live([x for x in written if id(x) not in copy.live])
                if not runner.is_stale():
                    return runner

    def _weights(self, inputs: Sequence[Any], call: CompiledCall, copy: _Copy) -> dict[int, Tensor]:
        left_out = copy.replaced.get(self, ())
        if self._unseen is None:
            self._unseen = [i for i in self._buffers if device_of(inputs[i]).is_discrete]
        if self._unseen and (self._ends_in_a_break or call.depth > 1):
            left_out = {*left_out, *self._unseen}
        if self._loose:
            given = _ids_in(call.arguments)
            left_out = {*left_out, *(i for i in self._loose if id(inputs[i]) in given)}
        return {index: inputs[index] for index in self.homes if index not in left_out}


def _ids_in(arguments: list[Any]) -> set[int]:
    """Of all that they hold, other than inside a module."""
    holders = find_variables(arguments).values()
    parts = ((x, aspect) for x in holders for aspect in objects.aspects_of(x) or ())
    return {id(value) for x, aspect in parts for value in aspect.read(x)}
