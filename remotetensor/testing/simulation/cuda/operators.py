"""Where CUDA's operators differ from the host's, and how much memory one will take."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from remotetensor._torch.tensors import schema_arguments, tree_map_only
from remotetensor.dispatch.call_info import CallInfo, Function, tensors_in

# By operator, the name of the kernel that CUDA has for floats alone.
_FLOAT_MATMULS = {
    **dict.fromkeys(["mm", "addmm", "matmul", "linear"], "addmm_cuda"),
    **dict.fromkeys(["bmm", "baddbmm"], "baddbmm_cuda"),
    **dict.fromkeys(["mv", "addmv"], "addmv_impl_cuda"),
    "dot": "dot",
    **dict.fromkeys(["convolution", "conv1d", "conv2d", "conv3d"], "slow_conv2d_cuda"),
}
_HOST_ONLY = {"histogram", "histogramdd", "histogramdd_bin_edges", "to_mkldnn"}
_INTEGERS = {
    **{torch.int64: "Long", torch.int32: "Int", torch.int16: "Short", torch.int8: "Char"},
    **{torch.uint8: "Byte", torch.bool: "Bool"},
}
_WITHOUT_HOST_KERNEL = ("with arguments from the 'CPU' backend", "not implemented on the CPU")
_HALVES = (torch.float16, torch.bfloat16)

_WIDEST_ELEMENT = 16

_default_generator_lock = threading.RLock()


def cannot_simulate(what: str) -> NotImplementedError:
    return NotImplementedError(f"simulate_cuda cannot simulate {what}: that needs a real GPU")


def run_on_gpu(call: CallInfo[Tensor], generator: torch.Generator) -> Any:
    if call.name in _FLOAT_MATMULS and (dtype := _INTEGERS.get(call.operands[0].dtype)):
        raise NotImplementedError(f"\"{_FLOAT_MATMULS[call.name]}\" not implemented for '{dtype}'")
    if call.name in _HOST_ONLY:
        raise NotImplementedError(
            f"Could not run 'aten::{call.name}' with arguments from the 'CUDA' backend: only the "
            "CPU has it"
        )
    try:
        if not _draws(call) or call.argument("generator") is not None:
            return call.run()
        if seeded := _with_generator(call.function):
            return seeded(*call.args, **call.kwargs | {"generator": generator})
        with _as_default(generator):
            return call.run()
    except RuntimeError as error:
        if any(sign in str(error) for sign in _WITHOUT_HOST_KERNEL):
            raise cannot_simulate(
                f"this call of {call.function}, which has no CPU kernel"
            ) from error
        lacks_halves = any(f"not implemented for '{x}'" in str(error) for x in ("Half", "BFloat16"))
        if not lacks_halves or call.written or "linalg" in call.name or "cdist" in call.name:
            raise
    return _run_in_float32(call)


def _draws(call: CallInfo[Tensor]) -> bool:
    """Attention and recurrent layers are tagged as random even when they drop nothing."""
    if torch.Tag.nondeterministic_seeded not in getattr(call.function, "tags", ()):
        return False
    rates = schema_arguments(call.function).keys() & {"dropout", "dropout_p"}
    return all(map(call.argument, rates)) and call.argument("train") is not False


@functools.cache
def _with_generator(operator: Any) -> Function | None:
    """Itself, or the overload that takes a generator besides."""
    wanted, packet = {*schema_arguments(operator), "generator"}, operator.overloadpacket
    overloads = (operator, *(getattr(packet, name) for name in packet.overloads()))
    matches = [x for x in overloads if set(schema_arguments(x)) == wanted]
    return None if not matches else operator if matches[0] is operator else packet


def _run_in_float32(call: CallInfo[Tensor]) -> Any:
    """CUDA has half-precision kernels for more operators than the host."""
    half = next((x.dtype for x in call.operands if x.dtype in _HALVES), None)
    if half is None:
        return call.run()
    args, kwargs = tree_map_only(
        Tensor, lambda x: x.float() if x.dtype == half else x, (call.args, call.kwargs)
    )
    result = call.function(*args, **kwargs)
    return tree_map_only(Tensor, lambda x: x.to(half) if x.is_floating_point() else x, result)


@contextlib.contextmanager
def _as_default(generator: torch.Generator) -> Iterator[None]:
    """For the few operators that take none. Another thread's draws meanwhile would be undone."""
    with _default_generator_lock:
        hosts = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(hosts)


class _Shape(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def bytes_if_large(call: CallInfo[Tensor], free: int) -> int:
    """What its results will take, if that could pass `free`: the host may not have it either."""
    if getattr(call.function, "is_view", True) or (call.is_in_place and call.name != "resize"):
        return 0
    if any(x.layout != torch.strided or x.is_nested for x in call.operands):
        return 0
    if _bound(call.args) * _WIDEST_ELEMENT <= free:
        return 0
    try:
        return _result_bytes(call.function, _frozen(call.args), _frozen(list(call.kwargs.items())))
    except TypeError:  # An argument cannot be hashed.
        return 0


def _bound(value: Any) -> float:
    """No result has many more elements than the product of the operands' and of the numbers."""
    if isinstance(value, Tensor):
        return max(value.numel(), 1)
    if isinstance(value, list | tuple):
        return math.prod(min(float(_bound(item)), 1e18) for item in value)
    return max(abs(value), 1) if isinstance(value, int | float) else 1


def _frozen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Shape(tuple(value.shape), value.dtype)
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _on_meta(value: Any) -> Any:
    if isinstance(value, _Shape):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    if isinstance(value, torch.device):
        return torch.device("meta")
    return list(map(_on_meta, value)) if isinstance(value, tuple) else value


@functools.lru_cache(4096)
def _result_bytes(operator: Function, args: Any, kwargs: Any) -> int:
    options = dict(_on_meta(kwargs))
    if "device" in schema_arguments(operator) and not any(
        isinstance(x, torch.device) for x in args
    ):
        options["device"] = torch.device("meta")
    if "generator" in options:
        options["generator"] = None
    operands = _on_meta(args)
    try:
        call = CallInfo[Tensor](operator, operands, options)
        older = {x.untyped_storage() for x in call.operands if not call.is_in_place}
        return sum(map(len, {x.untyped_storage() for x in tensors_in(call.run())} - older))
    except Exception:  # The size depends on values, or the call is wrong and will say so itself.
        return 0
