"""Keeps a model accelerated when it is sharded afterwards, which replaces its parameters."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from remotetensor._torch import distributed
from remotetensor._torch.distributed import is_dtensor, local_of
from remotetensor._torch.lookup import MissingInTorch
from remotetensor._torch.modules import own_tensors
from remotetensor.backend import device_of
from remotetensor.core.tensor import PLAIN_TYPES, TRAINABLE_FLAG, RemoteTensor, wrap
from remotetensor.model import captured_forward
from remotetensor.model.huggingface import moved_blocks
from remotetensor.model.huggingface.deferred import deferred
from remotetensor.model.imports import when_imported
from remotetensor.model.parameters import is_trainable
from remotetensor.model.sharding import layers, shards
from remotetensor.model.warning import warn_at_caller
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.offloaded.offloaded_weight import OffloadedWeight


@functools.cache
def watch() -> None:
    """Models without RemoteTensors pass through these hooks untouched."""
    register = functools.partial(register_module_parameter_registration_hook, _before_replacing)
    when_imported(distributed.DTENSOR_MODULE, register)
    when_imported(distributed.FSDP_MODULE, _watch_fsdp)


def _watch_fsdp() -> None:
    try:
        distributed.watch_fsdp(_before_fully_shard, layers.after_gathering)
    except MissingInTorch as missing:  # The program may not use FSDP2 at all.
        warnings.warn(str(missing), stacklevel=1)


def _require_shardable(module: nn.Module, tensor: Tensor) -> None:
    if not (device := device_of(tensor)).is_host:
        raise ValueError(shards.ONLY_ON_THE_CPU.format(device.name))
    if captured_forward.is_inside_a_captured_model(module):
        raise ValueError(shards.NOT_CAPTURED)


def _before_fully_shard(parameters: Sequence[tuple[nn.Module, Tensor]]) -> bool:
    held = ((module, local_of(x) if is_dtensor(x) else x) for module, x in parameters)
    ours = [(module, x) for module, x in held if isinstance(x, RemoteTensor)]
    for module, tensor in ours:
        _require_shardable(module, tensor)
        if isinstance(tensor, WrappedWeight):
            raise ValueError(shards.NOT_GATHERED)
    layers.gathering_for_us.update(module for module, _ in ours)
    return bool(ours)


def _before_replacing(module: nn.Module, name: str, new: Any) -> None:
    """`parallelize_module` registers a DTensor in each weight's place."""
    old = own_tensors(module).get(name) if is_dtensor(new) else None
    if not isinstance(old, RemoteTensor):
        return
    _require_shardable(module, old)
    local = local_of(new)
    if type(local) not in PLAIN_TYPES or local.is_meta:
        return
    shard = _quantized_shard(old, new) if getattr(old, "format", None) else None
    if shard is None:
        shard = wrap(local.detach().requires_grad_(new.requires_grad))
    if is_trainable(old) and not (old.requires_grad or new.requires_grad):
        setattr(shard, TRAINABLE_FLAG, True)
    shards.hold(new, shard)
    layers.take_layer(module)


def _quantized_shard(weight: Any, dtensor: Any) -> Tensor | None:
    """The blocks of a quantized weight whose values DTensor has cut out, and made floats of."""
    from torch.distributed.tensor import distribute_tensor

    if dtensor.requires_grad or not local_of(dtensor).numel() or dtensor.shape != weight.shape:
        return None
    with torch.no_grad():
        resident = weight.on_host() if isinstance(weight, OffloadedWeight) else weight
        whole = deferred(weight.shape, weight.dtype, resident.detach, quantized=True)
        cut = distribute_tensor(whole, dtensor.device_mesh, dtensor.placements, src_data_rank=None)
        shard = moved_blocks.quantized_weight(local_of(cut).node)  # type: ignore[attr-defined]
        if shard is not None and torch.equal(shard.copy_of_values(), local_of(dtensor)):
            return shard
    warn_at_caller(
        "a shard of a quantized weight is now float, since it cuts through the blocks of 32 "
        "columns, or the ranks held different weights. rt.accelerate(model, weights=...) rounds "
        "such shards and makes them small again"
    )
    return None
