"""Puts wrapped weights into a model, and takes them out again."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from remotetensor import interrupts
from remotetensor.tensor import ORDINARY_TYPES
from remotetensor.torch_internals import (
    inference_mode,
    load_state_dict_hooks,
    own_tensors,
    state_dict_hooks,
)
from remotetensor.wrapped.weight import WrappedWeight, standing_in


def _slots(model: Module) -> Iterator[tuple[Module, str, Tensor]]:
    for module in model.modules():
        for name, tensor in own_tensors(module).items():
            yield module, name, tensor


def is_trainable(tensor: Tensor) -> bool:
    """For a wrapped weight, which is frozen: whether `restore` would make it trainable."""
    return tensor.was_trainable if isinstance(tensor, WrappedWeight) else tensor.requires_grad


def set_trainable(tensor: Tensor, trainable: bool) -> None:
    if isinstance(tensor, WrappedWeight):
        tensor.was_trainable = trainable
    else:
        tensor.requires_grad_(trainable)


def wrapped_weights(model: Module) -> list[WrappedWeight]:
    """Each once, however many modules share it."""
    found = {id(t): t for _, _, t in _slots(model) if isinstance(t, WrappedWeight)}
    return list(found.values())


def replace_weights(model: Module, replacements: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Puts the second tensor of each pair wherever the model has the first.

    The old object takes on the new contents, so that an optimizer that holds it neither keeps the
    old memory alive nor loses track of it. Several tensors with one replacement end up tied.
    """
    placed: dict[int, tuple[Tensor, Tensor]] = {}  # By the id of a replacement, which it keeps.
    successors: dict[int, tuple[Tensor, Tensor]] = {}
    for old, new in replacements:
        if id(new) not in placed:
            placed[id(new)] = (new, standing_in(new, old))
            with contextlib.suppress(RuntimeError):  # A view, a graph or a weak reference holds it.
                torch.utils.swap_tensors(old, new)
                placed[id(new)] = (new, old)
        successors[id(old)] = (old, placed[id(new)][1])
    for module, name, tensor in list(_slots(model)):
        if id(tensor) in successors:
            setattr(module, name, successors[id(tensor)][1])
    for module in model.modules():
        _set_hooks(module)


def unwrap_weights(model: Module) -> None:
    """Replaces every wrapped weight by a plain tensor with its values."""
    weights = interrupts.between(wrapped_weights(model))
    with inference_mode(False):
        floats = [(w, w.to_torch().requires_grad_(w.was_trainable)) for w in weights]
    replace_weights(model, floats)


def _set_hooks(module: Module) -> None:
    is_needed = any(isinstance(x, WrappedWeight) for x in own_tensors(module).values())
    for hook, hooks, register in (
        (_give_values, state_dict_hooks(module), module.register_state_dict_post_hook),
        (_thaw_assigned, load_state_dict_hooks(module), module.register_load_state_dict_pre_hook),
    ):
        ours = [key for key, held in hooks.items() if getattr(held, "hook", held) is hook]
        if not is_needed:
            for key in ours:
                del hooks[key]
        elif not ours:
            register(hook)


def _thaw_assigned(
    module: Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """With `assign=True`, torch freezes a new parameter if the old one is, as ours always are."""
    for name, weight in own_tensors(module).items():
        if isinstance(weight, WrappedWeight) and metadata.get("assign_to_params_buffers"):
            new: Any = state.get(prefix + name)
            fits = type(new) in ORDINARY_TYPES and new.shape == weight.shape
            if fits and weight.is_held_frozen() and new.is_floating_point():
                setattr(module, name, torch.nn.Parameter(new))


def _give_values(module: Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Makes the module's entries of a state_dict plain floats. Tied weights share one copy."""
    for name, weight in own_tensors(module).items():
        key = prefix + name
        # With `keep_vars` the entry is the weight itself, as tracers need it to be.
        if isinstance(weight, WrappedWeight) and state.get(key, weight) is not weight:
            earlier_key, earlier = weight.last_state_entry
            if earlier_key != key and state.get(earlier_key, weight) is earlier():
                state[key] = state[earlier_key].detach()
            else:
                state[key] = weight.state_entry()
                weight.last_state_entry = (key, weakref.ref(state[key]))
