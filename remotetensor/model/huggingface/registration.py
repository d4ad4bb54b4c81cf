"""Registers our quantizer with transformers, once the program imports that part of it.

Importing it with remotetensor would cost every program seconds.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY = "transformers.quantizers.auto"
_QUANTIZER = f"{__package__}.quantizer"


def register() -> None:
    importlib.import_module(_QUANTIZER)


def register_when_imported() -> None:
    if _REGISTRY in sys.modules:
        register()
    else:
        sys.meta_path.insert(0, _Watcher())


class _Watcher:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _REGISTRY:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Watcher))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
