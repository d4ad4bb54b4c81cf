"""A recorded call: sizes and dependencies, without values, layouts or dtypes."""

import dataclasses
import enum
from typing import NamedTuple


class Origin(enum.Enum):
    CONSTANT = enum.auto()
    """A weight, or what the compiler can work out from weights."""
    STORED = enum.auto()
    """In DRAM when the graph starts: an input, a cache, or the rows that a look-up names."""
    COMPUTED = enum.auto()


@dataclasses.dataclass(eq=False)
class Value:
    elements: int
    origin: Origin
    format: str | None = None
    """Of a weight that was already quantized."""
    needs_device: bool = False
    """False for inputs and the integers made of them, which the host has before the launch."""


class Part(NamedTuple):
    """Some of a value's elements. A tensor is a list of parts, so slices and joins are free."""

    value: Value
    elements: float


class Matmul(NamedTuple):
    batches: int
    rows: int
    cols: int
    depth: int


class Work(NamedTuple):
    """For the array, and then for the vector units, in elements of each kind."""

    matmuls: tuple[Matmul, ...] = ()
    arithmetic: float = 0
    functions: float = 0
    norms: float = 0
    softmaxes: float = 0
    tasks: int = 0
    """How many times it waits at a barrier. Arithmetic rides on the task before it."""


@dataclasses.dataclass(eq=False)
class Operation:
    name: str
    modules: tuple[str, ...]
    """Those that it ran inside, outermost first."""
    work: Work
    reads: list[Part]
    results: list[Value]
    weights: frozenset[Value] = frozenset()
    """The constants among `reads` that quantizing shrinks."""
    folds: bool = False
    """Whether a unit can apply it to its own results for free: a scale, a bias or a ReLU."""
    host_reason: str | None = None
    overflows: bool = False


class Recording(NamedTuple):
    operations: list[Operation]
    outputs: set[Value]


class Layer(NamedTuple):
    """Operations that run piece by piece together, so that nothing between them is stored."""

    operations: list[Operation]
    reads: list[Part]
    results: list[Value]
