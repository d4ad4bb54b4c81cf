"""Finds the modules that the calling code runs inside, or that a graph's step was recorded in.

It reads Python's stack. Hooks would change the model, or what torch.compile makes of it.
"""

import itertools
import sys
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch.nn import Module

from remotetensor._torch.modules import MODULE_CALL
from remotetensor._torch.profiling import uncompiled, uncompiled_name
from remotetensor.profiler.source_lines import Line, telling_lines


class Origin(NamedTuple):
    """Where a graph's step was recorded. It says nothing of the code that called the graph."""

    lines: tuple[Line, ...] = ()
    modules: tuple[weakref.ref[Module], ...] = ()
    paths: tuple[tuple[str, str], ...] = ()
    """In place of `modules` where one graph serves many of a class: each one's path and class."""

    @staticmethod
    def here(boundary: types.CodeType) -> "Origin":
        """Of the calling code, inside the latest call of `boundary`."""
        stack = frames(boundary)
        modules = tuple(map(weakref.ref, running_modules(stack)))
        return Origin(telling_lines(map(line_of, stack)), modules)

    def shared_with(self, others: Iterable["Origin"]) -> "Origin":
        """For a step that does the work of them all: the modules that hold each."""
        modules, paths = self.modules, self.paths
        for other in others:
            modules = tuple(x for x in modules if any(x is y for y in other.modules))
            paths = tuple(x for x in paths if x in other.paths)
        return Origin(self.lines, modules, paths)


NOWHERE = Origin()


def frames(boundary: types.CodeType | None = None) -> list[types.FrameType]:
    """From the innermost, but not the caller's: in a cycle, they would keep their tensors alive."""
    found, frame = [], sys._getframe(1).f_back
    while frame and frame.f_code is not boundary:
        found.append(frame)
        frame = frame.f_back
    return found


def line_of(frame: types.FrameType) -> Line:
    return frame.f_code.co_filename, frame.f_lineno


def running_modules(stack: Iterable[types.FrameType]) -> list[Module]:
    """From the outermost."""
    modules, is_known = [], False
    for frame in reversed([x for x in stack if x.f_code.co_name in ("forward", MODULE_CALL)]):
        code = frame.f_code
        # Reading a frame's variables keeps their values alive, and a `forward`'s are large.
        if code.co_argcount and (code.co_name == MODULE_CALL or not is_known):
            owner = frame.f_locals.get(code.co_varnames[0])
            if isinstance(owner, Module):
                modules.append(uncompiled(owner))
        is_known = code.co_name == MODULE_CALL
    return modules


class _Names:
    def __init__(self, root: Module) -> None:
        named = [(uncompiled_name(name), module) for name, module in root.named_modules()]
        self.by_id = {id(module): name for name, module in named}
        self.title, self.prefix = type(root).__name__, ""
        self._classes = {name: type(uncompiled(module)).__name__ for name, module in named}

    def set_apart(self, others: Sequence["_Names"]) -> None:
        """Two models' submodules of one name, as a teacher's and a student's, are not summed."""
        if any(self.by_id.keys() <= x.by_id.keys() for x in others):
            return  # It is a part of one, called alone.
        own = {name for name in self.by_id.values() if name}
        if any(not own.isdisjoint(x.by_id.values()) for x in others):
            numbered = (f"{self.title}#{number}" for number in itertools.count(2))
            titles, taken = itertools.chain([self.title], numbered), {x.title for x in others}
            self.title = next(title for title in titles if title not in taken)
            self.prefix = f"{self.title}."

    def of_paths(self, outer: str, paths: Sequence[tuple[str, str]]) -> list[str]:
        """For paths that pass through the module named `outer`, it is not known where."""
        first, class_name = paths[0]
        parts = first.split(".")
        for count in range(1, len(parts) + 1):
            start = ".".join(parts[:count])
            found = [f"{outer}.{path}".strip(".") for path in _inside(start, paths)]
            if self._classes.get(found[0]) == class_name:
                return [name for name in found if name in self._classes]
        return []


class ModuleStack:
    """Names modules: the outermost by its class, and the rest as its `named_modules` does."""

    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[Module, _Names] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A profile is pickled without the models."""
        return ModuleStack, ()

    def current(self) -> tuple[str, ...]:
        return self.names(running_modules(frames()), NOWHERE)

    def names(self, running: Sequence[Module], origin: Origin) -> tuple[str, ...]:
        """Of the running modules, and then of those that a step was recorded in."""
        modules = [*running, *(x for ref in origin.modules if (x := ref()) is not None)]
        if not modules:
            return _from_paths(origin.paths) if origin.paths else ()
        root = modules[0]
        if (names := self._names.get(root)) is None:
            names = _Names(root)
            names.set_apart(list(self._names.values()))
            self._names[root] = names
        found = [names.by_id.get(id(module)) for module in modules]
        if origin.paths and found[-1] is not None:
            found += names.of_paths(found[-1], origin.paths)
        return (names.title, *dict.fromkeys(names.prefix + name for name in found if name))


def _inside(start: str, paths: Sequence[tuple[str, str]]) -> list[str]:
    """What follows `start` in each path that begins with it."""
    return [path[len(start) + 1 :] for path, _ in paths if f"{path}.".startswith(f"{start}.")]


def _from_paths(paths: Sequence[tuple[str, str]]) -> tuple[str, ...]:
    start, class_name = paths[0]
    return (class_name, *dict.fromkeys(filter(None, _inside(start, paths))))
