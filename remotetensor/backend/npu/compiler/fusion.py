"""Drops what no output needs, and joins each operation on the vector units to its producer."""

from collections import defaultdict

from remotetensor.backend.npu.compiler.ir import Layer, Operation, Origin, Part, Recording, Value


def fuse(recording: Recording) -> list[Layer]:
    groups: list[list[Operation]] = []
    made: set[Value] = set()
    for operation in _needed(recording):
        joins = (
            any(part.value in made for part in operation.reads)
            and not operation.work.matmuls
            and not (operation.host_reason or groups[-1][0].host_reason)
        )
        if not joins:
            groups.append([])
            made = set()
        groups[-1].append(operation)
        made.update(operation.results)

    layers, wanted = [], set(recording.outputs)
    for group in reversed(groups):
        results = [value for operation in group for value in operation.results]
        inside = {value for value in results if value.origin is Origin.COMPUTED}
        sizes: dict[Value, float] = defaultdict(float)
        for value, elements in (part for operation in group for part in operation.reads):
            if value not in inside:
                sizes[value] += elements
        # What several of its operations read is fetched once.
        reads = [Part(value, min(elements, value.elements)) for value, elements in sizes.items()]
        layers.append(Layer(group, reads, [x for x in results if x in wanted]))
        wanted.update(sizes)
    return layers[::-1]


def _needed(recording: Recording) -> list[Operation]:
    needed, wanted = [], set(recording.outputs)
    for operation in reversed(recording.operations):
        # One without results is a read by Python.
        if not operation.results or not wanted.isdisjoint(operation.results):
            needed.append(operation)
            wanted.update(part.value for part in operation.reads)
    return needed[::-1]
