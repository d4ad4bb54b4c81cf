"""Updates the RemoteTensors of torch's SGD, Adam and AdamW in one pass over their memory.

Torch's own `step` still runs, with its hooks and closure, and updates whatever is left here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from remotetensor._torch.compiler import untraced
from remotetensor._torch.distributed import is_dtensor, local_of
from remotetensor._torch.modes import disable_torch_function, function_mode_enabled
from remotetensor._torch.optimizers import Gather, Group, home_of_step, intercepting
from remotetensor._torch.tensors import increment_versions
from remotetensor.backend import mapped_device_of, native
from remotetensor.core.tensor import ORDINARY_TYPES, RemoteTensor
from remotetensor.dispatch.kernels import Kernel, kernel

_Rule = Callable[[Optimizer, Group, list[Tensor], Gather], list[Tensor]]
"""Updates some parameters of a group, and gives those that it did."""

_sgd_step = kernel("sgd_step", "sgd")
_adam_step = kernel("adam_step", "adam")
_adamw_step = kernel("adam_step", "adamw")

_DTYPES = (torch.float32, torch.float64)


def _shard_of(tensor: Any) -> Any:
    """This rank's part of a DTensor. One that has yet to be summed stays, for torch."""
    is_settled = is_dtensor(tensor) and not any(x.is_partial() for x in tensor.placements)
    return local_of(tensor) if is_settled else tensor


def _run(
    step: Kernel, group: Group, parameters: list[Tensor], state: list[Any], *options: Any
) -> list[Tensor]:
    common = (float(group["lr"]), group["weight_decay"], bool(group["maximize"]))
    gradients = [parameter.grad for parameter in parameters]
    shards = (list(map(_shard_of, tensors)) for tensors in (parameters, gradients, state))
    if not parameters or step(*shards, *common, *options) is NotImplemented:
        return []
    increment_versions(parameters + state)
    return parameters


def _sgd(optimizer: Optimizer, group: Group, parameters: list[Tensor], _: Gather) -> list[Tensor]:
    momentum, nesterov = group["momentum"], bool(group["nesterov"])
    if momentum == 0:
        return _run(_sgd_step, group, parameters, [], 0, 0, False)
    buffers = [optimizer.state[parameter].get("momentum_buffer") for parameter in parameters]
    old = [x for x, buffer in zip(parameters, buffers, strict=True) if buffer is not None]
    new = [x for x, buffer in zip(parameters, buffers, strict=True) if buffer is None]
    buffers = [buffer for buffer in buffers if buffer is not None]
    old = _run(_sgd_step, group, old, buffers, momentum, group["dampening"], nesterov)
    # The first buffer is the gradient, which is what no dampening makes of zeros.
    buffers = [torch.zeros_like(parameter) for parameter in new]
    new = _run(_sgd_step, group, new, buffers, momentum, 0, nesterov)
    for parameter, buffer in zip(new, buffers, strict=False):
        optimizer.state[parameter]["momentum_buffer"] = buffer
    return old + new


def _adam(
    optimizer: Optimizer, group: Group, parameters: list[Tensor], make_state: Gather
) -> list[Tensor]:
    if new := [parameter for parameter in parameters if not optimizer.state[parameter]]:
        make_state(group | {"params": new})
    amsgrad, decoupled = bool(group["amsgrad"]), bool(group["decoupled_weight_decay"])
    names = ("exp_avg", "exp_avg_sq", "step", "max_exp_avg_sq")[: 3 + amsgrad]
    states = map(optimizer.state.__getitem__, parameters)
    state = [own[name] for own in states for name in names]
    options = (*group["betas"], group["eps"], decoupled, amsgrad)
    return _run(_adamw_step if decoupled else _adam_step, group, parameters, state, *options)


_RULES: dict[str | None, _Rule] = {"torch.optim.sgd": _sgd, "torch.optim.adam": _adam}


def _has_usual_options(group: Group) -> bool:
    """`fused` is one pass already, and the other two need each operation to be torch's."""
    if group.get("fused") or group.get("capturable") or group.get("differentiable"):
        return False
    if group.get("nesterov") and group["foreach"]:
        return False  # Torch then also adds the momentum to `.grad`.
    lr = group["lr"]
    return not isinstance(lr, Tensor) or (lr.is_cpu and lr.numel() == 1 and not group["foreach"])


def _suits_kernels(parameter: Any) -> bool:
    gradient = parameter.grad
    if is_dtensor(parameter):
        if not is_dtensor(gradient) or gradient.placements != parameter.placements:
            return False
        parameter, gradient = _shard_of(parameter), _shard_of(gradient)
    return (
        type(parameter) is RemoteTensor
        and type(gradient) in ORDINARY_TYPES
        and gradient is not None
        and gradient.layout is torch.strided
        and parameter.dtype in _DTYPES
        and parameter.is_cpu
        and not mapped_device_of(parameter)
    )


def _update_group(rule: _Rule, optimizer: Optimizer, group: Group, make_state: Gather) -> Group:
    """Gives the group without the parameters that it has updated."""
    modes_watch = function_mode_enabled() or native.active_mode() or torch.is_grad_enabled()
    if modes_watch or not _has_usual_options(group):
        return group
    with disable_torch_function():
        parameters = list(filter(_suits_kernels, group["params"]))
    updated = set(map(id, rule(optimizer, group, parameters, make_state)))
    return group | {"params": [x for x in group["params"] if id(x) not in updated]}


def _before_step(optimizer: Optimizer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        return None
    rule = _RULES.get(home_of_step(optimizer))
    if rule is None or args[0] is not optimizer:
        return None
    shards = (_shard_of(x) for group in optimizer.param_groups for x in group["params"])
    if RemoteTensor not in map(type, shards):
        return None
    take = untraced(lambda group, make_state: _update_group(rule, optimizer, group, make_state))
    return (intercepting(optimizer, take), *args[1:]), kwargs


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
