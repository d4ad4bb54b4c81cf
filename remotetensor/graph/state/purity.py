"""The functions in C that traced code may call. What any other reads or does cannot be known."""

import builtins
import collections
import contextvars
import random
import re
import sys
import threading
import types
import weakref
from typing import Any

import numpy
import torch

from remotetensor._torch import tracing

_BUILTINS = """
    abs all any ascii bin callable chr delattr dir divmod format getattr hasattr hash hex id
    isinstance issubclass iter len locals max min next oct ord pow repr round setattr sorted sum
    vars __build_class__
"""
_FUNCTIONS = {
    *(vars(builtins)[name] for name in _BUILTINS.split()),
    *(threading.Lock, sys.intern, sys.exc_info, sys.getrecursionlimit),
    *(torch.is_grad_enabled, torch.is_inference_mode_enabled),
    *tracing.HARMLESS_CALLS,
}
_MODULES = {
    *("math", "cmath", "itertools", "unicodedata", "_operator", "_functools", "_abc"),
    *("_collections", "_heapq", "_bisect", "_struct", "_string", "_weakref", "_json", "_sre"),
    *("numpy", "numpy._core._multiarray_umath", "numpy.core._multiarray_umath"),
}
# A snapshot reads all of the state that their methods use.
_OWNERS = (
    *(str, bytes, bytearray, int, float, complex, range, slice, tuple, list, dict, set, frozenset),
    *(collections.deque, collections.abc.MappingView, types.MappingProxyType, types.GeneratorType),
    *(re.Pattern, re.Match, contextvars.ContextVar, weakref.ref, BaseException, property),
    *(numpy.ndarray, numpy.generic, numpy.ufunc),
)
_OF_ANY_OBJECT = {
    *("__new__", "__init_subclass__", "__reduce_ex__", "__dir__", "__format__"),
    *("__instancecheck__", "__subclasscheck__", "mro"),
}
_USING_FILES = {"tofile", "fromfile", "dump"}
_LOCK, _REENTRANT_LOCK = type(threading.Lock()), type(threading.RLock())

QUERIES = {
    *(torch.get_default_dtype, torch.get_num_threads, threading.get_ident),
    *(*tracing.SETTINGS, *tracing.SWITCHES.values()),
}
"""They take nothing, so a guard can ask them again."""

_CHANGING_UNSEEN = {"set_", "as_subclass"}


def is_pure(function: Any) -> bool:
    owner, name = function.__self__, function.__name__
    if function in tracing.MAKING_TENSORS:
        return True
    if function.__module__ is not None:
        is_pure = function.__module__ in _MODULES and name not in _USING_FILES
        return is_pure or function in _FUNCTIONS
    if type(owner) in (_LOCK, _REENTRANT_LOCK):  # A bare `release` is a signal to another thread.
        return name in ("__enter__", "__exit__")
    cls = owner if issubclass(type(owner), type) else type(owner)
    if issubclass(cls, torch.autograd.Function):
        return True
    is_readable = issubclass(cls, _OWNERS) or cls.__module__ == "itertools"
    return name in _OF_ANY_OBJECT or (is_readable and name not in _USING_FILES)


def is_reentrant(function: Any) -> bool:
    """A method of such a lock, which `logging` acquires and releases without `with`."""
    return type(function.__self__) is _REENTRANT_LOCK


def must_be_seen(value: Any) -> bool:
    """Whether it is harmless only if Python calls it. A call from C raises no profiling event."""
    if type(value) is types.BuiltinFunctionType:
        return value in (id, hash) or not (is_pure(value) or is_torch_operation(value))
    return issubclass(type(value), random.Random)


def is_torch_operation(function: Any) -> bool:
    """Whether it should reach `__torch_function__` next."""
    # A RemoteTensor's commonest methods are bound to torch's own, and not to the tensor.
    if issubclass(type(function.__self__), torch.Tensor) or function.__self__ is getattr(
        torch.Tensor, function.__name__, ()
    ):
        return function.__name__ not in _CHANGING_UNSEEN
    return any(
        getattr(home, function.__name__, None) is function for home in tracing.OPERATION_HOMES
    )


def name_of(function: Any) -> str:
    module = function.__module__
    return (
        function.__qualname__ if module in (None, "builtins") else f"{module}.{function.__name__}"
    )
