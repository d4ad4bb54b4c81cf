"""The insides of tensors, storages and operators."""

import ctypes
import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from remotetensor._torch.compiler import untraced
from remotetensor._torch.lookup import CORE, MODELS, WRAPPED_WEIGHTS, needed_for, private
from remotetensor._torch.modes import disable_torch_function

_Tensor = TypeVar("_Tensor", bound=torch.Tensor)

PARAMETER_FLAG = "_is_param"
"""The attribute by which an instance of a tensor subclass counts as an nn.Parameter."""

read_version = operator.attrgetter("_version", "dtype")
version_of = operator.attrgetter("_version")

nn_builtins = private("torch._C._nn", "Routing some of torch.nn's calls", types.SimpleNamespace())
increment_versions: Callable[[Sequence[torch.Tensor]], None]
increment_versions = private("torch._C._increment_version", CORE)
make_subclass = private("torch.Tensor._make_subclass", "Graphs, lazy modules and state_dict")
negative_view = private("torch._neg_view", "Moving a lazily negated tensor")
is_legacy_batched = private("torch._C._functorch.is_legacy_batchedtensor", CORE)
_is_transformed = private("torch._C._functorch.is_functorch_wrapped_tensor", CORE)
_has_storage = private("torch._C._has_storage", CORE)

PURE_PRIVATE_FUNCTIONS = [
    getattr(home, name, None)
    for name in ("_grouped_mm", "_is_all_true", "_is_any_true", "_weight_norm")
    for home in (torch, torch.Tensor)
]
"""Public functions call these. They write nothing."""

foreach_copy = private("torch.ops.aten._foreach_copy_", WRAPPED_WEIGHTS)
grouped_mm = private("torch.ops.aten._grouped_mm.default", "Stacked experts")
to_copy = private("torch.ops.aten._to_copy.default", "Converting a quantized weight")
unsafe_view = private("torch.ops.aten._unsafe_view.default", "Loading a fused weight")
grouped_mm_function = private("torch._grouped_mm", "A mixture of experts")
tree_leaves = private("torch.utils._pytree.tree_leaves", "Graphs, quantizing and offloading")
tree_map_only = private("torch.utils._pytree.tree_map_only", CORE)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it only stands for other tensors, as a fake, batched or quantized one does."""
    return (
        type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or not _has_storage(tensor)
        or _is_transformed(tensor)
    )


@needed_for("Training on a simulated device")
def has_accumulation_hook(tensor: torch.Tensor, hook: Callable[..., Any]) -> bool:
    return hook in (tensor._post_accumulate_grad_hooks or {}).values()


@needed_for(MODELS)
def is_shared_between_processes(storage: torch.UntypedStorage) -> bool:
    """Unlike `is_shared`, false for a private mapping of a file, such as a loaded checkpoint."""
    if not storage.is_shared():
        return False
    try:
        return storage.filename is not None or storage._get_shared_fd() >= 0  # type: ignore[attr-defined]
    except RuntimeError:  # The file_system sharing strategy has no descriptors.
        return True


@needed_for(MODELS)
def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors are on it, those that only C++ holds included."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


@needed_for(MODELS)
def frees_its_own_memory(storage: torch.UntypedStorage) -> bool:
    """As one from `torch.load` does, although it cannot be resized. One from `from_numpy` does not.

    Python has no way to ask. A StorageImpl begins with its DataPtr, whose deleter is then given
    the address itself, in place of an owner.
    """
    return list((ctypes.c_size_t * 6).from_address(storage._cdata)).count(storage.data_ptr()) == 2


@needed_for(MODELS)
def is_held_natively(tensor: torch.Tensor) -> bool:
    """As by its views, an autograd graph or a DLPack capsule."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


@needed_for("Quantizing, offloading and tracing")
def make_wrapper(
    subclass: type[_Tensor],
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
) -> _Tensor:
    """A tensor without memory."""
    last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    nbytes = (offset + last + 1) * dtype.itemsize
    is_real = isinstance(nbytes, int)  # Only a compiler's stand-in has a symbolic size.
    tensor: _Tensor = torch.Tensor._make_wrapper_subclass(
        subclass,
        shape,
        strides,
        offset,
        dtype=dtype,
        device=device,
        storage_size=0 if is_real else None,
    )
    # Its storage claims to be on the device, at the address 0, and TorchScript's writer reads that.
    # Resizing asks the storage's allocator, which is the meta device's, and torch refuses those.
    if is_real:
        with torch._C.DisableTorchFunction():
            tensor.untyped_storage().resize_(nbytes)
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # Or `to_dlpack` would export a null address.
    return tensor


@needed_for(WRAPPED_WEIGHTS)
def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """As torch.utils.swap_tensors, which refuses if a view or an autograd graph holds either one.

    Such holders keep the old contents. No operator on the two may be running.
    """
    torch._C._swap_tensor_impl(first, second)
    for name in ("__class__", "__dict__"):
        firsts, seconds = getattr(first, name), getattr(second, name)
        object.__setattr__(first, name, seconds)
        object.__setattr__(second, name, firsts)
    with disable_torch_function():
        if first.requires_grad and first.is_leaf:  # Assigning registers them with the new contents.
            for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                if hooks := getattr(first, name):
                    object.__setattr__(first, name, hooks)


def set_requires_grad(tensor: torch.Tensor, requires_grad: bool) -> None:
    """Past a subclass's own `__setattr__`."""
    with disable_torch_function():
        object.__setattr__(tensor, "requires_grad", requires_grad)


_refused_as_data: set[type] = set()


def refuse_as_data(subclass: type) -> None:
    """Makes `tensor.data = wrapper` raise. Torch would take the null pointer, and later crash."""
    _check_data_assignments()
    _refused_as_data.add(subclass)


@functools.cache
@needed_for(WRAPPED_WEIGHTS)
def _check_data_assignments() -> object:
    """Only Python subclasses and modes have this dispatch key, so other tensors never come here."""
    overload = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(tensor: torch.Tensor, data: torch.Tensor) -> bool:
        if any(isinstance(data, x) and not isinstance(tensor, x) for x in _refused_as_data):
            return False
        with disable_torch_function():
            return bool(overload.decompose(tensor, data))

    library = torch.library.Library("aten", "IMPL")
    library.impl(overload, untraced(is_compatible), "PythonTLSSnapshot")
    return library  # The registration lasts as long as this does.


@functools.cache
@needed_for("Reading an operator's schema")
def schema_arguments(overload: Any) -> dict[str, bool]:
    """The names of an operator's parameters, in order, and whether it writes to each."""
    arguments = overload._schema.arguments
    return {x.name: bool(x.alias_info and x.alias_info.is_write) for x in arguments}


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


@needed_for("Reading a file of torch.save in place")
def offset_in_checkpoint(storage: torch.UntypedStorage) -> int:
    """Of a storage that `torch.load` put on the meta device."""
    return int(storage._checkpoint_offset)  # type: ignore[arg-type]


_attention_backend = private(
    "torch._fused_sdp_choice", "Training without copies", lambda *_, **__: 0
)


def fuses_attention(
    query: Any, key: Any, value: Any, mask: Any, causal: bool, grouped: bool
) -> bool:
    """Whether torch has one kernel for this call without dropout. Backend 0 composes it."""
    with disable_torch_function():
        return bool(_attention_backend(query, key, value, mask, 0.0, causal, enable_gqa=grouped))
