"""Where calls on wrapped weights go.

A torch function that the weight does not serve itself runs in torch, which brings it back as ATen
operators. Their schemas tell views from reads and writes, so nothing has to be listed by name.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from remotetensor import backend, profiler, storage, torch_internals
from remotetensor.calls import map_new_tensors, name_of
from remotetensor.fallback.gpu import retry_on_gpu
from remotetensor.fallback.npu import charge_fallback
from remotetensor.overrides import run_handlers
from remotetensor.tensor import PLAIN_TYPES, RemoteTensor, TracedAsPython, adopt
from remotetensor.torch_internals import dispatch_off, tree_leaves, tree_map_only, untraced
from remotetensor.wrapped.weight import Layout, WeightView, WrappedWeight

aten = torch.ops.aten


def _weights_in(values: Any) -> list[WrappedWeight]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, WrappedWeight)]


def _to(weight: Any, *args: Any, **kwargs: Any) -> Any:
    """As for any RemoteTensor, a string names one of our devices."""
    device = args[0] if args else kwargs.get("device")
    if not isinstance(weight, WrappedWeight) or not isinstance(device, str) or device == "meta":
        return NotImplemented
    name = backend.resolve_device(device)
    moved = weight if name == weight.remote_device else weight.copied(name)
    kwargs.pop("device", None)
    return moved.to(moved.device, *args[1:], **kwargs)


def _requires_grad(weight: WrappedWeight, requires_grad: bool = True) -> Tensor:
    weight.requires_grad = requires_grad
    return weight


def _share_memory(weight: WrappedWeight) -> Tensor:
    for part in weight.PARTS:
        getattr(weight, part).share_memory_()
    return weight


def _as_array(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(weight: WrappedWeight, *args: Any, **kwargs: Any) -> Any:
        array = function(weight.to_torch(), *args, **kwargs)
        array.flags.writeable = False  # A write would not reach the weight.
        return array

    return run


def _asking_a_part(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda weight: (
        function(getattr(weight, weight.PARTS[0])) if weight.PARTS else NotImplemented
    )


def _by_element(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(target: Tensor, *args: Any) -> Tensor:
        result = function(*tree_map_only(WrappedWeight, lambda w: w.to_torch(), (target, *args)))
        return target.copy_(result) if isinstance(target, WrappedWeight) else target

    return run


def _refuse_export(weight: WrappedWeight, **_: Any) -> None:
    raise BufferError(f"a {type(weight).__name__} has no memory to share: use `weight.to_torch()`")


# These reach for the storage, or mean something else here, without calling an operator.
_METHODS: dict[Any, Callable[..., Any]] = {
    Tensor.to: _to,
    Tensor.requires_grad_: _requires_grad,
    Tensor.share_memory_: _share_memory,
    **{method: _by_element(method) for method in (Tensor.apply_, Tensor.map_, Tensor.map2_)},
    Tensor.tolist: lambda weight: weight.to_torch().tolist(),
    Tensor.numpy: _as_array(Tensor.numpy),
    Tensor.__array__: _as_array(Tensor.__array__),
    Tensor.__dlpack__: _refuse_export,
    Tensor.data_ptr: _asking_a_part(Tensor.data_ptr),
    Tensor.is_pinned: lambda weight, *_: False,
    Tensor.is_shared: _asking_a_part(Tensor.is_shared),
}


def _beside_weight(result: Any, operands: Any) -> Any:
    if not isinstance(result, Tensor | tuple | list):
        return result

    def place(tensor: Tensor) -> Tensor:
        device, remote = _weights_in(operands)[0].remote_device, adopt(tensor)
        if torch_internals.is_watched() or remote.remote_device == device:
            return remote
        return RemoteTensor.from_torch(remote, device)

    return map_new_tensors(place, result, operands)


def _in_torch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if (result := retry_on_gpu(func, args, kwargs, error)) is NotImplemented:
            raise
        return result


def _torch_function(
    cls: type[WrappedWeight], func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    kwargs = kwargs or {}
    if func in _METHODS and (result := _METHODS[func](*args, **kwargs)) is not NotImplemented:
        return result
    if (result := run_handlers(func, args, kwargs)) is not NotImplemented:
        return result
    with dispatch_off():
        serve = cls.FUNCTIONS.get(func)
        if serve and (result := serve(*args, **kwargs)) is not NotImplemented:
            return result
        if all(issubclass(kind, RemoteTensor) or kind in PLAIN_TYPES for kind in types):
            return _beside_weight(_in_torch(func, args, kwargs), (args, kwargs))
    return NotImplemented  # Another subclass's turn: it reaches the operators too.


def _view(func: Any, weight: WrappedWeight, args: Any, kwargs: dict[str, Any]) -> Any:
    layout = Layout.of(weight)
    with torch_internals.modes_off():
        span = layout.offset + storage.span_bytes(weight) // weight.element_size()
        memory = torch.empty(span, dtype=layout.dtype, device="meta")
        views = func(memory.as_strided(*layout[:3]), *args, **kwargs)
    # A view shares its base's version counter, which an inference tensor does not have.
    with torch.inference_mode(weight.is_inference()):
        return tree_map_only(Tensor, lambda view: weight.viewed(Layout.of(view)), views)


def _is_plain_view(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    is_symbolic = any(isinstance(x, torch.SymInt) for x in tree_leaves((args, kwargs)))
    return func.is_view and isinstance(args[0], WrappedWeight) and not is_symbolic


def _note_use(func: Any, args: Any, kwargs: dict[str, Any], weights: list[WrappedWeight]) -> None:
    """For a call that torch is about to compute from the weights' values."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if len(tensors) == len(weights) or torch_internals.is_watched():
        return
    for weight in weights:
        (weight.source if isinstance(weight, WeightView) else weight).warn_if_trained()
    if profiler.is_open() and weights[0].remote_device.startswith("npu"):
        resident = [tensor for tensor in tensors if backend.native.npu_holding(tensor)]
        charge_fallback(func.overloadpacket, args, kwargs, resident, 0)


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    weights = {id(weight): weight for weight in _weights_in((args, kwargs))}
    first = next(iter(weights.values()))
    # A collective writes to its first argument, though its schema does not say so.
    is_collective = func.namespace == "c10d" and func.overloadpacket.__name__.endswith("_")
    written = _weights_in(
        args[0] if is_collective else torch_internals.written_arguments(func, args, kwargs)
    )
    if written and torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"{func} cannot change the layout of a {type(first).__name__}")
    profiler.record_fallback(name_of(func.overloadpacket), first.fallback_reason())
    if not written:
        _note_use(func, args, kwargs, list(weights.values()))

    values = {key: weight.read_values() for key, weight in weights.items()}
    args, kwargs = tree_map_only(WrappedWeight, lambda weight: values[id(weight)], (args, kwargs))
    result = func(*args, **kwargs)
    if is_collective and written:
        tree_leaves(result)[-1].wait()
    for weight in written:
        if values[id(weight)].shape != weight.shape:
            raise RuntimeError(f"{func} cannot resize a {type(weight).__name__}")
        weight.write_values(values[id(weight)])
    originals = {id(values[id(weight)]): weight for weight in written}
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


