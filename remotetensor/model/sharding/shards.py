"""Shows a change to a model this rank's shards, as if they were the weights."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from remotetensor._torch.distributed import (
    is_dtensor,
    is_managed_by_fsdp,
    local_of,
    set_local,
    watch_freezing,
)
from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.modules import own_tensors, put_own_tensor
from remotetensor._torch.tensors import PARAMETER_FLAG
from remotetensor.backend import Device
from remotetensor.core.interrupts import uninterrupted
from remotetensor.core.tensor import TRAINABLE_FLAG, RemoteTensor, wrap
from remotetensor.model.parameters import Slot, slots
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.identity import standing_in

Sharded = Mapping[str, Tensor]
"""The DTensors that a model had, by name."""

ONLY_ON_THE_CPU = "a sharded model runs on the CPU only, not on {}"
NOT_CAPTURED = (
    "`compile` and `freeze` do not work on a sharded model, since a graph cannot hold its "
    "collectives: accelerate it without them"
)
NOT_GATHERED = (
    "FSDP2 gathers float weights, so it cannot shard quantized or offloaded ones. Use tensor "
    "parallelism, or make them before `fully_shard` and give them to it as `ignored_params`"
)


def require_supported(
    model: nn.Module, sharded: Sharded, device: Device, options: Mapping[str, object]
) -> None:
    """Of `accelerate`'s options. It goes by what all ranks have in common, so all raise or none."""
    given = {name for name, value in options.items() if value is not None and value is not False}
    is_gathered = any(map(is_managed_by_fsdp, model.modules()))
    if not (is_gathered or sharded):
        return
    if not device.is_host:
        raise ValueError(ONLY_ON_THE_CPU.format(device.name))
    if "compile" in given:
        raise ValueError(NOT_CAPTURED)
    if is_gathered and given & {"weights", "max_memory"}:
        raise ValueError(NOT_GATHERED)
    if "calibration" in given:
        raise ValueError(
            "`calibration` needs the whole model: quantize before sharding, which keeps the "
            "codes, or use rt.from_pretrained with a `distributed_config`"
        )
    if "checkpoint" in given:
        raise ValueError(
            "`checkpoint` cannot fill a sharded model: use torch.distributed.checkpoint, or "
            "rt.from_pretrained with a `distributed_config`"
        )


@contextlib.contextmanager
def unwrapped(model: nn.Module) -> Iterator[Sharded]:
    """Each DTensor leaves its slot to its shard, and then takes on what it finds there.

    FSDP2's stay, since it computes on other tensors.
    """
    held = [x for x in slots(model) if is_dtensor(x.tensor) and not is_managed_by_fsdp(x.module)]
    if not held:
        yield {}
        return
    try:
        uninterrupted(lambda: _take_out(held))
        yield {slot.name: slot.tensor for slot in held}
    finally:
        uninterrupted(lambda: _put_back(held))


def _take_out(held: list[Slot]) -> None:
    for dtensor in {id(slot.tensor): slot.tensor for slot in held}.values():
        local = standing_in(_alias(local_of(dtensor)), dtensor)
        if dtensor.requires_grad:
            with torch.inference_mode(local.is_inference()):
                local.requires_grad = True
        set_local(dtensor, local)  # The old one would keep its memory.
    for _, module, name, dtensor in held:
        put_own_tensor(module, name, local_of(dtensor))


def _put_back(held: list[Slot]) -> None:
    for _, module, name, dtensor in held:
        if (local := own_tensors(module)[name]) is not dtensor:
            hold(dtensor, local)
            put_own_tensor(module, name, dtensor)


def hold(dtensor: Tensor, local: Tensor) -> None:
    """Gives a DTensor another shard, which decides whether it is trained."""
    if dtensor.requires_grad != local.requires_grad:
        Tensor.requires_grad_(dtensor, local.requires_grad)  # It is not the user who says so.
        dtensor.grad = None
    set_local(dtensor, shard := _alias(local))
    if vars(shard).get(TRAINABLE_FLAG):
        watch_freezing(_stay_frozen)
    if isinstance(dtensor, nn.Parameter) and isinstance(shard, RemoteTensor):
        setattr(shard, PARAMETER_FLAG, True)  # Or `to_local` makes a view in every call.


def _stay_frozen(dtensor: Tensor) -> None:
    """The user has frozen it too, so `restore` is not to make it trainable again."""
    if isinstance(dtensor, nn.Parameter) and vars(shard := local_of(dtensor)).get(TRAINABLE_FLAG):
        setattr(shard, TRAINABLE_FLAG, False)


def _alias(tensor: Tensor) -> Tensor:
    """Of the same class, outside autograd."""
    if isinstance(tensor, WrappedWeight):
        tensor.catch_up()
    with disable_torch_function(), torch.inference_mode(False):
        alias = tensor.detach()
    if type(tensor) is RemoteTensor:
        wrap(alias)
    if vars(tensor).get(TRAINABLE_FLAG):
        setattr(alias, TRAINABLE_FLAG, True)
    return alias
