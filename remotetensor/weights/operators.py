"""ATen operators on wrapped weights: what is left of a torch function that they do not serve.

Schemas tell views from reads and writes, so nothing has to be listed by name.
"""

from typing import Any

import torch
from torch import Tensor

from remotetensor import profiler
from remotetensor._torch.modes import (
    disable_torch_function,
    inference_mode,
    is_watched,
    modes_off,
    views_tracked,
)
from remotetensor._torch.tensors import tree_leaves, tree_map_only
from remotetensor.backend import device_of, mapped_device_of
from remotetensor.core import storage
from remotetensor.dispatch.call_info import CallInfo, instances_in
from remotetensor.dispatch.fallback.mapped import record_fallback
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.layout import Layout
from remotetensor.weights.writes import Write

aten = torch.ops.aten


def weights_in(tensors: list[Tensor]) -> list[WrappedWeight]:
    return [tensor for tensor in tensors if isinstance(tensor, WrappedWeight)]


def _view(func: Any, weight: WrappedWeight, args: Any, kwargs: dict[str, Any]) -> Any:
    layout = Layout.of(weight)
    with modes_off():
        span = layout.offset + storage.span_bytes(weight) // weight.element_size()
        memory = torch.empty(span, dtype=layout.dtype, device="meta")
        views = func(memory.as_strided(*layout[:3]), *args, **kwargs)
    if isinstance(views, Tensor) and (views.is_conj() or views.is_neg()):
        values = weight.state_entry()  # A layout cannot hold the sign.
        return func(values, *args, **kwargs)
    # A view shares its base's version counter, which an inference tensor does not have.
    with inference_mode(weight.is_inference()):
        return tree_map_only(Tensor, lambda view: weight.alias(Layout.of(view)), views)


def _aliased(written: list[WrappedWeight]) -> dict[int, Tensor]:
    """By id, values for the views of one weight that a call writes together: they overlap too."""
    groups: dict[int, list[WrappedWeight]] = {}
    for weight in written:
        groups.setdefault(id(weight.shared), []).append(weight)
    values: dict[int, Tensor] = {}
    for first, *others in groups.values():
        if others:
            whole = Layout.of(first.whole()).arrange(first.whole().read_values())
            values |= {id(view): Layout.of(view).view_of(whole) for view in (first, *others)}
    return values


def _on_values(call: CallInfo[Tensor]) -> Any:
    """Has torch compute on the weights' values, and stores those that it wrote to."""
    func: Any = call.function
    weights = {id(weight): weight for weight in weights_in(call.operands)}
    first = next(iter(weights.values()))
    written = weights_in(call.written)
    if written and torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"{func} cannot change the layout of a {type(first).__name__}")
    with profiler.falling_back(call.name, first.whole().FALLBACK_REASON):
        return _compute(call, weights, written)


def _compute(
    call: CallInfo[Tensor], weights: dict[int, WrappedWeight], written: list[WrappedWeight]
) -> Any:
    func: Any = call.function
    first = next(iter(weights.values()))
    is_computed = len(call.operands) > len(weights) and not (written or is_watched())
    if is_computed and profiler.is_open() and (device := device_of(first)).is_mapped:
        record_fallback(call, device, list(filter(mapped_device_of, call.operands)), 0)

    is_load = func is aten.copy_.default and first.shared.loading == id(call.args[1])
    first.shared.loading = None
    values = {key: weight.read_values() for key, weight in weights.items()} | _aliased(written)
    args, kwargs = tree_map_only(WrappedWeight, lambda w: values[id(w)], (call.args, call.kwargs))
    result = func(*args, **kwargs)
    if written and call.is_collective:
        tree_leaves(result)[-1].wait()
    for weight in written:
        if values[id(weight)].shape != weight.shape:
            raise RuntimeError(f"{func} cannot resize a {type(weight).__name__}")
        weight.write(values[id(weight)], Write.LOAD if is_load else Write.by(call))
    originals = {id(values[id(weight)]): weight for weight in written}
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _on_successors(call: CallInfo[Tensor]) -> Any:
    """For weights that have not caught up, such as those that TorchScript holds."""
    args, kwargs = tree_map_only(WrappedWeight, WrappedWeight._current, (call.args, call.kwargs))
    if call.viewed is not None:  # Autograd, above us, makes the result a view.
        return call.function(*args, **kwargs)
    with views_tracked():
        return call.function(*args, **kwargs)


# These read only the shape and the dtype.
_SHAPE_READERS = {
    getattr(aten, name)
    for name in """empty_like zeros_like ones_like full_like rand_like randn_like new_empty
        new_empty_strided new_zeros new_ones new_full""".split()  # noqa: SIM905
}


def torch_dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    call: CallInfo[Tensor] = CallInfo(func, args, kwargs)
    weights, kwargs = weights_in(call.operands), call.kwargs
    with disable_torch_function():
        if any(weight.shared.successor is not None for weight in weights):
            return _on_successors(call)
        for kind in (type(weight.whole()) for weight in weights):
            serve = kind.OPERATORS.get(func) or kind.OPERATORS.get(func.name())
            if serve and (result := serve(kind, *args, **kwargs)) is not NotImplemented:
                return result
        # In inference mode, torch leaves it to us to take `linear` or `reshape` apart.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if isinstance(call.viewed, WrappedWeight) and not instances_in(
            (args, kwargs), torch.SymInt
        ):
            return _view(func, args[0], args[1:], kwargs)
        if func.overloadpacket in _SHAPE_READERS and "out" not in kwargs:
            blank = torch.empty((), dtype=args[0].dtype, device=args[0].device)
            return func(blank.expand(args[0].shape), *args[1:], **kwargs)
        return _on_values(call)
