"""Finds the modules that the calling code runs inside.

It reads Python's stack. Hooks would change the model, or what torch.compile makes of it.
"""

import inspect
import weakref

import torch

from remotetensor._torch.modules import MODULE_CALL


class ModuleStack:
    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[torch.nn.Module, dict[int, str]] = (
            weakref.WeakKeyDictionary()
        )

    def current(self) -> tuple[str, ...]:
        """The outermost module's class, and then its `named_modules` names of the rest."""
        modules: dict[int, torch.nn.Module] = {}
        frame = inspect.currentframe()
        while frame:
            if frame.f_code.co_name in ("forward", MODULE_CALL):
                owner = frame.f_locals.get("self")
                if isinstance(owner, torch.nn.Module):
                    modules[id(owner)] = owner
            frame = frame.f_back
        if not modules:
            return ()
        root, *inner = reversed(modules.values())
        if root not in self._names:
            self._names[root] = {id(module): name for name, module in root.named_modules()}
        names = self._names[root]
        return (
            type(root).__name__,
            *(names[id(module)] for module in inner if id(module) in names),
        )
