"""Turns a snapshot into checks that run in C."""

from typing import Any

import torch

from remotetensor._torch.modules import idle_tables
from remotetensor.backend import native
from remotetensor.graph.state import aspects, objects
from remotetensor.graph.state.aspects import Fact
from remotetensor.graph.state.snapshot import Snapshot

_CONSTANT = -1


def _unread_tables(snapshot: Snapshot, with_gradients: bool) -> set[int]:
    """Most of a model's objects are empty tables of hooks, and few of them bear on a call."""
    modules = (x for x in snapshot.constants.values() if issubclass(type(x), torch.nn.Module))
    return {id(table) for x in modules for table in idle_tables(x, with_gradients)}


def constant_guard(fact: Fact, expected: tuple[Any, ...]) -> tuple[Any, ...]:
    """For `native.ConstantGuards`, which borrows it."""
    return fact.aspect.reading, fact.subject, fact.aspect.argument, expected, _CONSTANT, []


class StateGuards:
    """They keep alive all that must stay the same object, and nothing of the arguments."""

    def __init__(self, snapshot: Snapshot, with_gradients: bool) -> None:
        self._indices = {key: index for index, key in enumerate(snapshot.variables)}
        # Equal tuples of numbers and the like are often one object, and that means nothing.
        self._unaliased = {
            key
            for key, value in snapshot.variables.items()
            if isinstance(value, tuple) and all(map(objects.is_stateless, value))
        }
        self.facts: list[Fact] = []
        """Those that involve no variable."""
        variable, constant, unread = [], [], _unread_tables(snapshot, with_gradients)
        for fact in snapshot.facts:
            if id(fact.subject) in snapshot.variables and snapshot.is_unread(fact):
                continue  # As are the `Encoding`s in a tokenizer's output.
            guard = self._lowered(fact, snapshot)
            if guard[4] != _CONSTANT or guard[5]:
                variable.append(guard)
            elif fact.aspect.can_change and id(fact.subject) not in unread:
                self.facts.append(fact)
                constant.append(guard)
        for symbol in snapshot.integers:
            variable.append(self._lowered(Fact(symbol, aspects.ATTRIBUTES, (int, None)), snapshot))
        variable.sort(key=lambda guard: guard[4])  # An object is found before it is looked into.
        constants = list(snapshot.constants.values())
        self._borrowed = (variable, constant, constants)
        self.bind = native.VariableGuards(variable, len(self._indices), constants).bind
        """Gives the variables for some arguments, or None if those are unlike the traced ones."""
        self.hold = native.ConstantGuards(constant).hold
        del self._indices, self._unaliased

    def _lowered(self, fact: Fact, snapshot: Snapshot) -> tuple[Any, ...]:
        """As csrc/bindings/guards.cpp takes it."""
        subject = self._indices.get(id(fact.subject), _CONSTANT)
        if subject == _CONSTANT and self._indices.keys().isdisjoint(map(id, fact.values)):
            return constant_guard(fact, fact.values)
        variables = [self._indices.get(id(value), _CONSTANT) for value in fact.values]
        if subject == _CONSTANT:
            for position, value in enumerate(fact.values):
                if id(value) in self._unaliased and id(value) not in snapshot.varying:
                    variables[position] = _CONSTANT
        expected = tuple(
            x if i == _CONSTANT else None for x, i in zip(fact.values, variables, strict=True)
        )
        reading, argument = fact.aspect[:2]
        known = fact.subject if subject == _CONSTANT else None
        has_variables = any(index != _CONSTANT for index in variables)
        return reading, known, argument, expected, subject, variables if has_variables else []
