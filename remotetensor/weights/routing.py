"""Where torch functions on wrapped weights go. Those that run in torch return to operators.py."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.compiler import hide_from_dynamo, untraced
from remotetensor._torch.modes import (
    disable_torch_function,
    enable_torch_function,
    is_watched,
    jit_tracing,
    jit_tracing_off,
)
from remotetensor._torch.tensors import tree_map_only
from remotetensor.backend import native
from remotetensor.core.tensor import ORDINARY_TYPES, PLAIN_TYPES, RemoteTensor, TracedAsPython, wrap
from remotetensor.dispatch.call_info import CallInfo
from remotetensor.dispatch.fallback import discrete
from remotetensor.dispatch.overrides import run_handlers
from remotetensor.dispatch.placement import place_results, require_one_device
from remotetensor.weights.assigning import AssignableWeight
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.layout import Layout
from remotetensor.weights.methods import METHODS
from remotetensor.weights.operators import torch_dispatch, weights_in
from remotetensor.weights.protocols import PortableWeight

# Models ask for these in every call. They have no other operand, and make no tensor.
_METADATA_NAMES = """
    shape dtype device ndim requires_grad layout is_cuda is_cpu is_meta is_nested is_sparse is_leaf
    itemsize nbytes size dim numel stride storage_offset element_size is_contiguous
    is_floating_point is_complex
""".split()  # noqa: SIM905
_METADATA = {
    *(x if callable(x) else x.__get__ for x in (getattr(Tensor, x) for x in _METADATA_NAMES)),
    Tensor.grad.__get__,  # type: ignore[union-attr]  # It must not be copied to the device.
}


def in_turn(*tables: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """Joins tables of calls. What one declines goes to the next."""

    def either(first: Callable[..., Any], second: Callable[..., Any]) -> Callable[..., Any]:
        def serve(*args: Any, **kwargs: Any) -> Any:
            result = first(*args, **kwargs)
            return second(*args, **kwargs) if result is NotImplemented else result

        return serve

    joined: dict[Any, Callable[..., Any]] = {}
    for table in tables:
        joined |= {
            f: either(joined[f], serve) if f in joined else serve for f, serve in table.items()
        }
    return joined


def _in_torch(call: CallInfo[Tensor]) -> Any:
    try:
        result = call.run()
    except RuntimeError as error:
        if (result := discrete.retry(call, error)) is NotImplemented:
            raise
    if isinstance(result, Tensor | tuple | list):
        # A weight's device comes first: `x.type_as(weight)` goes there.
        operands = sorted(call.operands, key=lambda x: not isinstance(x, WrappedWeight))
        result = place_results(result, operands, wrap)
    _catch_up(call)
    return result


def _catch_up(call: CallInfo[Tensor]) -> None:
    for weight in () if is_watched() else weights_in(call.operands):
        WrappedWeight.catch_up(weight)


def _on_superseded(call: CallInfo[Tensor]) -> Any:
    _catch_up(call)
    if all(weight.shared.successor is None for weight in weights_in(call.operands)):
        return call.run()
    with disable_torch_function():
        return call.run()


def _as_constant(weight: WrappedWeight) -> Tensor:
    """TorchScript's ONNX exporter reads the memory of the tensors that its trace has used."""
    with jit_tracing_off():
        return weight.copy_of_values()


def _torch_function(
    cls: type[WrappedWeight], func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    kwargs = kwargs or {}
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, WrappedWeight) and value.shared.successor is not None:
            return _on_superseded(CallInfo(func, args, kwargs))
    if jit_tracing() and torch.onnx.is_in_onnx_export():
        args, kwargs = tree_map_only(WrappedWeight, _as_constant, (args, kwargs))
        return func(*args, **kwargs)
    if func in METHODS and (result := METHODS[func](*args, **kwargs)) is not NotImplemented:
        return result
    if (result := run_handlers(func, args, kwargs)) is not NotImplemented:
        return result
    with disable_torch_function():
        serve = cls.FUNCTIONS.get(func)
        if serve and (result := serve(cls, *args, **kwargs)) is not NotImplemented:
            return result
        if func in _METADATA:
            return func(*args, **kwargs)
        call: CallInfo[Tensor] = CallInfo(func, args, kwargs)
        if len(call.operands) > 1 and not is_watched():
            require_one_device(call, call.devices)
        if all(issubclass(kind, RemoteTensor) or kind in PLAIN_TYPES for kind in types):
            return _in_torch(call)
    return NotImplemented  # Another subclass's turn: it reaches the operators too.


hide_from_dynamo(_torch_function)


class RoutedWeight(AssignableWeight, PortableWeight):
    """A wrapped weight whose calls torch hands to this module and to operators.py."""

    __torch_function__ = TracedAsPython(native.with_packed_calls(_torch_function))
    __torch_dispatch__: Any = classmethod(untraced(torch_dispatch))

    def __init_subclass__(cls) -> None:
        native.install_weight_shortcuts(cls, _METADATA_NAMES)

    def viewed(self, layout: Layout) -> WrappedWeight:
        if layout == Layout.of(self):
            return self.pass_attributes_to(self.shallow_copy())
        return WeightView.make(layout, self.device, source=self.whole().alias())


def _linear_of_rows(cls: Any, input: Any, weight: Any, bias: Any = None, **more: Any) -> Any:
    """Some rows of a weight, such as a third of an attention's projection, are multiplied with
    the neighbours that they are stored with."""
    if more or type(weight) is not cls or weight.dim() != 2 or weight.requires_grad or is_watched():
        return NotImplemented
    if bias is not None and (type(bias) not in ORDINARY_TYPES or bias.shape != weight.shape[:1]):
        return NotImplemented
    own = Layout.of(weight)
    part = weight.source.part_holding(own)
    (rows, cols), whole = own.shape, Layout.of(part)
    are_rows = (whole.shape[1:], whole.strides, whole.dtype) == ((cols,), own.strides, own.dtype)
    if not (are_rows and part.is_contiguous() and rows and own.offset % cols == 0):
        return NotImplemented
    before = (own.offset - whole.offset) // cols
    after = whole.shape[0] - before - rows
    with enable_torch_function():
        if bias is not None:
            bias = torch.cat([bias.new_zeros(before), bias, bias.new_zeros(after)])
        return F.linear(input, part, bias).narrow(-1, before, rows).contiguous()


class WeightView(RoutedWeight):
    """Any view of a wrapped weight. Unlike a view of its values, it passes writes on."""

    PARTS = ("source",)
    FUNCTIONS: ClassVar = {F.linear: _linear_of_rows}
    source: WrappedWeight

    def read_values(self) -> Tensor:
        own = Layout.of(self)
        part = self.source.part_holding(own)
        layout = Layout.of(part)
        view = own._replace(offset=own.offset - layout.offset)
        return view.view_of(layout.arrange(part.read_values()))

    def viewed(self, layout: Layout) -> WrappedWeight:
        return self.source.viewed(layout)
