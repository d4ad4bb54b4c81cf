"""Calls on a GPU's tensors that cannot run as they stand, and moves to a GPU."""

from typing import Any

import torch
from torch import Tensor

from remotetensor import backend, profiler
from remotetensor._torch import is_watched, tree_map_only
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor
from remotetensor.dispatch.call_info import Function, tensors_in, written_by
from remotetensor.dispatch.fallback.mapped import run_beside_npu
from remotetensor.dispatch.fallback.moves import device_argument, made_on

# Of the calls that name a native operation, only these take arrays on two devices.
_BETWEEN_DEVICES = (Tensor.copy_, Tensor.to, Tensor.type_as)


def run_beside_accelerator(
    function: Function, args: Any, kwargs: dict[str, Any], proceed: Function
) -> Any:
    """As `run_beside_npu`, but `tensor.to("cuda")` goes to one of our buffers if it can."""
    named = device_argument(function, args, kwargs)
    moves_to_gpu = function is Tensor.to and isinstance(named, str) and named.startswith("cuda")
    if moves_to_gpu and not (is_watched() or backend.cuda.obstacle()):
        return made_on(backend.resolve_device(named), function, args, kwargs)
    return run_beside_npu(function, args, kwargs, proceed)


def _gpu_of(operands: list[Tensor]) -> torch.device | None:
    return next((x.device for x in operands if isinstance(x, RemoteTensor) and not x.is_cpu), None)


def bring_to_gpu(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments with their host tensors copied to the GPU, or None if they must stay.

    Dispatch is off.
    """
    operands = tensors_in(*args, *kwargs.values())
    gpu = _gpu_of(operands)
    if gpu is None or function in _BETWEEN_DEVICES or not any(x.is_cpu for x in operands):
        return None
    if any(x.is_cpu for x in written_by(function, args, kwargs)):
        return None

    def moved(x: Tensor) -> Tensor:
        if not x.is_cpu:
            return x
        profiler.record_transfer(storage.device_of(x), str(gpu), x.nbytes)
        return x.to(gpu)

    return tree_map_only(Tensor, moved, (args, kwargs))


def retry_on_gpu(function: Function, args: Any, kwargs: dict[str, Any], error: Exception) -> Any:
    """The result of a call that has failed in torch, or NotImplemented if there is nothing to try.

    Beyond the native operations, only torch knows which operands may stay on the host, such as
    indices and lengths. So they are moved once it has refused them. Dispatch is off.
    """
    if not isinstance(error, torch.OutOfMemoryError):
        moved = bring_to_gpu(function, args, kwargs)
        return function(*moved[0], **moved[1]) if moved else NotImplemented
    gpu = _gpu_of(tensors_in(*args, *kwargs.values()))
    if gpu is None or written_by(function, args, kwargs):  # Some writes may have happened.
        return NotImplemented
    backend.empty_cache(gpu)
    return function(*args, **kwargs)
