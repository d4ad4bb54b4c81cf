"""Decides when the frozen copy of a model's weights is made again."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch import Tensor
from torch.nn import Parameter

from remotetensor._torch.modes import disable_torch_function
from remotetensor.backend import Device, device_of
from remotetensor.graph.frontends.stamps import Stamp, facts_of, same_samples
from remotetensor.graph.passes.freezing import FrozenConstants
from remotetensor.graph.state import aspects
from remotetensor.graph.state.snapshot import Fact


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
        self._stamps: dict[int, Stamp] = {}

    def __deepcopy__(self, memo: Any) -> "Freezer":
        return Freezer(self.is_on, self.follows_writes)

    def on(self, device: Device) -> FrozenConstants:
        return self._constants.setdefault(device, FrozenConstants(device, self._live))

    def admit(self, weights: Iterable[Any]) -> None:
        """Call it before `on`. A parameter that is copied late must not be newer than the rest."""
        known = self._stamps.keys() | self._live.keys()
        is_late = any(isinstance(x, Parameter) and id(x) not in known for x in weights)
        if is_late and not self.follows_writes and _has_parameters(self.changed()):
            self.thaw()

    def stamp(self, weights: Iterable[Tensor]) -> tuple[list[Fact], Callable[..., bool] | None]:
        """Notes how these are as they are frozen.

        Gives the facts that graphs must guard, and a check to make once those hold.
        """
        stamps = []
        with disable_torch_function():
            for weight in weights if self.is_on else ():
                if self.follows_writes and _hides_writes(weight):
                    self._live[id(weight)] = weight
                if id(weight) not in self._live:
                    if id(weight) not in self._stamps:
                        self._stamps[id(weight)] = Stamp(weight, self.follows_writes)
                    stamps.append(self._stamps[id(weight)])
        if not (self.follows_writes and stamps):
            return [], None
        return facts_of(stamps), same_samples(stamps)

    def changed(self) -> list[Stamp]:
        return [x for key, x in self._stamps.items() if key not in self._live and x.has_changed()]

    def catch_up(self) -> None:
        """Call it before a trace."""
        changed = self.changed()
        if not self.follows_writes:
            changed = [x for x in changed if any(map(_no_longer_fits, x.facts))]
        elif not _has_parameters(changed):
            # What changes while the parameters do not is state, and will change again.
            self._live.update((id(x.weight), x.weight) for x in changed)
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

        self._stamps = {key: x for key, x in self._stamps.items() if is_wanted(x.weight)}
        for key in [key for key, weight in self._live.items() if not is_wanted(weight)]:
            del self._live[key]
        for constants in self._constants.values():
            constants.retain(is_wanted)


def _hides_writes(weight: Tensor) -> bool:
    """An inference tensor counts none. Sampling a GPU's weight would make each call wait."""
    return weight.is_inference() or device_of(weight).is_discrete


def _has_parameters(stamps: list[Stamp]) -> bool:
    return any(isinstance(x.weight, Parameter) for x in stamps)


def _no_longer_fits(fact: Fact) -> bool:
    """Whether a weight has another layout than its copy."""
    is_ordinary = fact.aspect is aspects.LAYOUT and fact.values[0] and fact.now()[0]
    return bool(is_ordinary) and fact.has_changed()
