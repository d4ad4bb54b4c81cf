"""The sizes and ints of a function's recent calls. Those that have differed become symbolic."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from remotetensor.backend import native
from remotetensor.graph.state import integers
from remotetensor.graph.state.aspects import Change
from remotetensor.graph.state.integers import Place
from remotetensor.graph.state.snapshot import Snapshot

_REMEMBERED_CALLS, _REMEMBERED_SIGNATURES = 8, 64

# More that vary each in its own way are data, such as a list of tokens.
_MAX_INTEGERS = 16


class Variation(NamedTuple):
    """What a trace makes symbolic, with its values in recent calls, the latest last."""

    sizes: list[list[int]]
    """Each call's, as `input_layouts` lists them."""
    integers: list[tuple[Place, tuple[Any, ...]]]
    may_unroll: bool
    """Whether a loop over a size that may differ in the next call is worth a graph."""

    @property
    def is_static(self) -> bool:
        return not (self.sizes or self.integers)


class History:
    def __init__(self) -> None:
        self._calls: dict[Hashable, list[tuple[list[int], dict[Hashable, int]]]] = {}
        self._counters: dict[Hashable, Place] = {}
        """The ints of the state that calls replace."""
        self._advancing: set[Hashable] = set()
        """Likewise of the variables. A count of 0 is taken for that of a new object."""

    def note(self, variables: dict[int, Any], args: Any) -> tuple[Hashable, bool]:
        """Gives the call's signature, and whether an earlier call had it."""
        return self._note(variables, self._integers(variables, args))

    def variation(self, snapshot: Snapshot, sizes_will_vary: bool) -> Variation:
        """Notes the call too."""
        held = self._integers(snapshot.variables, snapshot.arguments[0])
        calls = self._calls[self._note(snapshot.variables, held)[0]]
        sizes, varying = [x for x, _ in calls], []
        # With no other call to go by, an int that equals a size is taken for a count of tokens.
        counts = {x for x in sizes[0] if x > 1} if sizes_will_vary and len(calls) == 1 else ()
        for key, (place, value) in held.items():
            values = tuple(ints.get(key) for _, ints in calls)
            is_counter = key in self._counters or (key in self._advancing and value != 0)
            if is_counter or value in counts or len(set(values) - {None}) > 1:
                varying.append((place, values))
        return Variation(
            sizes if sizes_will_vary or any(x != sizes[-1] for x in sizes) else [],
            varying if len({values for _, values in varying}) <= _MAX_INTEGERS else [],
            may_unroll=not sizes_will_vary,
        )

    def learn_counters(self, changes: list[Change], snapshot: Snapshot) -> bool:
        """Whether there are new ones."""
        count = len(self._counters) + len(self._advancing)
        changed = {place.key: place for place in integers.changed_by(changes)}
        held = integers.held_by(snapshot.variables.values(), None) if changed else {}
        self._advancing |= {key for key, (x, value) in held.items() if value and x.key in changed}
        self._counters |= {
            k: x for k, x in changed.items() if id(x.subject) not in snapshot.variables
        }
        return len(self._counters) + len(self._advancing) > count

    def _integers(self, variables: dict[int, Any], args: Any) -> dict[Hashable, tuple[Place, int]]:
        held = integers.held_by(variables.values(), args)
        for key, place in self._counters.items():
            if id(place.subject) not in variables and (value := place.read()) is not None:
                held[key] = place, value
        return held

    def _note(self, variables: dict[int, Any], held: dict[Hashable, Any]) -> tuple[Hashable, bool]:
        inputs = [x for x in variables.values() if isinstance(x, Tensor)]
        kinds, sizes = native.input_layouts(inputs)
        signature: Any = kinds, tuple(isinstance(x, Tensor) or type(x) for x in variables.values())
        call = sizes, {key: value for key, (_, value) in held.items()}
        earlier = self._calls.pop(signature, [])
        self._calls[signature] = [*(x for x in earlier if x != call), call][-_REMEMBERED_CALLS:]
        if len(self._calls) > _REMEMBERED_SIGNATURES:
            del self._calls[next(iter(self._calls))]
        return signature, bool(earlier)
