"""Keeps results on chip between layers, as far as they fit."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from remotetensor.backend.npu.compiler.ir import Layer, Origin, Value


class OnChipMemory:
    """Spills first what is needed last. A compiler knows the future, so it can."""

    def __init__(
        self,
        capacity: float,
        layers: Sequence[Layer],
        outputs: set[Value],
        widths: Mapping[Value, float],
    ) -> None:
        self._capacity, self._outputs, self._widths = capacity, outputs, widths
        self._held: dict[Value, float] = {}
        self._uses: dict[Value, deque[int]] = defaultdict(deque)
        for index, layer in enumerate(layers):
            for part in layer.reads:
                self._uses[part.value].append(index)

    def fetched_by(self, layer: Layer) -> float:
        """The bytes of activations that it reads from DRAM."""
        return sum(
            elements * (self._widths[value] - self._held.get(value, 0) / value.elements)
            for value, elements in layer.reads
            if elements and value.origin is not Origin.CONSTANT
        )

    def store_results_of(self, layer: Layer) -> float:
        """Returns the bytes that go to DRAM: outputs, and whatever has to make room."""
        for value, _ in layer.reads:
            self._uses[value].popleft()
            if not self._uses[value]:
                self._held.pop(value, None)
        written = 0.0
        for value in layer.results:
            if value.origin is Origin.COMPUTED:
                size = value.elements * self._widths[value]
                written += size if value in self._outputs else 0
                if self._uses[value]:
                    self._held[value] = size
        return written + self._spill(self._capacity)

    def flush(self) -> float:
        """Returns the bytes that go to DRAM when the graph ends early."""
        return self._spill(0)

    def _spill(self, capacity: float) -> float:
        written, excess = 0.0, sum(self._held.values()) - capacity
        for value in sorted(self._held, key=lambda value: -self._uses[value][0]):
            if excess <= 0:
                break
            moved = min(excess, self._held[value])
            excess -= moved
            written += 0 if value in self._outputs else moved
            self._held[value] -= moved
            if not self._held[value]:
                del self._held[value]
        return written
