"""The backend of `torch.compile(model, backend="remotetensor")`."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from remotetensor import _torch, profiler
from remotetensor.backend import (
    Device,
    device_for,
    host,
    native,
)
from remotetensor.core.tensor import RemoteTensor
from remotetensor.graph.frontends.importing import import_graph
from remotetensor.graph.ir.info import is_foreign
from remotetensor.graph.passes.moves import why_not_on_one_device
from remotetensor.graph.passes.pipeline import compile_dag
from remotetensor.graph.passes.quantized import assumed_of
from remotetensor.graph.runtime.frozen import Snapshot
from remotetensor.graph.runtime.lowering import Executable
from remotetensor.weights import WrappedWeight
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight

_OPTIONS = ("freeze", "print")


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The options are `freeze`, as in `rt.trace`, and `print`, which shows each compiled graph.

    Inductor's modes choose among code generators that we do not have, so all mean the same here.
    """
    options = options or {}
    if unknown := options.keys() - set(_OPTIONS):
        raise ValueError(f"remotetensor has no option {min(unknown)!r}: it has {_OPTIONS}")
    return _Captured(
        module, example_inputs, bool(options.get("freeze")), bool(options.get("print"))
    )


class _Captured:
    """Dynamo guards its inputs' types, layouts and gradients, but not their devices or identity."""

    def __init__(
        self, module: torch.fx.GraphModule, examples: Sequence[Any], freeze: bool, show: bool
    ) -> None:
        self._module, self._freeze, self._show = module, freeze, show
        self._dag = import_graph(module)
        tensors = [x for x in examples if isinstance(x, torch.Tensor)]
        self._remote = any(isinstance(x, RemoteTensor) for x in tensors)
        # Dynamo has already traced what such a subclass adds to each call.
        self._foreign = next((type(x).__name__ for x in tensors if is_foreign(x)), None)
        with _torch.disable_torch_function():
            if self._foreign:
                self._dag.unsupported = f"an operand is a {self._foreign}"
            elif not all(x.is_cpu for x in tensors):
                self._dag.unsupported = "off the CPU and NPU, each operation is a kernel of its own"
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        self._weights = [
            index
            for index, (node, x) in enumerate(zip(placeholders, examples, strict=True))
            if isinstance(x, torch.nn.Parameter | WrappedWeight)
            or (isinstance(x, torch.Tensor) and _torch.is_buffer_input(node))
        ]
        # Dynamo's guards on each quantized weight's parts would take as long as a token's kernels.
        self._quantized = [i for i in self._weights if isinstance(examples[i], QuantizedWeight)]
        self._kinds = self._read_kinds(examples)
        self._why_not_off_cpu = self._dag.unsupported or why_not_on_one_device(self._dag)
        _torch.drop_guards_on_parts(placeholders, self._quantized)
        self._executables: dict[Any, tuple[Executable, list[weakref.ref[torch.Tensor]]]] = {}
        if show and self._dag.unsupported:
            print(f"graph that runs call by call: {self._dag.unsupported}")

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if reason := self._dag.unsupported or native.active_mode():
            return self._run_eager(inputs, reason)
        device = device_for(inputs) if self._remote else host()
        if not device.is_host and self._why_not_off_cpu:
            return self._run_eager(inputs, self._why_not_off_cpu)
        result_type = RemoteTensor if self._remote else torch.Tensor
        return self._executable_for(inputs, device)(inputs, result_type)

    def _read_kinds(self, inputs: Sequence[Any]) -> list[Hashable]:
        return [assumed_of(inputs[index]) for index in self._quantized]

    def _executable_for(self, inputs: tuple[Any, ...], device: Device) -> Executable:
        # One graph can serve several modules of a class, each with its own weights.
        frozen = [inputs[index] for index in self._weights] if self._freeze else []
        kinds = self._read_kinds(inputs)
        changed = () if self._freeze or kinds == self._kinds else kinds
        key = (device, *map(id, frozen), *changed)
        entry = self._executables.get(key)
        if entry is None or not _are_alive(entry[1]):
            weights = {index: inputs[index] for index in self._weights}
            executable = compile_dag(self._dag, Snapshot(device), self._freeze, weights)
            entry = (executable, [weakref.ref(weight) for weight in frozen])
            kept = {key: old for key, old in self._executables.items() if _are_alive(old[1])}
            self._executables = kept | {key: entry}
            if self._show:
                print(executable)
        return entry[0]

    def _run_eager(self, inputs: tuple[Any, ...], reason: str) -> Sequence[Any]:
        is_ours = self._remote and not self._foreign
        if not is_ours:
            profiler.record_fallback("graph", reason)
        with _torch.enable_torch_function() if is_ours else _torch.disable_torch_function():
            results: Sequence[Any] = self._module(*inputs)
        return results


def _are_alive(references: list[weakref.ref[torch.Tensor]]) -> bool:
    return all(reference() is not None for reference in references)
