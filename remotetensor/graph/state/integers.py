"""Finds the ints that objects hold, and puts symbols in the place of those that vary."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from remotetensor.graph.state import aspects, objects
from remotetensor.graph.state.aspects import Aspect, Change, Fact, Reading
from remotetensor.graph.state.snapshot import Snapshot

_ASSIGNABLE = (Reading.ITEMS, Reading.ELEMENTS, Reading.ENTRY, Reading.CELL)


class Place(NamedTuple):
    """A position among the values of one of an object's aspects."""

    subject: Any
    aspect: Aspect
    at: int

    @property
    def key(self) -> Hashable:
        return id(self.subject), self.aspect[:2], self.at

    def read(self) -> int | None:
        """None if it no longer holds an int."""
        values = self.aspect.read(self.subject)
        return values[self.at] if self.at < len(values) and type(values[self.at]) is int else None


def _positions(aspect: Aspect, values: tuple[Any, ...]) -> list[int]:
    """Those of the ints, but for a dictionary's keys."""
    every = range(1, len(values), 2) if aspect.reading is Reading.ITEMS else range(len(values))
    return [at for at in every if type(values[at]) is int]


def held_by(variables: Iterable[Any], args: Any) -> dict[Hashable, tuple[Place, int]]:
    """Each under a key that is the same for like variables. Of tuples, only `args` can take one."""
    found: dict[Hashable, tuple[Place, int]] = {}
    for index, subject in enumerate(variables):
        for part, (aspect, slot) in enumerate((objects.aspects_of(subject) or {}).items()):
            is_assignable = slot or (aspect.write and aspect.reading in _ASSIGNABLE)
            if is_assignable or (subject is args and aspect is aspects.ELEMENTS):
                values = aspect.read(subject)
                for at in _positions(aspect, values):
                    found[index, part, at] = Place(subject, aspect, at), values[at]
    return found


def changed_by(changes: Iterable[Change]) -> list[Place]:
    """Those that the call has replaced by others, as it does a count of its steps."""
    return [
        Place(fact.subject, fact.aspect, at)
        for fact, now in changes
        if fact.aspect.reading in _ASSIGNABLE
        for at in _positions(fact.aspect, fact.values)
        if at < len(now) and isinstance(now[at], int) and type(now[at]) is not bool
        if not aspects.same_values(now[at : at + 1], fact.values[at : at + 1])
    ]


def _replaced(values: tuple[Any, ...], by_id: Mapping[int, Any]) -> tuple[Any, ...]:
    return tuple(by_id.get(id(value), value) for value in values)


def _write(subject: Any, aspect: Aspect, before: tuple[Any, ...], after: tuple[Any, ...]) -> None:
    for write, values in aspects.writes(aspect, before, after):
        write(subject, values)


@contextlib.contextmanager
def standing_in(snapshot: Snapshot, symbols: list[tuple[Place, Any]]) -> Iterator[Any]:
    """Gives the positional arguments. To the snapshot, each symbol was there from the start."""
    args, ints = snapshot.arguments[0], {id(x): place.read() for place, x in symbols}
    groups: dict[Hashable, tuple[Place, dict[int, Any]]] = {}
    for place, symbol in symbols:
        snapshot.add_integer(symbol)
        groups.setdefault((id(place.subject), place.aspect), (place, {}))[1][place.at] = symbol
    facts: dict[int, list[Fact]] = {id(place.subject): [] for place, _ in symbols}
    for fact in snapshot.facts if symbols else ():
        facts.get(id(fact.subject), []).append(fact)
    given = args
    try:
        for (subject, aspect, _), by_position in groups.values():
            before = aspect.read(subject)
            after = tuple(by_position.get(at, value) for at, value in enumerate(before))
            if subject is args:
                given = after
                continue
            _write(subject, aspect, before, after)
            known = [x for x in facts[id(subject)] if x.has_changed()]
            for fact in known:
                fact.values = fact.now()
            if not known:  # The code has yet to reach it, and its guard must find the int.
                snapshot.note(subject, aspect)
        yield given
    finally:
        for (subject, aspect, _), _ in groups.values():
            if subject is not args:
                _write(subject, aspect, now := aspect.read(subject), _replaced(now, ints))
        if given is not args:  # Only now, as it would have seemed to change.
            next(x for x in facts[id(args)] if x.aspect is aspects.ELEMENTS).values = given
