"""How a model's wrapped weights take part in its state_dict."""

import contextlib
import functools
import weakref
from typing import Any

import torch
from torch.nn import Module

from remotetensor._torch.modules import load_state_dict_hooks, own_tensors, state_dict_hooks
from remotetensor.core.tensor import ORDINARY_TYPES, TRAINABLE_FLAG
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.state_entry import StateEntry


class _Hook(functools.partial[None]):
    """A pickled model is plain and opens without remotetensor, so there this hook does nothing."""

    def __reduce__(self) -> Any:
        return functools.partial, (contextlib.nullcontext.__exit__,)  # It takes any arguments.

    def __deepcopy__(self, memo: object) -> "_Hook":
        return self


def set_hooks(model: Module) -> None:
    """On the modules that have wrapped weights, and on no other."""
    for module in model.modules():
        is_needed = any(isinstance(x, WrappedWeight) for x in own_tensors(module).values())
        for hook, hooks, register in (
            (_give_values, state_dict_hooks(module), module.register_state_dict_post_hook),
            (_expect_load, load_state_dict_hooks(module), module.register_load_state_dict_pre_hook),
        ):
            ours = [key for key, held in hooks.items() if getattr(held, "hook", held) is hook]
            if not is_needed:
                for key in ours:
                    del hooks[key]
            elif not ours:
                register(hook)


@_Hook
def _expect_load(
    module: Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    for name, weight in own_tensors(module).items():
        new: Any = state.get(prefix + name)
        if new is None:
            continue
        if isinstance(weight, WrappedWeight):
            weight.shared.loading = id(new)
        # With `assign=True`, torch freezes a new parameter if the old one is.
        is_held_frozen = isinstance(weight, torch.nn.Parameter) and vars(weight).get(TRAINABLE_FLAG)
        if is_held_frozen and metadata.get("assign_to_params_buffers"):
            values = new.plain() if isinstance(new, StateEntry) else new
            fits = type(values) in ORDINARY_TYPES and values.shape == weight.shape
            if fits and values.is_floating_point():
                setattr(module, name, torch.nn.Parameter(values))


@_Hook
def _give_values(module: Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Makes the module's entries of a state_dict floats. Tied weights share one copy."""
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
