"""Lets a graph serve a library's object that differs only in private flags that it never named.

`generate` sets one on a cache that it is handed, so a second turn would trace its steps again.
"""

import functools
from collections.abc import Sequence, Set
from typing import Any

from remotetensor.graph.state import aspects, code_names, objects
from remotetensor.graph.state.aspects import Change, Fact
from remotetensor.graph.state.snapshot import Snapshot


def overlook_unnamed(snapshot: Snapshot, changes: Sequence[Change]) -> None:
    """Only on the arguments themselves, since each costs a call of Python in every replay."""
    if snapshot.computes_names:
        return
    args, kwargs = snapshot.arguments
    given = (x for x in (*args, *kwargs.values()) if _may_have_flags(x, snapshot))
    tables = {id(aspects.ATTRIBUTES.read(x)[1]) for x in given}
    tables &= snapshot.variables.keys() - snapshot.listed - {id(x.subject) for x, _ in changes}
    named = frozenset(x for x in snapshot.names if x.startswith("_"))
    aspect = aspects.called(functools.partial(_read, named))
    for at, fact in enumerate(snapshot.facts):
        if id(fact.subject) in tables and fact.aspect is aspects.ITEMS:
            values = _read(named, aspects.as_dict(fact.values))
            snapshot.facts[at] = Fact(fact.subject, aspect, tuple(values))


def _may_have_flags(value: Any, snapshot: Snapshot) -> bool:
    home = type(value).__module__
    is_librarys = code_names.is_library(home) and not code_names.is_framework(home)
    # A class in C, such as SimpleNamespace, may compare or show attributes that no code names.
    is_in_python = objects.base_in_c(type(value)) is object
    return is_librarys and is_in_python and id(value) not in snapshot.listed


def _read(named: Set[str], table: dict[Any, Any]) -> list[Any]:
    flat: list[Any] = []
    for name, value in table.items():
        if type(value) is not bool or name in named or not str(name).startswith("_"):
            flat += name, value
    return flat
