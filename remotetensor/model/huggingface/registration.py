"""Registers our quantizer with transformers, once the program imports that part of it.

Importing it with remotetensor would cost every program seconds.
"""

import contextlib
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY = "transformers.quantizers.auto"
_QUANTIZER = f"{__package__}.quantizer"


def register() -> None:
    try:
        importlib.import_module(_QUANTIZER)
    except ImportError as error:
        raise ImportError(
            f"this needs a recent transformers: `pip install --upgrade transformers` ({error})"
        ) from error


def register_when_imported() -> None:
    if _REGISTRY in sys.modules:
        _register_if_possible()
    else:
        sys.meta_path.insert(0, _Watcher())


def _register_if_possible() -> None:
    """A transformers that does not suit us still has to work. `rt.from_pretrained` says why."""
    with contextlib.suppress(Exception):
        register()


class _Watcher:
    _is_asking = False
    """Other hooks ask every finder too. Python runs one finder at a time."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _REGISTRY or self._is_asking or name in sys.modules:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """The real one may load other modules too, as that of a zip file does, so it is not changed."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._real  # type: ignore[union-attr]
        self._real.exec_module(module)
        _register_if_possible()