# These read only the shape and the dtype.
_SHAPE_READERS = {
    getattr(aten, name)
    for name in """empty_like zeros_like ones_like full_like rand_like randn_like new_empty
        new_empty_strided new_zeros new_ones new_full""".split()  # noqa: SIM905
}


def _torch_dispatch(
    cls: type[WrappedWeight], func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    kwargs = kwargs or {}
    with dispatch_off():
        for weight in _weights_in(args):
            serve = (weight.source if isinstance(weight, WeightView) else weight).OPERATORS.get(
                func
            )
            if serve and (result := serve(*args, **kwargs)) is not NotImplemented:
                return result
        # In inference mode, torch leaves it to us to take `linear` or `reshape` apart.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if _is_plain_view(func, args, kwargs):
            return _view(func, args[0], args[1:], kwargs)
        if func.overloadpacket in _SHAPE_READERS and "out" not in kwargs:
            blank = torch.empty((), dtype=args[0].dtype, device=args[0].device)
            return func(blank.expand(args[0].shape), *args[1:], **kwargs)
        return _on_values(func, args, kwargs)


def install() -> None:
    torch_internals.hide_from_dynamo(_torch_function)
    WrappedWeight.__torch_function__ = TracedAsPython(_torch_function)
    WrappedWeight.__torch_dispatch__ = classmethod(untraced(_torch_dispatch))  # type: ignore[assignment]
