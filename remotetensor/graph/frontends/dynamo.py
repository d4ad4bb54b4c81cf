"""The backend of `torch.compile(model, backend="remotetensor")`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from remotetensor import profiler
from remotetensor._torch.compiler import drop_guards_on_parts, ends_in_a_break, module_table_of
from remotetensor._torch.modes import disable_torch_function, enable_torch_function
from remotetensor.backend import device_for, device_of, host, is_capturing, native
from remotetensor.core.tensor import RemoteTensor
from remotetensor.graph.frontends import dynamo_freezer
from remotetensor.graph.frontends.fx_import import import_graph
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.passes.freezing import FrozenConstants
from remotetensor.graph.runtime.cache import GraphCache
from remotetensor.graph.runtime.guards import quantization_of
from remotetensor.graph.runtime.runner import Capture, Runner
from remotetensor.weights.base import WrappedWeight, is_foreign
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight

_OPTIONS = ("freeze", "print")
_CAPTURING = "the stream is being captured"


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The options are `freeze`, as in `rt.trace`, and `print`, which shows each compiled graph.

    Inductor's modes choose among code generators that we do not have, so all mean the same here.

    Around a graph break, `freeze` leaves live any weight whose view crosses the break, and any
    buffer that changes while the parameters do not. The copy goes with the model, or at
    `torch.compiler.reset()`. Plain results cannot grow by `resize_`: clone one first.
    """
    options = options or {}
    if unknown := options.keys() - set(_OPTIONS):
        raise ValueError(f"remotetensor has no option {min(unknown)!r}: it has {_OPTIONS}")
    freeze, show = (bool(options.get(name)) for name in _OPTIONS)
    return _Imported(module, example_inputs, freeze, show)


compile_graph.reset = dynamo_freezer.reset  # type: ignore[attr-defined]


class _Imported:
    """Dynamo guards its inputs' types, layouts and gradients, but not their devices or identity."""

    def __init__(
        self, module: torch.fx.GraphModule, examples: Sequence[Any], freeze: bool, show: bool
    ) -> None:
        self._dag, self._cache = import_graph(module), GraphCache(show=show)
        tensors = [x for x in examples if isinstance(x, torch.Tensor)]
        self._remote = any(isinstance(x, RemoteTensor) for x in tensors)
        # Dynamo does guard the devices that torch knows.
        self._discrete = device if (device := device_for(tensors)).is_discrete else None
        # Dynamo has already traced what such a subclass adds to each call.
        foreign: Any = [f"an operand is a {type(x).__name__}" for x in tensors if is_foreign(x)]
        reasons = foreign or [device_of(x).supports_graphs().reason for x in tensors]
        self._dag.fallback_reason = next(filter(None, reasons), self._dag.fallback_reason)
        self._run_module = functools.partial(_run_module, module, self._remote and not foreign)
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        tables = [module_table_of(node) for node in placeholders]
        self._weights = [
            index
            for index, (table, x) in enumerate(zip(tables, examples, strict=True))
            if isinstance(x, torch.nn.Parameter | WrappedWeight)
            or (isinstance(x, torch.Tensor) and table)
        ]
        self._piece = None
        if freeze:
            homes = {index: tables[index] for index in self._weights}
            returned = () if self._dag.fallback_reason else Aliases(self._dag).returned
            shown = [index for index in homes if returned and self._dag.inputs[index] in returned]
            self._piece = dynamo_freezer.Piece(homes, shown, ends_in_a_break(module), show)
        # Dynamo's guards on each quantized weight's parts would take as long as a token's kernels.
        self._quantized = [i for i in self._weights if isinstance(examples[i], QuantizedWeight)]
        drop_guards_on_parts(placeholders, self._quantized)
        if show and self._dag.fallback_reason:
            print(Runner(self._capture(examples, FrozenConstants(host()))))

    def __call__(self, *inputs: Any) -> Any:
        piece = self._piece
        reason = self._dag.fallback_reason or native.active_mode()
        if reason := reason or (_CAPTURING if self._discrete and is_capturing() else None):
            with piece.noting_writes(inputs) if piece else contextlib.nullcontext():
                return self._run_module(reason, inputs)
        device = self._discrete or (device_for(inputs) if self._remote else host())
        if piece:
            return piece.runner(inputs, device, self._capture)(inputs)
        runner = self._cache.find(device, inputs)
        runner = runner or self._cache.add(device, self._capture(inputs, FrozenConstants(device)))
        return runner(inputs)

    def _capture(
        self, inputs: Sequence[Any], frozen: FrozenConstants, to_freeze: Sequence[int] | None = None
    ) -> Capture:
        run_module = self._run_module
        # A quantized weight that is not frozen is unwrapped all the same.
        live = [i for i in self._quantized if i not in (to_freeze or ())]
        kinds = [quantization_of(inputs[i]) for i in live]
        weights = self._weights if to_freeze is None else [*to_freeze, *live]
        capture = Capture(
            self._dag,
            self._dag.output.call.args,
            frozen,
            to_freeze is not None,
            fallback=lambda runner, given: run_module(str(runner.fallback_reason), given),
            weights={index: inputs[index] for index in weights},
            live_inputs=live,
            result_type=RemoteTensor if self._remote else torch.Tensor,
            may_need_gradients=False,
        )
        if live:
            capture.serves = lambda given: [quantization_of(given[i]) for i in live] == kinds
        return capture


def _run_module(module: torch.fx.GraphModule, is_ours: bool, reason: str, inputs: Any) -> Any:
    if is_ours:
        with enable_torch_function():
            return module(*inputs)
    with profiler.falling_back("graph", reason), disable_torch_function():
        return module(*inputs)
