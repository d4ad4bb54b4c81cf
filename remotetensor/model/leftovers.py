"""Tells the user which weights `accelerate` could not take, and why."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from remotetensor._torch.distributed import is_dtensor, local_of
from remotetensor.core.tensor import ORDINARY_TYPES, RemoteTensor
from remotetensor.model.components import components_of
from remotetensor.model.destination import is_plain_and_movable
from remotetensor.model.parameters import slots
from remotetensor.model.sharding import layers
from remotetensor.model.sharding.shards import Sharded
from remotetensor.model.warning import listed, warn_at_caller

_NATIVE_DTYPES = (
    *(torch.float64, torch.float32, torch.bfloat16, torch.float16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)


def warn(model: nn.Module, sharded: Sharded, is_captured: bool) -> None:
    """With one warning for the whole model. Dispatch is off."""
    names: dict[str, list[str]] = {}
    for name, reason in (*_tensors_left(model, sharded), *_modules_left(model)):
        names.setdefault(reason, []).append(name or "the model")
    if names:
        parts = (f"{listed(group)} ({reason})" for reason, group in names.items())
        warn_at_caller(f"remotetensor leaves these weights to torch: {'; '.join(parts)}")
    elif not (is_captured or slots(model)):
        warn_at_caller(
            f"{', '.join(type(x).__name__ for x in components_of(model).values())} has no "
            "parameters or buffers to accelerate: give it RemoteTensors as inputs"
        )


def _tensors_left(model: nn.Module, sharded: Sharded) -> Iterator[tuple[str, str]]:
    seen = set()
    for name, module, _, tensor in slots(model):
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        if name in sharded and tensor.dim() > 1 and not layers.computes_natively(module):
            yield name, "a DTensor outside a linear layer or an embedding"
        elif reason := _why_left(tensor):
            yield name, reason


def _why_left(tensor: Tensor) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return "lazy: call `accelerate` again once the model has run"
    is_parameter = isinstance(tensor, nn.Parameter)
    tensor = local_of(tensor) if is_dtensor(tensor) else tensor
    if isinstance(tensor, RemoteTensor) or is_plain_and_movable(tensor):
        # A buffer of another dtype, such as complex rotary factors, takes little of the time.
        is_served = tensor.dtype in _NATIVE_DTYPES or not is_parameter
        return None if is_served else f"no kernel takes {tensor.dtype}"
    if type(tensor) not in ORDINARY_TYPES:
        return f"of the subclass {type(tensor).__name__}, which has its own operations"
    if tensor.is_quantized:
        return "quantized by torch: give `weights` to the float model instead"
    if tensor.is_nested or tensor.layout != torch.strided:
        return "nested" if tensor.is_nested else f"not dense, but {tensor.layout}"
    return "a lazily conjugated or negated view"


def _modules_left(module: nn.Module, name: str = "") -> Iterator[tuple[str, str]]:
    """The outermost ones."""
    if isinstance(module, torch.jit.ScriptModule):
        yield name, "TorchScript calls torch's kernels from C++"
    elif any(isinstance(x, torch.ScriptObject) for x in vars(module).values()):
        yield name, "packed by torch's quantization: give `weights` to the float model instead"
    else:
        for key, child in module.named_children():
            yield from _modules_left(child, f"{name}.{key}".lstrip("."))
