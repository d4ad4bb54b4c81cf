"""The names that a piece of code can reach things by."""

import dis
import functools
import importlib.util
import itertools
import re
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

_GLOBAL_OPCODES = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_LONGEST_NAME = 200

_LOOKUPS = {"getattr", "hasattr"}
_TAKING_ANY_NAME = {"vars", "__dict__", "attrgetter", "methodcaller", "__getattribute__"}
_LISTING = _TAKING_ANY_NAME | {"dir", "__reduce_ex__", "__getstate__"}
COMPUTING_NAMES = _LOOKUPS | _TAKING_ANY_NAME
_PLAIN_LOOKUP = re.compile(
    r"(PUSH_NULL )?LOAD_\w+ (LOAD_ATTR )*LOAD_CONST ((LOAD_\w+|BUILD_(LIST|MAP)) )?(PRECALL|CALL)"
)
_CALLING_BACK = {
    *("map", "filter", "iter", "key", "partial", "reduce", "defaultdict", "cache", "lru_cache"),
    *("starmap", "accumulate", "groupby", "takewhile", "dropwhile", "filterfalse"),
    *("call", "methodcaller", "__call__"),
}
_ENDS_OPERANDS = re.compile("JUMP|STORE|POP|RETURN|(IS|COMPARE|CONTAINS)_OP")
_ERRORS_OF_VALUES = {"BaseException", "Exception", "RuntimeError", "IndexError", "LinAlgError"}


class CodeNames(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    """With its strings, any of which `getattr` might be given."""
    passed: frozenset[str]
    """Those that it loads for anything but to call them."""
    imports: tuple[str, ...]
    """With a leading dot for each level of a relative one."""
    nested: tuple[types.CodeType, ...]
    computes_names: bool
    catches_errors: bool
    """Those that an operation raises for its operands' values."""
    compares_identities: bool
    """With anything but None, a bool or an ellipsis."""
    exact_classes: frozenset[str]
    """The names that it compares a `type(...)` with. It is among them if it meets another."""

    @property
    def looks_up(self) -> bool:
        return not _LOOKUPS.isdisjoint(self.globals)

    @property
    def takes_any_name(self) -> bool:
        return not _LISTING.isdisjoint(self.attributes)

    @property
    def may_call_from_c(self) -> bool:
        return not _CALLING_BACK.isdisjoint(self.attributes)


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
        _passed(steps),
        tuple(
            "." * steps[index - 2].argval + step.argval
            for index, step in enumerate(steps)
            if step.opname == "IMPORT_NAME"
        ),
        tuple(x for x in code.co_consts if isinstance(x, types.CodeType)),
        not _TAKING_ANY_NAME.isdisjoint(code.co_names) or _computes_names(steps),
        "suppress" in code.co_names or _catches_errors(steps),
        _compares_identities(steps),
        frozenset(_exact_classes(steps)),
    )


def _passed(steps: list[dis.Instruction]) -> frozenset[str]:
    """A call begins where its function does. Without columns, as in Python 3.10, all are passed."""

    def start(step: Any) -> Any:
        at: Any = getattr(step, "positions", None)
        return (at.lineno, at.col_offset) if at and at.col_offset is not None else step.offset

    calls = {start(step) for step in steps if step.opname.startswith("CALL")}
    loads = (x for x in steps if x.opname.startswith("LOAD_") and type(x.argval) is str)
    return frozenset(x.argval for x in loads if start(x) not in calls)


def _computes_names(steps: list[dis.Instruction]) -> bool:
    return any(
        not _PLAIN_LOOKUP.match(" ".join(x.opname for x in steps[index + 1 : index + 12]))
        for index, step in enumerate(steps)
        if step.opname in _GLOBAL_OPCODES and step.argval in _LOOKUPS
    )


def _compares_identities(steps: list[dis.Instruction]) -> bool:
    operands = (a for a, b in itertools.pairwise(steps) if b.opname == "IS_OP")
    return any(x.opname != "LOAD_CONST" or type(x.argval) is int for x in operands)


def _exact_classes(steps: list[dis.Instruction]) -> Iterator[str]:
    for index, step in enumerate(steps):
        if step.opname in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
            earlier = reversed(steps[max(index - 12, 0) : index])
            operands = itertools.takewhile(lambda x: not _ENDS_OPERANDS.search(x.opname), earlier)
            names = [str(x.argval).replace("__class__", "type") for x in operands]
            if "type" in names:
                at = names.index("type")
                yield from (*names[:at], *names[at + 1 : at + 3])  # `torch.Tensor` may precede it.
                yield from ["type"] * (names.count("type") > 1)


def _catches_errors(steps: list[dis.Instruction]) -> bool:
    bare = "PUSH_EXC_INFO POP_TOP" if "PUSH_EXC_INFO" in dis.opmap else "POP_TOP POP_TOP POP_TOP"
    return bare in " ".join(step.opname for step in steps) or any(
        str(x.argval) in _ERRORS_OF_VALUES
        for index, step in enumerate(steps)
        if step.opname.endswith("EXC_MATCH")
        for x in steps[max(index - 8, 0) : index]
    )


def imported_names(names: CodeNames, scope: dict[str, Any]) -> list[str]:
    """Those of the modules that its import statements give."""
    package = scope.get("__package__")
    full = [
        importlib.util.resolve_name(x, package) for x in names.imports if package or x[0] != "."
    ]
    return [x for name in full for x in (name, name.partition(".")[0])]


def lines_naming(code: types.CodeType, names: Set[Any]) -> dict[int, list[str]]:
    """By line, those of these names that it uses as attributes or variables."""
    lines: dict[int, list[str]] = {}
    line, starts = code.co_firstlineno, dict(dis.findlinestarts(code)) if names else {}
    for step in dis.get_instructions(code) if names else ():
        line = starts.get(step.offset) or line
        if type(step.argval) is str and step.argval in names:
            lines.setdefault(line, []).append(step.argval)
    return lines


def may_be_argument(frame: types.FrameType, local: str) -> bool:
    """Of the call that the frame is making. False only if that plainly takes another local."""
    steps = itertools.takewhile(
        lambda x: x.offset < frame.f_lasti, dis.get_instructions(frame.f_code)
    )
    last = [step for step in steps if step.opname not in ("PRECALL", "EXTENDED_ARG")][-1]
    return last.argval == local or not last.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))


# An environment may also take packages from the system's Python, or from the user's own folder.
_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
)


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
