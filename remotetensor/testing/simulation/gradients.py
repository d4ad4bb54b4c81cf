"""Backward passes: users' code gets each gradient on its tensor's device, and must keep it there.

Torch's own formulas cannot mix devices if the forward pass did not.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from remotetensor.dispatch.call_info import tensors_in
from remotetensor.testing.simulation import origins, rules
from remotetensor.testing.simulation.accelerator import Accelerator, Place, entered

Gradients = Sequence[Tensor | None]


def placed(devices: Accelerator, gradients: Gradients, places: Sequence[Place]) -> Gradients:
    pairs = zip(gradients, places, strict=True)
    return tuple(x if x is None else devices.moved(place, x) for x, place in pairs)


def _check(devices: Accelerator, gradient: Any, expected: Place, fault: str) -> None:
    """The engine moves a gradient that has no dimensions."""
    if not isinstance(gradient, Tensor) or gradient.dim() == 0:
        return
    if (found := devices.place_of(gradient)) != expected:
        wanted, got = devices.device_at(expected), devices.device_at(found)
        message = f"{fault} - expected device {wanted} but got {got}"
        raise rules.misplaced(devices, message, [(gradient, found)])


def check_roots(devices: Accelerator, outputs: Any, gradients: Any) -> None:
    """For the gradients that a pass starts from."""
    outputs, gradients = (x if isinstance(x, Sequence) else [x] for x in (outputs, gradients))
    for index, (output, gradient) in enumerate(zip(outputs, gradients, strict=False)):
        if isinstance(output, Tensor):
            _check(
                devices, gradient, devices.place_of(output), f"invalid gradient at index {index}"
            )


def checked_hook(devices: Accelerator, place: Place, hook: Callable[..., Any]) -> Any:
    """For `Tensor.register_hook`."""

    def run(gradient: Tensor | None) -> Any:
        if devices not in entered or gradient is None:
            return hook(gradient)
        gradient = devices.moved(place, gradient)
        devices.users_backward(place)
        result = hook(gradient)
        devices.builtin_backward()
        name = getattr(hook, "__name__", "<unknown>")
        _check(devices, result, place, f"hook '{name}' has changed the type of value")
        return gradient if result is None else result

    vars(run).update(getattr(hook, "__dict__", {}))  # Torch marks some hooks by an attribute.
    return run


def watch_function(devices: Accelerator, inputs: Sequence[Any], result: Any) -> None:
    """Checks the backward of a custom Function that has just been applied."""
    outputs = result if isinstance(result, tuple) else (result,)
    nodes = (x.grad_fn for x in tensors_in(outputs))
    node: Any = next((x for x in nodes if isinstance(x, torch.autograd.function.FunctionCtx)), None)
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if node is None or len(tensors) != len(node.next_functions):
        return
    expected = {i: devices.place_of(x) for i, x in enumerate(tensors) if x.requires_grad}
    places = [devices.place_of(x) if isinstance(x, Tensor) else None for x in outputs]
    name = node.name()

    def before(gradients: Gradients) -> Gradients | None:
        if devices not in entered or len(gradients) != len(places):
            return None
        gradients = placed(devices, gradients, places)
        devices.users_backward(next((at for at in places if at is not None), None))
        return gradients

    def after(gradients: Gradients, _: Gradients) -> None:
        if devices in entered:
            devices.builtin_backward()
            for index, place in expected.items():
                # The engine may have cast or summed it since, where placement is not followed.
                gradient = gradients[index]
                if gradient is not None and (rules.thread.is_checked or origins.is_noted(gradient)):
                    fault = f"Function {name} returned an invalid gradient at index {index}"
                    _check(devices, gradient, place, fault)

    node.register_prehook(before)
    node.register_hook(after)
