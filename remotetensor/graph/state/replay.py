"""Does again what traced code did in Python: it makes the result, and the same changes to state."""

import collections
import functools
import operator
import types
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy
import torch

from remotetensor.graph.ir.dag import GraphError
from remotetensor.graph.state import aspects, objects
from remotetensor.graph.state.aspects import Fact

_Place = tuple[int, int]
"""A group of values, and a position in it."""
_VARIABLES, _OUTPUTS, _CONSTANTS, _MADE = range(4)

_EMPTY_AT_FIRST = (
    *(object, types.SimpleNamespace, list, set, dict, bytearray),
    *(collections.OrderedDict, collections.defaultdict),
)
_MADE_OF_PARTS = {slice: slice, types.MethodType: types.MethodType}
_IMMUTABLE = (type, types.ModuleType, range, complex, numpy.generic, int, float, str, bytes)


class Replay:
    """An object that the code made is made anew in each call. Any other stays the same object."""

    def __init__(
        self,
        is_output: Callable[[Any], bool],
        variables: Sequence[int] = (),
        constants: Container[Any] = (),
        attributes_of: Callable[[Any], dict[str, Any]] = lambda _: {},
    ) -> None:
        """`variables` are ids. `constants` holds the other objects that were there before.

        `attributes_of` gives those that the code has set on an output.
        """
        self._is_output, self._existing, self._attributes_of = is_output, constants, attributes_of
        self._places: dict[int, _Place] = {key: (_VARIABLES, i) for i, key in enumerate(variables)}
        self._variable_count = len(variables)
        self.outputs: list[Any] = []
        """The values that the graph must compute."""
        self._constants: list[Any] = []
        self._steps: list[tuple[Callable[..., Any], list[_Place]]] = []
        self._seen: list[Any] = []  # Keeps their ids from being used again.

    def add_change(self, fact: Fact, values: Sequence[Any]) -> None:
        if fact.aspect.write is None:
            raise GraphError(f"it changes a {type(fact.subject).__name__}, which a graph cannot")
        subject, kept = self._place(fact.subject, True), set(map(id, fact.values))
        for write, given in aspects.writes(fact.aspect, fact.values, values):
            for value in given:
                if id(value) in kept:
                    self._place(value, True)
            if write is aspects.set_items:  # The commonest, and so without a frame of Python.
                put = aspects.dict_class(fact.subject).__setitem__
                for item in zip(given[::2], given[1::2], strict=True):
                    self._step(put, [subject, *map(self._place, item)])
            else:
                self._write(write, subject, given)

    def finish(
        self, result: Any
    ) -> tuple[list[Any], Callable[[Sequence[Any], Sequence[Any]], Any]]:
        """The outputs, and a function from their values and the variables to the result.

        It ignores any values after those.
        """
        last = self._place(result)
        sizes = (self._variable_count, len(self.outputs), len(self._constants))
        starts = [sum(sizes[:group]) for group in range(4)]
        if not self._steps and last[0] == _OUTPUTS:
            return self.outputs, lambda outputs, variables: outputs[last[1]]
        steps = [(step, [starts[g] + i for g, i in places]) for step, places in self._steps]
        getters = [(step, _picker(at)) for step, at in steps]
        at = starts[last[0]] + last[1]
        run = functools.partial(_run, self._constants, getters, at, len(self.outputs))
        return self.outputs, run

    def _place(self, value: Any, existed: bool = False) -> _Place:
        if id(value) not in self._places:
            self._seen.append(value)
            if self._is_output(value):
                self._places[id(value)] = _appended(_OUTPUTS, self.outputs, value)
                for attribute in self._attributes_of(value).items():
                    self._step(setattr, list(map(self._place, (value, *attribute))))
            elif existed or value in self._existing or _is_immutable(value):
                self._places[id(value)] = _appended(_CONSTANTS, self._constants, value)
            else:
                self._make(value)
        return self._places[id(value)]

    def _step(self, function: Callable[..., Any], places: list[_Place]) -> _Place:
        return _appended(_MADE, self._steps, (function, places))

    def _write(self, write: Any, subject: _Place, values: Sequence[Any]) -> None:
        self._step(lambda x, *given: write(x, given), [subject, *map(self._place, values)])

    def _make(self, value: Any) -> None:
        cls, parts = type(value), objects.aspects_of(value) or {}
        base = objects.base_in_c(cls)
        contents = {aspect: aspect.read(value) for aspect in parts}
        table = contents.pop(aspects.ATTRIBUTES, (None, None))[1]
        make: Callable[..., Any]
        given: Sequence[Any] = ()
        if issubclass(base, tuple | frozenset):
            make, given = lambda *items: base.__new__(cls, items), contents.popitem()[1]
        elif cls in _MADE_OF_PARTS:
            make, given = _MADE_OF_PARTS[cls], contents.popitem()[1]
        elif cls is collections.deque:
            make, given = lambda maxlen: cls((), maxlen), contents.pop(next(iter(contents)))
        elif cls is numpy.ndarray and parts and value.base is None:
            make, contents = value.copy, {}
        elif base in _EMPTY_AT_FIRST and not hasattr(cls, "__del__"):
            make = functools.partial(base.__new__, cls)
        else:
            raise GraphError(f"it makes {value!r:.80}, which outlives the call")
        made = self._step(make, list(map(self._place, given)))
        made = self._places.setdefault(id(value), made)  # A tuple may lead back to itself.
        if table:
            own = self._places[id(table)] = self._step(_instance_dict, [made])
            self._write(aspects.ITEMS.write, own, aspects.ITEMS.read(table))
        for aspect, values in contents.items():
            if values:
                self._write(aspect.write, made, values)


def _appended(group: int, values: list[Any], value: Any) -> _Place:
    values.append(value)
    return group, len(values) - 1


def _picker(positions: list[int]) -> Callable[[list[Any]], Any]:
    """It always gives a sequence, which `itemgetter` does not for a single position."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _instance_dict(value: Any) -> Any:
    return aspects.ATTRIBUTES.read(value)[1]


def _is_immutable(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return not (value.__closure__ or value.__defaults__ or value.__kwdefaults__)
    is_new_state = type(value) in (object, torch.Generator)
    return not is_new_state and (objects.is_stateless(value) or issubclass(type(value), _IMMUTABLE))


def _run(
    constants: list[Any],
    steps: list[Any],
    last: int,
    output_count: int,
    outputs: Sequence[Any],
    variables: Sequence[Any],
) -> Any:
    values = [*variables, *outputs[:output_count], *constants]
    for step, pick in steps:
        values.append(step(*pick(values)))
    return values[last]
