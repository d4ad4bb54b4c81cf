"""Objects that a graph cannot follow. They do no harm until code names a way to them."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from remotetensor.backend import native
from remotetensor.graph.ir.dag import GraphError
from remotetensor.graph.state import purity


class Unreadable(GraphError):
    def __init__(self, name: str | None, message: str) -> None:
        super().__init__(message)
        self.name = name


def _why(name: str | None, value: Any) -> str:
    holder = f"`{name}`" if name else "an argument"
    if type(value) is type(native.allocate) and value.__module__ == native.__name__:
        return "remotetensor's own functions cannot be recorded: in a graph, use torch's factories"
    if type(value) is type(len):
        return f"{holder} passes on `{purity.name_of(value)}`, which a graph cannot repeat"
    kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    return f"{holder} holds a {kind}, whose state a graph cannot check"


class Hazards:
    """A holder is a container, the name of an attribute or a variable, or None for the call."""

    def __init__(self, holders: Mapping[int, Sequence[Any]]) -> None:
        """`holders` gives each object's, by id."""
        self._holders = holders
        self._inside: dict[int, Any] = {}
        self._named: dict[str | None, Any] = {}

    def add(self, holder: Any, hazard: Any) -> None:
        if holder is None or type(holder) is str:
            self._named[holder] = hazard
        elif id(holder) not in self._inside:
            self._inside[id(holder)] = hazard
            for further in self._holders.get(id(holder), ()):
                self.add(further, hazard)

    def add_holder(self, holder: Any, value: Any) -> None:
        if id(value) in self._inside:
            self.add(holder, self._inside[id(value)])

    def names(self) -> set[Any]:
        return set(self._named)

    def is_inside(self, container: Any) -> bool:
        return id(container) in self._inside

    def check(self, names: Container[str] | None) -> None:
        """Raises once for each. None stands for all names."""
        for name in self._named:
            if name is None or names is None or name in names:
                raise Unreadable(name, _why(name, self._named.pop(name)))
