"""The calls that a model is calibrated on, from the forms in which users give them."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
from torch import Tensor, nn

from remotetensor._torch.modes import disable_torch_function, enable_torch_function
from remotetensor._torch.tensors import tree_map_only
from remotetensor.model.calibration.sandbox import seeded
from remotetensor.model.transaction import Transaction

Calibration = Tensor | tuple[Any, ...] | Mapping[str, Any] | Iterable[Any]
"""One call's tensor, tuple of arguments or mapping of keyword arguments, or several of those."""

_FORMS = "a tensor, a tuple of arguments, a dict of keyword arguments"
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Example(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def named_arguments(self) -> Iterator[tuple[str, Any]]:
        """With the entries of those that are mappings."""
        named = zip(positional_names(unwrapped(self.module)), self.args, strict=False)
        yield from (*named, *self.kwargs.items())
        for value in (*self.args, *self.kwargs.values()):
            yield from value.items() if isinstance(value, Mapping) else ()


def parameters_of(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(module.forward).parameters
    except (TypeError, ValueError):  # It is native.
        return {}


def positional_names(module: nn.Module) -> list[str]:
    return [name for name, x in parameters_of(module).items() if x.kind in _POSITIONAL]


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside those that pass on whatever they are given, as DDP does."""
    children = list(module.children())
    kinds = [x.kind for x in parameters_of(module).values()]
    passes_on = kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
    return unwrapped(children[0]) if passes_on and len(children) == 1 else module


def collect(transaction: Transaction, calibration: Calibration) -> list[Example]:
    """With copies of their tensors, since a generator may fill the same one again."""
    items: Iterable[Any]
    if isinstance(calibration, Tensor | tuple | Mapping):
        items = [calibration]
    elif isinstance(calibration, str | bytes | numpy.ndarray) or not (
        isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    ):
        raise _wrong_type("`calibration`", f"{_FORMS}, or an iterable of those", calibration)
    else:
        items = calibration
    with enable_torch_function():  # A DataLoader draws random numbers, even if it does not shuffle.
        examples = seeded(
            transaction, lambda: [_example(transaction.model, x, at) for at, x in enumerate(items)]
        )
    if not examples:
        raise ValueError("`calibration` has no examples")
    return examples


def _example(model: nn.Module, item: Any, number: int) -> Example:
    if not isinstance(item, Tensor | tuple | list | Mapping):
        raise _wrong_type(f"example {number} of `calibration`", f"{_FORMS} or a list", item)
    item = dict(item) if isinstance(item, Mapping) else item
    with disable_torch_function():
        item = tree_map_only(Tensor, lambda x: x.detach().to("cpu", copy=True), item)
    parameters, names = parameters_of(unwrapped(model)), positional_names(unwrapped(model))
    if isinstance(item, dict):
        # As sentence-transformers' models do, it may take the whole dict as its one argument.
        is_whole = len(names) == 1 and names[0] not in item
        is_whole = is_whole and parameters[names[0]].default is inspect.Parameter.empty
        return Example(model, (item,), {}) if is_whole else Example(model, (), item)
    if isinstance(item, list) and names and len(names) == len(parameters):
        item = item[: len(names)]  # A DataLoader's batch ends in labels.
    return Example(model, (item,) if isinstance(item, Tensor) else tuple(item), {})


def _wrong_type(what: str, wanted: str, value: object) -> TypeError:
    advice = ": tokenize the text first" if isinstance(value, str) else ""
    return TypeError(f"{what} must be {wanted}, not {type(value).__name__}{advice}")
