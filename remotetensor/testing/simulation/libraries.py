"""What other libraries remember about the machine's devices."""

import contextlib
import functools
import os
import re
import sys
from typing import Any

# Such as transformers' `is_torch_cuda_available`, but no function that must run only once.
_QUESTION = re.compile(
    r"(?!.*(register|load|init|warn|patch))"
    r"((.*_)?(cuda|gpus?|npu|accelerator|bf16|fp16|tf32)|_?(is|has|get)_(.*_)?device)(_.*)?"
)
_HUB_KERNELS = "USE_HUB_KERNELS"
_Cache = type(functools.cache(len))

_caches: dict[str, tuple[int, list[Any]]] = {}
"""By module: how many names it had when it was searched, and the caches among them."""


def forget_answers() -> None:
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), type(sys)):
            continue
        members = object.__getattribute__(module, "__dict__")  # This wakes no lazy module.
        if name not in _caches or _caches[name][0] != len(members):
            found = [
                value
                for key, value in list(members.items())
                if type(value) is _Cache and _QUESTION.fullmatch(key)
            ]
            _caches[name] = len(members), found
        for cache in _caches[name][1]:
            cache.cache_clear()


def _accelerates_states() -> list[dict[str, Any]]:
    """Its first `Accelerator` chooses the device and the precision for all that follow."""
    module = sys.modules.get("accelerate.state")
    names = ("PartialState", "AcceleratorState", "GradientState")
    return [getattr(module, name)._shared_state for name in names if hasattr(module, name)]


def _without_hub_kernels(undo: contextlib.ExitStack) -> None:
    """On seeing a GPU, transformers would download compiled kernels for it."""
    from unittest import mock

    before = os.environ.get(_HUB_KERNELS)
    os.environ[_HUB_KERNELS] = "NO"
    if before is None:
        undo.callback(os.environ.pop, _HUB_KERNELS, None)
    else:
        undo.callback(os.environ.update, {_HUB_KERNELS: before})
    # A model that was loaded earlier asks for them again in each `train()` and `eval()`.
    switches = {"_DISABLE_KERNEL_MAPPING": True, "_ensure_kernels_enabled": lambda: None}
    for name, module in list(sys.modules.items()):
        if name.startswith("kernels.") or name == "transformers.integrations.hub_kernels":
            for switch in switches.keys() & vars(module).keys():
                undo.enter_context(mock.patch.object(module, switch, switches[switch]))


def start_afresh(undo: contextlib.ExitStack) -> None:
    """Has them ask again, now and at the end."""
    before = [dict(state) for state in _accelerates_states()]

    def reset(saved: list[dict[str, Any]]) -> None:
        forget_answers()
        for index, state in enumerate(_accelerates_states()):
            state.clear()
            state.update(saved[index] if saved else {})

    _without_hub_kernels(undo)
    reset([])
    undo.callback(reset, before)
