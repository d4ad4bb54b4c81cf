"""Times a compiled graph's layers. docs/npu.md gives the rules and their assumptions."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from remotetensor.backend import _native as native
from remotetensor.backend.npu.compiler.ir import Layer, Operation, Origin, Value
from remotetensor.backend.npu.compiler.memory import OnChipMemory
from remotetensor.backend.npu.hardware import Hardware
from remotetensor.backend.npu.settings import settings

_HALF = 2.0
# Bytes for each weight. Four-bit weights have a float16 scale for each 128.
_WIDTHS = {None: _HALF, "int8": 1.0, "int4": 0.5 + _HALF / 128}


class Step(NamedTuple):
    """One operation's share of the time. Its parts come one after another."""

    name: str
    modules: tuple[str, ...]
    array_seconds: float = 0.0
    vector_seconds: float = 0.0
    waiting_seconds: float = 0.0
    """For DMA that nothing hides."""
    overhead_seconds: float = 0.0
    host_seconds: float = 0.0
    dma_seconds: float = 0.0
    """Hidden or not, so no part of the sum."""
    dma_bytes: float = 0.0
    multiply_adds: int = 0

    @property
    def seconds(self) -> float:
        working = self.array_seconds + self.vector_seconds + self.host_seconds
        return working + self.waiting_seconds + self.overhead_seconds


class Schedule:
    """For the hardware in force. `weights` is the format of those that have none of their own."""

    def __init__(self, layers: Sequence[Layer], outputs: set[Value], weights: str | None) -> None:
        self._hardware = hardware = settings().hardware
        self._widths: dict[Value, float] = defaultdict(lambda: _HALF)
        for layer in layers:
            for value in (x for operation in layer.operations for x in operation.weights):
                self._widths[value] = _WIDTHS[value.format or weights]
            if self._is_integer(layer):
                self._widths.update(dict.fromkeys(layer.results, _WIDTHS["int8"]))
        # The other half is for the weights and the results of the running layer.
        capacity = hardware.tiles * hardware.on_chip_bytes / 2
        self._memory = OnChipMemory(capacity, layers, outputs, self._widths)
        self._prefetched_seconds = 0.0

        self.steps = [Step("launch", (), overhead_seconds=hardware.launch_seconds)]
        for layer in layers:
            on_host = layer.operations[0].host_reason
            self.steps += [self._on_host(layer)] if on_host else self._on_device(layer)
        read = dict.fromkeys(part.value for layer in layers for part in layer.reads)
        constants = (x for x in read if x.origin is Origin.CONSTANT)
        self.weight_bytes = round(sum(x.elements * self._widths[x] for x in constants))

    def _is_integer(self, layer: Layer) -> bool:
        head = layer.operations[0]
        widths = {self._widths[value] for value in head.weights}
        return bool(head.work.matmuls) and widths == {_WIDTHS["int8"]}

    def _on_host(self, layer: Layer) -> Step:
        """The graph ends before it, and another is launched after it."""
        written = self._memory.flush()
        self._memory.store_results_of(layer)
        self._memory.flush()
        self._prefetched_seconds = 0.0
        elements = sum(x.elements for x in layer.reads) + sum(x.elements for x in layer.results)
        dma = native.npu_dma_seconds(written)
        return Step(
            layer.operations[0].name,
            layer.operations[0].modules,
            waiting_seconds=dma,
            overhead_seconds=self._hardware.launch_seconds,
            host_seconds=native.npu_host_seconds(round(elements * _HALF)),
            dma_seconds=dma,
            dma_bytes=written,
        )

    def _on_device(self, layer: Layer) -> list[Step]:
        hardware, matmuls = self._hardware, layer.operations[0].work.matmuls
        constants = (part for part in layer.reads if part.value.origin is Origin.CONSTANT)
        weights = round(sum(elements * self._widths[value] for value, elements in constants))
        activations = round(self._memory.fetched_by(layer))
        array, loaded = 0.0, float(activations + weights)
        for matmul in matmuls:
            seconds, traffic = native.npu_matmul_cost(
                *matmul, activations, weights, self._is_integer(layer)
            )
            array, loaded = array + seconds, max(loaded, traffic)
        written = self._memory.store_results_of(layer)

        steps = list(_vector_steps(layer.operations, hardware))
        ahead = min(self._prefetched_seconds, native.npu_dma_seconds(weights))
        streaming = native.npu_dma_seconds(weights) - ahead
        # The array works while its weights arrive, but nothing hides what did not fit on chip.
        spilling = native.npu_dma_seconds(loaded - weights + written)
        steps[0] = steps[0]._replace(
            array_seconds=array,
            waiting_seconds=max(streaming - array, 0.0) + spilling,
            dma_seconds=ahead + streaming + spilling,
            dma_bytes=loaded + written,
            multiply_adds=sum(map(math.prod, matmuls)),
        )
        # Idle DMA fetches later weights. Every tile needs a copy, so one tile's half is the limit.
        idle = sum(step.seconds for step in steps) - streaming - spilling
        room = native.npu_dma_seconds(hardware.on_chip_bytes / 2)
        self._prefetched_seconds = min(self._prefetched_seconds - ahead + idle, room)
        return [step for step in steps if step.seconds or step.dma_bytes]


def _vector_steps(operations: Sequence[Operation], hardware: Hardware) -> Iterator[Step]:
    for index, operation in enumerate(operations):
        work = operation.work
        count = (
            (0 if index and operation.folds else work.arithmetic)
            + work.functions * hardware.function_cost
            + work.norms * hardware.norm_cost
            + work.softmaxes * hardware.softmax_cost
        )
        yield Step(
            operation.name,
            operation.modules,
            vector_seconds=native.npu_vector_seconds(count),
            overhead_seconds=max(work.tasks, index == 0) * hardware.layer_seconds,
        )
