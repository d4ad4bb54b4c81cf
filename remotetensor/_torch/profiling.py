"""torch.profiler's state and events, and what torch.compile notes of where each call came from."""

import contextlib
import re
import sys
from typing import Any

import torch

from remotetensor._torch.lookup import private

PROFILER_STATE: dict[str, Any] = vars(torch.autograd.profiler)
PROFILER_FLAG = sys.intern("_is_profiler_enabled")

profiler_event = private(
    "torch._C._profiler._RecordFunctionFast",
    "Showing native calls in torch.profiler",
    lambda *_: contextlib.nullcontext(),
)

_COMPILED = "_orig_mod"


def torch_is_profiling() -> bool:
    return PROFILER_STATE.get(PROFILER_FLAG) is True


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` has wrapped in this one, or else this one."""
    inner: torch.nn.Module = vars(module).get("_modules", {}).get(_COMPILED, module)
    return inner


def uncompiled_name(name: str) -> str:
    """A name from `named_modules`, as it was before any module was compiled."""
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def modules_of(node: Any) -> tuple[tuple[str, str], ...]:
    """For a node of Dynamo's: the path and the class of each module that was running.

    A path begins with whatever led to the model, such as `L['args'][0]`.
    """
    return tuple(
        (uncompiled_name(path), getattr(cls, "__name__", str(cls)))
        for path, cls in node.meta.get("nn_module_stack", {}).values()
    )


def lines_of(node: Any) -> list[tuple[str, int]]:
    """For a node of Dynamo's: the file and the line of each frame, from the innermost."""
    found = re.findall(r'^ *File "(.*)", line (\d+)', node.meta.get("stack_trace") or "", re.M)
    return [(file, int(line)) for file, line in reversed(found)]
