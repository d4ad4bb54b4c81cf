"""A model's parameters and buffers: their names, and which of them share memory."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.modules import is_persistent, own_tensors
from remotetensor._torch.tensors import is_wrapper
from remotetensor.core import storage
from remotetensor.core.tensor import ORDINARY_TYPES, TRAINABLE_FLAG, RemoteTensor
from remotetensor.model.components import components_of
from remotetensor.weights.base import WrappedWeight

Ties = dict[str, list[Tensor]]
"""Sets of tensors that are one weight, by the name of the first."""

_LARGEST_TABLE = 1 << 23  # Of positions, in elements. A vocabulary may not even fit in memory.
_CONTAINERS = (dict, list, tuple)


class Slot(NamedTuple):
    """A place where a module holds a parameter or a buffer."""

    name: str
    module: nn.Module
    attribute: str
    tensor: Tensor

    @property
    def is_persistent(self) -> bool:
        """False for a buffer that `state_dict` leaves out."""
        return is_persistent(self.module, self.attribute)


def slots(model: nn.Module) -> list[Slot]:
    """Under every name that each has."""
    return [
        Slot(f"{prefix}.{key}".lstrip("."), module, key, tensor)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for key, tensor in own_tensors(module).items()
    ]


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")


def is_matrix(tensor: Tensor) -> bool:
    """Whether it is a weight of the kind that can be offloaded, which may have more dimensions."""
    return isinstance(tensor, nn.Parameter) and tensor.dim() > 1 and tensor.numel() > 0


def is_trainable(tensor: Tensor) -> bool:
    """Whether it requires a gradient, or `restore` would make it."""
    return tensor.requires_grad or getattr(tensor, TRAINABLE_FLAG, False)


def set_trainable(tensor: Tensor, trainable: bool) -> None:
    if isinstance(tensor, WrappedWeight) and not tensor.can_train():
        tensor.was_trainable = trainable
    else:
        tensor.requires_grad_(trainable)


def wrapped_weights(model: nn.Module) -> list[WrappedWeight]:
    """Each once, however many modules share it. Those that were superseded catch up first."""
    tensors = [tensor for _, tensor in named_tensors(model)]
    for tensor in tensors:
        if isinstance(tensor, WrappedWeight):
            tensor.catch_up()
    return [tensor for tensor in tensors if isinstance(tensor, WrappedWeight)]


def named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Each once, however many modules share it."""
    named = (*model.named_parameters(), *model.named_buffers())
    return list({id(tensor): (name, tensor) for name, tensor in named}.values())


def _has_address(tensor: Tensor) -> bool:
    is_dense = storage.has_ordinary_memory(tensor) and not is_wrapper(tensor)
    return is_dense and not tensor.is_meta and tensor.numel() > 0


def tie_key(tensor: Tensor) -> object:
    """Equal for tied tensors, even if they are two Parameters on the same memory."""
    with disable_torch_function():
        if not _has_address(tensor):
            return id(tensor)
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def ties_in(model: nn.Module) -> Ties:
    """Of the tensors that `accelerate` can move. Dispatch is off."""
    names: dict[object, str] = {}
    ties: Ties = {}
    for name, tensor in named_tensors(model):
        is_wrapped = isinstance(tensor, RemoteTensor) and is_wrapper(tensor)
        if (is_wrapped or type(tensor) in ORDINARY_TYPES) and storage.has_ordinary_memory(tensor):
            ties.setdefault(names.setdefault(tie_key(tensor), name), []).append(tensor)
    return ties


def attribute_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """The tensors that modules hold beside parameters and buffers, in containers too."""
    seen = {id(tensor) for _, tensor in named_tensors(model)}
    for prefix, module in model.named_modules():
        pending = [(f"{prefix}.{key}".lstrip("."), x) for key, x in _holders(vars(module).items())]
        while pending:
            name, value = pending.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor):
                yield name, module, value
            else:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                pending += [(f"{name}[{key!r}]", x) for key, x in _holders(items)]


def _holders(items: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Tensors, and containers that are not empty, as a module's dozen tables of hooks are."""
    return [
        (key, x)
        for key, x in items
        if (len(x) if isinstance(x, _CONTAINERS) else isinstance(x, Tensor))
    ]


def require_filled(model: nn.Module) -> None:
    """For a model that a file has filled: torch computes garbage from a tensor left on meta."""
    for name, module, tensor in attribute_tensors(model):
        attribute = name.rpartition(".")[2]
        # Pruning, weight_norm and spectral_norm compute the attribute again before each call.
        is_derived = own_tensors(module).keys() & {f"{attribute}_orig", f"{attribute}_v"}
        if tensor.is_meta and not is_derived:
            raise ValueError(
                f"{name} is on the meta device, and no file can fill it since it is neither a "
                "parameter nor a buffer. Assign it its values first"
            )


def overlapping(model: nn.Module, ties: Ties) -> set[str]:
    """Those that share memory with another in some other layout, as a transpose or a slice does,
    or with an attribute of a module.

    Storing one of them in another form would part them. Dispatch is off.
    """
    tensors = {name: tensor for name, (tensor, *_) in ties.items()}
    tensors |= {name: tensor for name, _, tensor in attribute_tensors(model)}
    dense = [item for item in tensors.items() if _has_address(item[1])]
    found, end, holder = set(), 0, ""
    for name, tensor in sorted(dense, key=lambda item: item[1].data_ptr()):
        if tensor.data_ptr() < end:
            found |= {name, holder}
        end, holder = max((end, holder), (tensor.data_ptr() + storage.span_bytes(tensor), name))
    return found


def being_trained(
    model: nn.Module, is_trainable: Callable[[Tensor], bool] = attrgetter("requires_grad")
) -> set[int]:
    """The ids of the tensors that require a gradient, in a model that is partly frozen."""
    parts = (x for x in components_of(model).values() if _is_partly_frozen(x, is_trainable))
    return {id(x) for part in parts for _, x in named_tensors(part) if x.requires_grad}


def _is_partly_frozen(model: nn.Module, is_trainable: Callable[[Tensor], bool]) -> bool:
    """Some models are built with a frozen table of positions, which does not count."""
    return any(
        x.is_floating_point() and not (is_trainable(x) or _holds_sinusoids(module, x))
        for module in model.modules()
        for x in module.parameters(recurse=False)
    )


def _holds_sinusoids(module: nn.Module, x: Tensor) -> bool:
    """Its rows are pairs of a sine and a cosine, whose squares average a half. Dispatch is off."""
    if not (isinstance(x, WrappedWeight) or (type(x) in ORDINARY_TYPES and _has_address(x))):
        return False
    is_table = isinstance(module, nn.Embedding) or (x.dim() == 3 and len(x) == 1)
    if not is_table or not 0 < x.numel() <= _LARGEST_TABLE:
        return False
    rows = (x.copy_of_values() if isinstance(x, WrappedWeight) else x).flatten(0, -2)[-64:]
    squares = rows.float().square()
    is_waves = squares.max() < 1.5 and (squares.mean(-1) - 0.5).abs().median() < 0.04
    return bool(is_waves or not squares.any())  # Some leave it to a checkpoint to fill.
