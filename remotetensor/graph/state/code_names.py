"""The names that a piece of code can reach things by."""

import dis
import functools
import importlib.util
import itertools
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_GLOBAL_OPCODES = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_LONGEST_NAME = 200


class CodeNames(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    """With its strings, any of which `getattr` might be given."""
    imports: tuple[str, ...]
    """With a leading dot for each level of a relative one."""
    nested: tuple[types.CodeType, ...]


def names_in(text: str) -> list[str]:
    """As `attrgetter` and `get_submodule` would take it apart."""
    return text.split(".") if len(text) <= _LONGEST_NAME else []


def _strings(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield from names_in(constant)
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _strings(item)


@functools.lru_cache(4096)
def names_of(code: types.CodeType) -> CodeNames:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return CodeNames(
        frozenset(step.argval for step in steps if step.opname in _GLOBAL_OPCODES),
        frozenset((*code.co_names, *_strings(code.co_consts))),
        tuple(
            "." * steps[index - 2].argval + step.argval
            for index, step in enumerate(steps)
            if step.opname == "IMPORT_NAME"
        ),
        tuple(x for x in code.co_consts if isinstance(x, types.CodeType)),
    )


def imported_modules(names: CodeNames, scope: dict[str, Any]) -> list[types.ModuleType]:
    """Those that its import statements give, of the ones that are loaded."""
    package = scope.get("__package__")
    full = [
        importlib.util.resolve_name(x, package) for x in names.imports if package or x[0] != "."
    ]
    return [
        sys.modules[x] for name in full for x in (name, name.partition(".")[0]) if x in sys.modules
    ]


def line_naming(code: types.CodeType, name: str | None) -> int:
    line = code.co_firstlineno
    starts = dict(dis.findlinestarts(code))
    for step in dis.get_instructions(code):
        line = starts.get(step.offset) or line
        if step.argval == name:
            return line
    return code.co_firstlineno


def may_be_argument(frame: types.FrameType, local: str) -> bool:
    """Of the call that the frame is making. False only if that plainly takes another local."""
    steps = itertools.takewhile(
        lambda x: x.offset < frame.f_lasti, dis.get_instructions(frame.f_code)
    )
    last = [step for step in steps if step.opname not in ("PRECALL", "EXTENDED_ARG")][-1]
    return last.argval == local or not last.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))


_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def is_framework(module_name: object) -> bool:
    """Python's, torch's or ours: never the line to show a user."""
    package = str(module_name).partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "remotetensor")


def is_library(module_name: object) -> bool:
    module = sys.modules.get(str(module_name))
    path = vars(module).get("__file__") if module else None
    return is_framework(module_name) or str(path).startswith(_INSTALLED)


def is_library_module(value: object) -> bool:
    is_module = issubclass(type(value), types.ModuleType)
    return is_module and is_library(object.__getattribute__(value, "__dict__").get("__name__"))
