"""Turns the layers of a sharded model to our kernels, and back."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from remotetensor._torch.distributed import is_dtensor, is_managed_by_fsdp, local_of
from remotetensor._torch.modules import own_tensors
from remotetensor.core.tensor import PLAIN_TYPES, RemoteTensor, make_plain, make_remote

gathering_for_us = weakref.WeakSet[nn.Module]()
"""The modules whose parameters become RemoteTensors whenever FSDP2 gathers them."""


class _Forward(functools.partial[Any]):
    """Its arguments are the layer, and any `forward` that it had in place of its class's."""


def take(model: nn.Module, sharded: Iterable[str]) -> None:
    """`sharded` has the names of its tensor-parallel weights."""
    gathering_for_us.update(filter(is_managed_by_fsdp, model.modules()))
    for name in sharded:
        take_layer(model.get_submodule(name.rpartition(".")[0]))


def take_layer(module: nn.Module) -> None:
    own = vars(module).get("forward")
    if _may_call_linear(module) and not isinstance(own, _Forward):
        from remotetensor.model.sharding import matmuls  # It imports DTensor.

        module.forward = _Forward(matmuls.forward, module, own)


def _may_call_linear(module: nn.Module) -> bool:
    """Around a larger module, looking for the call would slow all that is inside."""
    is_layer = isinstance(module, nn.Linear) or next(module.children(), None) is None
    has_matrix = any(x.dim() == 2 for x in own_tensors(module).values())
    return is_layer and has_matrix and not isinstance(module, nn.Embedding)


def computes_natively(module: nn.Module) -> bool:
    """With its DTensors. transformers gives its own `forward` to those that take local shards."""
    is_served = "forward" in vars(module) or _may_call_linear(module)
    return is_served or isinstance(module, nn.Embedding)


def give_back(model: nn.Module) -> None:
    for module in model.modules():
        gathering_for_us.discard(module)
        for dtensor in filter(is_dtensor, own_tensors(module).values()):
            _set_class(module, dtensor)
        if isinstance(ours := vars(module).get("forward"), _Forward):
            del module.forward
            if (own := ours.args[1]) is not None:
                module.forward = own


def after_gathering(module: nn.Module, sharded: Tensor, gathered: Tensor) -> None:
    """Kernels compute on the gathered parameter, and optimizers update the sharded one."""
    _set_class(module, sharded)
    if _set_class(module, gathered) and is_dtensor(gathered):  # It is tensor-parallel too.
        take_layer(module)


def _set_class(module: nn.Module, parameter: Tensor) -> bool:
    """Says whether it became a RemoteTensor. Its memory stays, for FSDP2 to free and refill."""
    local = local_of(parameter) if is_dtensor(parameter) else parameter
    is_ours = module in gathering_for_us
    if is_ours and type(local) in PLAIN_TYPES:
        make_remote(local)
        return True
    if not is_ours and type(local) is RemoteTensor:
        make_plain(local)
    return False
