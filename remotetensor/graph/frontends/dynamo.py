"""The backend of `torch.compile(model, backend="remotetensor")`."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from remotetensor import profiler
from remotetensor._torch.compiler import drop_guards_on_parts, is_buffer_input
from remotetensor._torch.modes import disable_torch_function, enable_torch_function
from remotetensor.backend import Device, device_for, device_of, host, native
from remotetensor.core.tensor import RemoteTensor
from remotetensor.graph.frontends.fx_import import import_graph
from remotetensor.graph.passes.freezing import FrozenConstants
from remotetensor.graph.runtime.cache import GraphCache
from remotetensor.graph.runtime.guards import quantization_of
from remotetensor.graph.runtime.runner import Capture, Runner
from remotetensor.weights.base import WrappedWeight, is_foreign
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
    freeze, show = (bool(options.get(name)) for name in _OPTIONS)
    return _Imported(module, example_inputs, freeze, show)


class _Imported:
    """Dynamo guards its inputs' types, layouts and gradients, but not their devices or identity."""

    def __init__(
        self, module: torch.fx.GraphModule, examples: Sequence[Any], freeze: bool, show: bool
    ) -> None:
        self._dag, self._freeze, self._cache = import_graph(module), freeze, GraphCache(show=show)
        tensors = [x for x in examples if isinstance(x, torch.Tensor)]
        self._remote = any(isinstance(x, RemoteTensor) for x in tensors)
        # Dynamo has already traced what such a subclass adds to each call.
        foreign: Any = [f"an operand is a {type(x).__name__}" for x in tensors if is_foreign(x)]
        reasons = foreign or [device_of(x).supports_graphs().reason for x in tensors]
        self._dag.fallback_reason = next(filter(None, reasons), self._dag.fallback_reason)
        self._run_module = functools.partial(_run_module, module, self._remote and not foreign)
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        self._weights = [
            index
            for index, (node, x) in enumerate(zip(placeholders, examples, strict=True))
            if isinstance(x, torch.nn.Parameter | WrappedWeight)
            or (isinstance(x, torch.Tensor) and is_buffer_input(node))
        ]
        # Dynamo's guards on each quantized weight's parts would take as long as a token's kernels.
        self._quantized = [i for i in self._weights if isinstance(examples[i], QuantizedWeight)]
        drop_guards_on_parts(placeholders, self._quantized)
        if show and self._dag.fallback_reason:
            print(Runner(self._capture(examples, host())))

    def __call__(self, *inputs: Any) -> Any:
        if reason := self._dag.fallback_reason or native.active_mode():
            return self._run_module(reason, inputs)
        device = device_for(inputs) if self._remote else host()
        # One graph can serve several modules of a class, each with its own weights.
        key = (device, *[id(inputs[i]) for i in self._weights]) if self._freeze else device
        return self._cache.get(key, inputs, lambda: self._capture(inputs, device))(inputs)

    def _capture(self, inputs: Sequence[Any], device: Device) -> Capture:
        run_module, quantized = self._run_module, self._quantized
        kinds = [quantization_of(inputs[i]) for i in quantized]
        capture = Capture(
            self._dag,
            self._dag.output.call.args,
            FrozenConstants(device),
            self._freeze,
            fallback=lambda runner, given: run_module(str(runner.fallback_reason), given),
            weights={index: inputs[index] for index in self._weights},
            result_type=RemoteTensor if self._remote else torch.Tensor,
            may_need_gradients=False,
        )
        if self._freeze:  # The key holds their ids.
            weights = list(map(weakref.ref, capture.weights.values()))
            capture.state_guards.append(lambda: all(weight() is not None for weight in weights))
        elif quantized:
            capture.serves = lambda given: [quantization_of(given[i]) for i in quantized] == kinds
        return capture


def _run_module(module: torch.fx.GraphModule, is_ours: bool, reason: str, inputs: Any) -> Any:
    if not is_ours:
        profiler.record_fallback("graph", reason)
    with enable_torch_function() if is_ours else disable_torch_function():
        return module(*inputs)
