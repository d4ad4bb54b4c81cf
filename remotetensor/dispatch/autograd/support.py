"""What every gradient formula needs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.modes import disable_torch_function, saved_tensors_hook
from remotetensor.backend import native
from remotetensor.core.tensor import RemoteTensor, wrap
from remotetensor.dispatch.autograd import checkpointing


class Formula(torch.autograd.Function):
    """Where its one result gets no gradient, its inputs get none, as with torch's own formulas.

    A plain Function would be given zeros, and an optimizer would then decay an unused parameter.
    """

    def __init_subclass__(cls) -> None:
        own_forward, own_backward = cls.forward, cls.backward

        def forward(ctx: Any, *args: Any) -> Any:
            ctx.set_materialize_grads(False)
            return own_forward(ctx, *args)

        def backward(ctx: Any, grad: Tensor | None) -> Any:
            return (None,) * len(ctx.needs_input_grad) if grad is None else own_backward(ctx, grad)

        for function in (forward, backward):
            setattr(cls, function.__name__, staticmethod(function))


def formulas_are_safe() -> bool:
    """Asked once before each formula, which must then save the same tensors for the same call."""
    if torch.is_inference_mode_enabled():
        return False
    hook = saved_tensors_hook()
    return hook is None or checkpointing.admits_formula(hook)


def are_on_host(*values: object) -> bool:
    """Only the CPU has the kernels of the backward pass."""
    return not native.devices_among(values)


def is_worth_a_kernel(
    input: Tensor, fewest_elements: int, *others: object, in_half: bool = False
) -> bool:
    """Widening a half type costs most kernels what they gain."""
    return (
        input.numel() >= fewest_elements
        and (in_half or input.dtype in (torch.float32, torch.float64))
        and are_on_host(input, *others)
    )


def runs_kernels() -> bool:
    """In a backward pass: not if it is to be differentiated, which a kernel cannot be."""
    return not torch.is_grad_enabled()


def as_output(result: Tensor) -> Tensor:
    """A fallback may give a view, and a Function's output must not be one to be writable."""
    return result.detach()


def copy_to_keep(tensor: Tensor) -> Tensor:
    """For an operand that torch's formula does not save, and that callers may so write to."""
    if not tensor.requires_grad or not are_on_host(tensor):
        return tensor.clone()
    with disable_torch_function():  # The user made no call that falls back.
        copy = tensor.clone()
    return wrap(copy) if type(tensor) is RemoteTensor else copy


def without_autocast(backward: Callable[..., Any]) -> Callable[..., Any]:
    """The forward pass ran without it, and torch's own backward kernel would ignore it."""

    def run(ctx: Any, *grads: Tensor) -> Any:
        if not torch.is_autocast_enabled("cpu"):
            return backward(ctx, *grads)
        with torch.autocast("cpu", enabled=False):
            return backward(ctx, *grads)

    return run


def gradients_in_torch(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    grad: Tensor,
) -> list[Tensor | None]:
    """Has torch compute `function(*inputs)` again and differentiate it, as far as `needed` says.

    For a backward pass that runs no kernels, or whose kernel declines.
    """
    create_graph = torch.is_grad_enabled()
    with disable_torch_function(), torch.inference_mode(False), torch.enable_grad():
        # Views, because one input may also be another, or have been computed from it.
        views: list[Any] = [
            _trainable_view(x) if x is not None and wanted else x
            for x, wanted in zip(inputs, needed, strict=True)
        ]
        leaves = [x for x, wanted in zip(views, needed, strict=True) if wanted]
        found = iter(torch.autograd.grad(function(*views), leaves, grad, create_graph=create_graph))
    return [next(found) if wanted else None for wanted in needed]


def _trainable_view(tensor: Tensor) -> Tensor:
    """A parameter may have been frozen since the forward pass."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
