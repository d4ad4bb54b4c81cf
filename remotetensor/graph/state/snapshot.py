"""Finds every object that running code can reach, and notes what each held before it could write.

It starts from the function and its arguments, and takes in each piece of code as that begins to
run, with the globals and the attributes that it names.
"""

import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from remotetensor._torch.modules import TABLES_FOR_SAVING
from remotetensor.graph.ir.dag import GraphError
from remotetensor.graph.state import aspects, code_names, objects
from remotetensor.graph.state.aspects import Change, Fact
from remotetensor.graph.state.hazards import Unreadable
from remotetensor.graph.state.variables import find_variables
from remotetensor.graph.state.walk import Walk

_BACK_DOORS = {"__globals__", "__builtins__", "__closure__"}


class Snapshot(Walk):
    def __init__(self, function: Any, arguments: Any, varying: Iterable[Any] = ()) -> None:
        """`varying` is state that is another object in each call, and so is like an argument."""
        self.arguments, self.varying = arguments, {id(value): value for value in varying}
        super().__init__(find_variables([arguments, *self.varying.values()]))
        self.inputs = [x for x in self.variables.values() if isinstance(x, torch.Tensor)]
        self.integers: list[Any] = []
        """The last of the variables: the symbols that stand for ints."""
        self.is_outdated = False
        """Whether code has run that will not run again, as a module's does when it is imported."""
        self.listed: set[int] = set()
        """The ids of what was given to code that may take any attribute, as `vars` does."""
        self.risky_lines: dict[types.CodeType, dict[int, list[str]]] = {}
        """Those that name a way to an unreadable object. They count only if they run."""
        self._entered: set[tuple[types.CodeType, int]] = set()
        self._nested: set[types.CodeType] = set()
        self._noted_whole: set[int] = set()
        for root in (function, arguments):
            self._reach(root, None)
        for root in (function, arguments):
            self._holders[id(root)].append(None)
        self._drain()

    def __contains__(self, value: Any) -> bool:
        """Whether it was there before the code ran."""
        is_old_function = type(value) is types.FunctionType and value.__code__ not in self._nested
        return id(value) in self.constants or id(value) in self.variables or is_old_function

    def unreached(self) -> set[int]:
        """The ids of the `varying` values that the code could not get at after all."""
        return self.varying.keys() & self.variables.keys() - self._holders.keys()

    def is_temporary(self, tensor: torch.Tensor) -> bool:
        """Whether the code made it and its memory, as `from_numpy(numpy.zeros(2))` does."""
        return tensor not in self and not any(objects.is_under(x, tensor) for x in self.arrays())

    def arrays(self) -> list[Any]:
        return list(filter(objects.is_array, (*self.constants.values(), *self.variables.values())))

    def changes(self) -> list[Change]:
        readings = ((fact, fact.now()) for fact in self.facts)
        return [(fact, now) for fact, now in readings if not aspects.same_values(fact.values, now)]

    def undo(self, changes: Sequence[Change]) -> None:
        for fact, now in changes:
            for write, values in aspects.writes(fact.aspect, now, fact.values):
                if write:
                    write(fact.subject, values)

    def is_unread(self, fact: Fact) -> bool:
        """Whether it is of a container that the code would have been stopped from reading."""
        has_variables = any(id(value) in self.variables for value in fact.values)
        return self._unreadable.is_inside(fact.subject) and not has_variables

    def knows(self, code: types.CodeType) -> bool:
        return code in self._functions or code in self._nested

    def has_entered(self, frame: types.FrameType) -> bool:
        return (frame.f_code, id(frame.f_globals)) in self._entered

    def enter(self, frame: types.FrameType, can_watch_lines: bool) -> None:
        """Call it before the frame's code does anything for the first time."""
        code, scope = frame.f_code, frame.f_globals
        self._entered.add((code, id(scope)))
        is_library = code_names.is_library(scope.get("__name__"))
        # A library's plain function, as NumPy's C code calls, has only its globals to read.
        if not (self.knows(code) or (is_library and code.co_freevars in ((), ("__class__",)))):
            raise GraphError(f"`{code.co_name}` was called by way of an object that cannot be read")
        names = code_names.names_of(code)
        self._run.add(code)
        self._nested.update(names.nested)
        risky = self._unreadable.names() & set(code.co_names) if can_watch_lines else set()
        if lines := code_names.lines_naming(code, risky):
            self.risky_lines[code] = lines
        unread = {name for some in lines.values() for name in some}
        if code is torch.nn.Module.__init__.__code__:  # As when a list of layers is sliced.
            unread |= TABLES_FOR_SAVING
        self.mention(names.attributes - unread)
        if not code_names.is_framework(scope.get("__name__")):
            self._passed |= names.passed
            self._may_call_from_c |= names.may_call_from_c
        for function in list(self._functions.get(code, {}).values()):
            self._open_function(function)
        imported = code_names.imported_names(names, scope)
        found: list[tuple[Any, Any]] = [(None, x) for name in imported for x in self.module(name)]
        for name in names.globals:
            values = self._entry(scope, name) or self._entry(frame.f_builtins, name)
            found += [(name, value) for value in values]
        found += self._held_modules
        if not is_library:
            self._follow_users_code(found, names)
        else:
            if "sys" in names.globals and "modules" in names.attributes:
                listed = (scope.get("__name__"), *names.attributes)
                found += [(None, sys.modules[x]) for x in listed if x in sys.modules]
            self._follow_by_name(found, names.attributes)
        self._drain()

    def _follow_users_code(self, found: list[tuple[Any, Any]], names: code_names.CodeNames) -> None:
        """With more care than a library's, of which there is too much."""
        self.computes_names |= names.computes_names
        self._follow_by_name(found, names.attributes, names.looks_up)
        if names.computes_names:
            self._drain()
            self._follow_by_name(found, self._texts | names.attributes, names.looks_up)
            self.note_globals(value for _, value in found)
        doors = [("modules", "sys.modules") for _, value in found if value is sys.modules]
        for name, door in (*doors, *((x, x) for x in _BACK_DOORS & names.attributes)):
            raise Unreadable(name, f"it reads `{door}`, which a graph cannot follow")

    def note_globals(self, values: Iterable[Any]) -> None:
        """All those of the libraries' modules among them, as a computed name could be any."""
        for module in filter(code_names.is_library_module, values):
            if id(module) not in self._noted_whole:
                self._noted_whole.add(id(module))
                self.note(aspects.ATTRIBUTES.read(module)[1], aspects.ITEMS)

    def module(self, name: str) -> tuple[Any, ...]:
        """The one that an import gives, if it is loaded."""
        if name in sys.modules and code_names.is_framework(name):
            return (sys.modules[name],)
        return self._entry(sys.modules, name)

    def add(self, values: Iterable[Any], code: types.CodeType) -> None:
        """For the modules and names that some code has come by in ways that were not foreseen."""
        texts, modules = [], []
        for value in values:
            if type(value) is str:
                texts += code_names.names_in(value)
            elif issubclass(type(value), types.ModuleType):
                modules.append((None, value))
        if modules or not self.names.issuperset(texts):
            self.mention(texts)
            self._follow_by_name(modules, {*code_names.names_of(code).attributes, *texts})
            self._drain()

    def add_integer(self, symbol: Any) -> None:
        if id(symbol) not in self.variables:
            self.integers.append(symbol)
            self.variables[id(symbol)] = symbol
            self._holders[id(symbol)] = []  # So that it is never looked into.

    def include(self, value: Any) -> None:
        self._reach(value, None)
        self._drain()
