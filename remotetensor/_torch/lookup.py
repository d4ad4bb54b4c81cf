"""Reaches private names so that one which torch drops stops only the feature that needs it."""

import functools
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_R = TypeVar("_R")

CORE = "RemoteTensor"
WRAPPED_WEIGHTS = "Quantizing and offloading"
MODELS = "Changing a model"
GRAPHS = "Making a graph"
COMPILE = "torch.compile"
SIMULATION = "Simulating a device"


class MissingInTorch(RuntimeError):
    """This version of torch lacks a private name that a feature needs."""

    def __init__(self, feature: str, cause: object) -> None:
        super().__init__(
            f"{feature}: not available with torch {torch.__version__}, which has changed a "
            f"private name ({cause}). Upgrade remotetensor, or use an earlier torch"
        )


def private(path: str, feature: str, otherwise: Any = None) -> Any:
    """What a dotted path names. If torch lacks it, a function that raises `MissingInTorch`.

    With `otherwise`, that stands in for it, and a warning says which feature is off.
    """
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        if otherwise is not None:
            warnings.warn(str(MissingInTorch(feature, path)), stacklevel=2)
            return otherwise

    def missing(*_: Any, **__: Any) -> Any:
        raise MissingInTorch(feature, path)

    return missing


def needed_for(feature: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """For a function that reads private names only when it is called, and runs no user's code."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError) as error:
                raise MissingInTorch(feature, error) from error

        return call

    return decorate
