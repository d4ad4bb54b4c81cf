"""Decides when the frozen copy of a model's weights is made again."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch import Tensor
from torch.nn import Parameter

from remotetensor._torch.modes import disable_torch_function
from remotetensor.backend import Device, device_of, native
from remotetensor.graph.frontends.exposure import lent_out, why_lent
from remotetensor.graph.frontends.stamps import Stamp, facts_of, same_samples, shows_every_write
from remotetensor.graph.passes.freezing import FrozenConstants
from remotetensor.graph.state import aspects
from remotetensor.graph.state.aspects import Fact

# The calls between two looks at whether aliases still live. Freezing again costs a trace.
_FIRST_WAIT, _LONGEST_WAIT = 16, 1024

# Comparing a weight costs more than freezing it saves, if so many times within the longest wait.
_MOST_COMPARISONS = 8

_KEEPS_CHANGING = "calls may write to it, or keep reading it through `.data` or NumPy"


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
        self._lent: dict[int, Tensor] = {}
        """Those that are live only for as long as something else holds their memory."""
        self._wait = self._calls_left = _FIRST_WAIT
        self._calls, self._exposures, self._is_outdated = 0, 0, False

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

    def stamp(self, weights: list[Tensor]) -> tuple[list[Fact], list[Callable[..., bool]]]:
        """Notes how these are as they are frozen.

        Gives the facts that graphs must guard, and checks to make once those hold.
        """
        if not self.is_on:
            return [], []
        with disable_torch_function():
            if self.follows_writes:
                self._live.update((id(x), x) for x in weights if _why_writes_are_hidden(x))
                self._leave_lent_live(weights)
            frozen = [x for x in weights if id(x) not in self._live]
            for weight in frozen:
                if id(weight) not in self._stamps:
                    self._stamps[id(weight)] = Stamp(weight, self.follows_writes)
        stamps = [self._stamps[id(x)] for x in frozen]
        if not (self.follows_writes and (stamps or self._lent)):
            return [], []
        return facts_of(stamps), [self._is_current, same_samples(stamps)]

    def _leave_lent_live(self, weights: list[Tensor]) -> None:
        known = self._stamps.keys() | self._live.keys()
        new = [x for x in weights if id(x) not in known and not shows_every_write(x)]
        lent = self._lent_out(*new) if new else ()
        for table in (self._lent, self._live):
            table.update((id(x), x) for x in new if id(x) in lent)

    def _lent_out(self, *more: Tensor) -> set[int]:
        stamped = [x.weight for x in list(self._stamps.values())]
        with disable_torch_function():
            return lent_out([*stamped, *self._lent.values(), *more])

    def _is_current(self, *_: Any) -> bool:
        """Whether the copy can be trusted, and has all the weights that it could."""
        self._calls += 1
        if (exposures := native.exposures()) != self._exposures and not self._is_outdated:
            self._check_exposed()
            self._exposures = exposures
        if self._lent:
            self._calls_left -= 1
            if self._calls_left <= 0:
                self._calls_left = self._wait = min(2 * self._wait, _LONGEST_WAIT)
                if not self._lent_out().issuperset(list(self._lent)):
                    self._is_outdated = True
        return not self._is_outdated

    def _check_exposed(self) -> None:
        """An alias that has come and gone may only have been read."""
        counts = ((x, x.watch.exposures) for x in list(self._stamps.values()) if x.watch)
        exposed = [(x, n) for x, n in counts if n != x.exposures and id(x.weight) not in self._live]
        lent = self._lent_out() if exposed else ()
        if any(id(stamp.weight) in lent or stamp.has_changed() for stamp, _ in exposed):
            self._is_outdated = True
        for stamp, count in exposed:
            if count <= stamp.exposures:  # Another thread has compared it meanwhile.
                continue
            stamp.exposures = count
            stamp.compared_at = [x for x in stamp.compared_at if self._calls - x < _LONGEST_WAIT]
            stamp.compared_at.append(self._calls)
            if len(stamp.compared_at) >= _MOST_COMPARISONS:
                self._live[id(stamp.weight)], self._is_outdated = stamp.weight, True

    def why_live(self, weight: Tensor) -> str | None:
        """If graphs were to freeze it, and read it where it is."""
        if not self.is_on or id(weight) not in self._live:
            return None
        with disable_torch_function():
            if id(weight) in self._lent:
                return why_lent(weight)
            return _why_writes_are_hidden(weight) or _KEEPS_CHANGING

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
        if changed or self._is_outdated:
            self.thaw()

    def thaw(self) -> None:
        for user in list(self.users):
            user.clear()
        for key in self._lent:
            self._live.pop(key, None)
        self._constants, self._stamps, self._lent, self._is_outdated = {}, {}, {}, False

    def retain(self, reachable: Any) -> None:
        """Lets go of every weight that no graph reads, and that is not in `reachable`."""
        read = {id(weight) for user in list(self.users) for weight in user.weights()}

        def is_wanted(weight: Tensor) -> bool:
            return id(weight) in read or weight in reachable

        self._stamps = {key: x for key, x in self._stamps.items() if is_wanted(x.weight)}
        for key in [key for key, weight in self._live.items() if not is_wanted(weight)]:
            del self._live[key]
            self._lent.pop(key, None)
        for constants in self._constants.values():
            constants.retain(is_wanted)


def _why_writes_are_hidden(weight: Tensor) -> str | None:
    """An inference tensor counts none. Sampling a GPU's weight would make each call wait."""
    if device_of(weight).is_discrete:
        return "it is on a GPU"
    return "it was made under torch.inference_mode()" if weight.is_inference() else None


def _has_parameters(stamps: list[Stamp]) -> bool:
    return any(isinstance(x.weight, Parameter) for x in stamps)


def _no_longer_fits(fact: Fact) -> bool:
    """Whether a weight has another layout than its copy."""
    is_ordinary = fact.aspect is aspects.LAYOUT and fact.values[0] and fact.now()[0]
    return bool(is_ordinary) and fact.has_changed()
