"""Adds up the squares, or the outer products, of the rows that each weight multiplies."""

from collections.abc import Set
from dataclasses import dataclass

import torch
from torch import Tensor

from remotetensor.model.calibration.matmuls import linear

_BAND = 256  # The rows of a matrix of products that are computed together.

Place = tuple[str, int]
"""A weight's name, and which matrix of it."""


@dataclass
class Sum:
    rows: int
    total: Tensor
    """[cols], or [cols, cols] of which only the upper triangle is complete."""

    def __add__(self, other: "Sum") -> "Sum":
        return Sum(self.rows + other.rows, self.total + other.total)


class Sums:
    """Weights that take one input in turn, such as attention's projections, share its matrix."""

    def __init__(self, wanted: Set[str], budget: int) -> None:
        self.squares: dict[Place, Sum] = {}
        self.wanted = set(wanted)
        """The weights that get a matrix. Those that `budget` bytes have no room for leave it."""
        self._room = budget
        self._products: dict[tuple[str, ...], Sum] = {}
        self._input: Tensor | None = None
        self._users: list[Place] = []

    def is_latest(self, rows: Tensor) -> bool:
        return self._input is not None and torch.equal(rows, self._input)

    def add(self, place: Place, rows: Tensor) -> None:
        if not self.is_latest(rows):
            self.flush()
            self._input = rows.clone()
        self._users.append(place)

    def flush(self) -> None:
        rows, users, self._input, self._users = self._input, self._users, None, []
        if rows is None:
            return
        squares = Sum(len(rows), rows.square().sum(0).double())
        for place in users:
            self.squares[place] = (
                self.squares[place] + squares if place in self.squares else squares
            )
        names = tuple(name for name, _ in users)
        if self.wanted.intersection(names) and (products := self._matrix(names, rows.size(1))):
            products.rows += len(rows)
            columns = rows.T.contiguous()
            for start in range(0, len(columns), _BAND):
                band = slice(start, start + _BAND)
                products.total[band, start:] += linear(columns[band], columns[start:])

    def _matrix(self, names: tuple[str, ...], cols: int) -> Sum | None:
        if names not in self._products:
            size = cols * cols * torch.float32.itemsize
            # The first weight is exempt, so that every pass finishes one.
            first = self.wanted.intersection(next(iter(self._products), names))
            if size > self._room and first.isdisjoint(names):
                self.wanted.difference_update(names)
                return None
            self._room -= size
            self._products[names] = Sum(0, torch.zeros(cols, cols, dtype=torch.float32))
        return self._products[names]

    def products(self, name: str) -> Sum | None:
        found = [x for names, x in self._products.items() for _ in range(names.count(name))]
        return sum(found[1:], found[0]) if found else None
