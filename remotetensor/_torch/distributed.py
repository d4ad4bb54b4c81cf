"""The insides of DTensor and FSDP2. Neither is imported here, since that takes a second."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from remotetensor._torch.lookup import needed_for
from remotetensor._torch.modes import disable_torch_function

DTENSOR_MODULE = "torch.distributed.tensor"
FSDP_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param_group"

_SHARDING = "Accelerating a sharded model"


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get(DTENSOR_MODULE), "DTensor", ()))


def local_of(dtensor: Any) -> Tensor:
    """The very object that it computes on. `to_local` may give a view."""
    return dtensor._local_tensor  # type: ignore[no-any-return]


def set_local(dtensor: Any, local: Tensor) -> None:
    dtensor._local_tensor = local


@needed_for(_SHARDING)
def dtensor_of(
    local: Tensor, mesh: Any, placements: Sequence[Any], shape: torch.Size, strides: tuple[int, ...]
) -> Tensor:
    """`DTensor.from_local` outside autograd, whose Function takes as long as a small matmul."""
    home = sys.modules[DTENSOR_MODULE]
    meta = home._dtensor_spec.TensorMeta(shape, strides, local.dtype)
    spec = home._dtensor_spec.DTensorSpec(mesh, tuple(placements), meta)
    return home.DTensor(local, spec, requires_grad=False)  # type: ignore[no-any-return]


def arrived(local: Any) -> Tensor:
    """Waits for a collective's result, outside autograd."""
    is_pending = isinstance(local, torch.distributed._functional_collectives.AsyncCollectiveTensor)
    return local.trigger_wait() if is_pending else local  # type: ignore[no-any-return]


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Whether `fully_shard` was given it, or a module around it."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


@needed_for("Calibrating in a process group")
def collectives_refused(reason: str) -> contextlib.AbstractContextManager[Any]:
    """Inside, one raises a RuntimeError before it sends anything."""
    group = torch.distributed
    if not (group.is_available() and group.is_initialized() and group.get_world_size() > 1):
        return contextlib.nullcontext()

    class Refusing(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if "c10d" in func.namespace:
                raise RuntimeError(reason)
            return func(*args, **(kwargs or {}))

    return Refusing()


@functools.cache
def watch_freezing(on_freezing: Callable[[Tensor], None]) -> None:
    """Calls it with each DTensor that is told to require no gradient, even if it required none.

    DTensor has no `__torch_function__`, so this gives the class its own two ways to say that.
    """
    usual: Any = Tensor.requires_grad

    def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
        Tensor.requires_grad_(self, requires_grad)
        if not requires_grad:
            on_freezing(self)
        return self

    def assign(self: Tensor, requires_grad: bool) -> None:
        usual.__set__(self, requires_grad)
        if not requires_grad:
            on_freezing(self)

    dtensor = sys.modules[DTENSOR_MODULE].DTensor
    dtensor.requires_grad_, dtensor.requires_grad = requires_grad_, property(usual.__get__, assign)


@needed_for(_SHARDING)
def watch_fsdp(
    before_sharding: Callable[[Sequence[tuple[nn.Module, Tensor]]], bool],
    after_gathering: Callable[[nn.Module, Tensor, Tensor], None],
) -> None:
    """FSDP2 swaps parameters past all of nn.Module's hooks, so this wraps two of its methods.

    Both functions are given parameters with the modules that hold them. The first says whether
    they are ours, and then they are sharded as plain ones: FSDP2 copies others' shards again.
    The second has the sharded parameter, and then the gathered one.
    """
    home = importlib.import_module(FSDP_MODULE)
    shard, gather = home.FSDPParamGroup.__init__, home.FSDPParam.to_unsharded
    places_of = home._get_param_module_infos

    @functools.wraps(shard)
    def shard_group(self: Any, params: Any, modules: Any, *args: Any, **kwargs: Any) -> None:
        owners = (place.module for place in places_of(params, modules))
        are_ours = before_sharding(list(zip(owners, params, strict=True)))
        with disable_torch_function() if are_ours else contextlib.nullcontext():
            shard(self, params, modules, *args, **kwargs)

    @functools.wraps(gather)
    def to_unsharded(self: Any) -> None:
        gather(self)
        after_gathering(self._module_info.module, self.sharded_param, self.unsharded_param)

    home.FSDPParamGroup.__init__, home.FSDPParam.to_unsharded = shard_group, to_unsharded
