"""Makes the calls of a custom `autograd.Function` visible from Python.

From torch 2.14 on `Function.apply` is C code, which has no frame to read its arguments and result
from, and does not pass through `_SingleLevelFunction`.
"""

import contextlib
import threading
import types
from collections.abc import Iterator
from typing import Any

from torch.autograd import Function

_torchs_apply = vars(Function)["apply"]
APPLY_IS_PYTHON = isinstance(_torchs_apply, classmethod)
_lock = threading.RLock()
_holders: set[object] = set()


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return super(Function, cls).apply(*args, **kwargs)


APPLY_CODE = (_torchs_apply.__func__ if APPLY_IS_PYTHON else _apply).__code__


@contextlib.contextmanager
def apply_in_python() -> Iterator[None]:
    """An `apply` that was looked up before this still has no frame."""
    if APPLY_IS_PYTHON:
        yield
        return
    holder = object()
    try:
        with _lock:
            _holders.add(holder)
            Function.apply = classmethod(_apply)  # type: ignore[method-assign, assignment]
        yield
    finally:
        with _lock:
            _holders.discard(holder)
            if not _holders:
                Function.apply = _torchs_apply  # type: ignore[method-assign]


def forwards_without_apply() -> list[types.CodeType]:
    """The code of each `forward` that may run with no frame of `apply` above it."""
    classes = [] if APPLY_IS_PYTHON else [Function]
    for cls in classes:
        classes += cls.__subclasses__()
    return [cls.forward.__code__ for cls in classes if hasattr(cls.forward, "__code__")]


def is_apply(method: types.BuiltinMethodType) -> bool:
    return type(method.__self__) is type(Function) and method.__name__ == "apply"
