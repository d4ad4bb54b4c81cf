"""Decides when the frozen copy of a model's weights is made again."""

import ctypes
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.tensors import read_version
from remotetensor.backend import Device, native
from remotetensor.core import storage
from remotetensor.graph.passes.freezing import FrozenConstants
from remotetensor.graph.state import aspects
from remotetensor.graph.state.snapshot import Fact
from remotetensor.weights import WrappedWeight

# Batch norm updates its statistics without counting a write, so small buffers are compared.
_MAX_COMPARED_BYTES = 1 << 16

_ADDRESS = aspects.Aspect(native.Reading.LAYOUT, True)
_VERSION = aspects.called(read_version)
_BYTES = aspects.called(lambda x: (_is_small(x) and ctypes.string_at(x.data_ptr(), x.nbytes),))


def _is_small(x: Tensor) -> bool:
    return storage.is_in_host_memory(x) and x.nbytes <= _MAX_COMPARED_BYTES and x.is_contiguous()


class _Graphs(Protocol):
    def clear(self) -> None: ...
    def weights(self) -> Iterable[Tensor]: ...


class Freezer:
    """One for all the graphs that must agree on the weights. If not `is_on`, it freezes none."""

    def __init__(self, is_on: bool, follows_writes: bool = False) -> None:
        self.is_on, self.follows_writes = is_on, follows_writes
        self.users = weakref.WeakSet[_Graphs]()
        self._constants: dict[Device, FrozenConstants] = {}
        self._live: dict[int, Tensor] = {}
        self._stamps: dict[int, list[Fact]] = {}

    def __deepcopy__(self, memo: Any) -> "Freezer":
        return Freezer(self.is_on, self.follows_writes)

    def on(self, device: Device) -> FrozenConstants:
        return self._constants.setdefault(device, FrozenConstants(device, self._live))

    def stamp(self, weights: Iterable[Tensor]) -> list[Fact]:
        """Notes how these are as they are frozen, and gives the facts that graphs must guard."""
        facts: list[Fact] = []
        with disable_torch_function():
            for weight in weights if self.is_on else ():
                if self.follows_writes and weight.is_inference():  # Its writes are not counted.
                    self._live[id(weight)] = weight
                if id(weight) not in self._live:
                    new = [Fact(weight, x, x.read(weight)) for x in self._watched(weight)]
                    facts += self._stamps.setdefault(id(weight), new)
        return facts if self.follows_writes else []

    def _watched(self, weight: Tensor) -> list[aspects.Aspect]:
        if not self.follows_writes:
            return [aspects.LAYOUT, _VERSION] if not weight.is_inference() else [aspects.LAYOUT]
        if isinstance(weight, WrappedWeight):
            return [_VERSION, aspects.ATTRIBUTES]
        is_buffer = not isinstance(weight, torch.nn.Parameter) and _is_small(weight)
        return [_ADDRESS, _VERSION, _BYTES] if is_buffer else [_ADDRESS, _VERSION]

    def changed(self) -> list[Fact]:
        stamps = (facts for key, facts in self._stamps.items() if key not in self._live)
        return [fact for facts in stamps for fact in facts if fact.has_changed()]

    def catch_up(self) -> None:
        """Call it before a trace."""
        changed = self.changed()
        if not self.follows_writes:  # Only another layout, to which the copy no longer fits.
            changed = [
                x for x in changed if x.aspect is aspects.LAYOUT and x.values[0] and x.now()[0]
            ]
        elif not any(isinstance(fact.subject, torch.nn.Parameter) for fact in changed):
            # What changes while the parameters do not is state, and will change again.
            self._live.update((id(fact.subject), fact.subject) for fact in changed)
        if changed:
            self.thaw()

    def thaw(self) -> None:
        self._constants, self._stamps = {}, {}
        for user in list(self.users):
            user.clear()

    def retain(self, reachable: Any) -> None:
        """Lets go of every weight that no graph reads, and that is not in `reachable`."""
        read = {id(weight) for user in list(self.users) for weight in user.weights()}

        def is_wanted(weight: Tensor) -> bool:
            return id(weight) in read or weight in reachable

        self._stamps = {
            k: facts for k, facts in self._stamps.items() if is_wanted(facts[0].subject)
        }
        for key in [key for key, weight in self._live.items() if not is_wanted(weight)]:
            del self._live[key]
        for constants in self._constants.values():
            constants.retain(is_wanted)
