"""Tensors that are read, and computed, only when their values are needed.

transformers renames, converts, fuses and ties a checkpoint's tensors as it loads them. Given these,
it does all that without reading a weight, and leaves a record of where each one comes from.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from remotetensor._torch.modes import NO_TORCH_FUNCTION
from remotetensor._torch.tensors import (
    make_wrapper,
    refuse_as_data,
    schema_arguments,
    to_copy,
    tree_leaves,
    tree_map_only,
)
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.identity import standing_in
from remotetensor.weights.offloaded.safetensors_header import Entry
from remotetensor.weights.offloaded.sources import InFile
from remotetensor.weights.offloaded.streamer import Stored

aten = torch.ops.aten

_ALIASES = {aten.alias.default, aten.detach.default}


@dataclasses.dataclass(eq=False)
class Node:
    """A leaf, whose `call` reads it, or an ATen operator's result on other nodes."""

    blank: Tensor
    """Its shape, strides and dtype, on the meta device."""
    call: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    output: int | None = None
    """Which of the operator's results it is, if there are several."""
    quantized: bool = False
    """Whether it is a leaf that reads a QuantizedWeight."""
    stored: InFile | None = None
    """Where a leaf's elements lie in a file, if they are there as they stand."""
    written: Tensor | None = None
    """Its values, once they or those of a view have been written to."""
    users: "WeakSet[Node]" = dataclasses.field(default_factory=WeakSet)

    @property
    def inputs(self) -> list["Node"]:
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Node)]

    @property
    def is_view(self) -> bool:
        return getattr(self.call, "is_view", False)

    def leaves(self) -> Iterator["Node"]:
        """A node that was written to counts as one."""
        if self.written is not None or not self.inputs:
            yield self
        else:
            for node in self.inputs:
                yield from node.leaves()

    def values(self, known: "WeakValueDictionary[Node, Tensor] | None" = None) -> Tensor:
        if self.written is not None:
            return self.written
        known = WeakValueDictionary() if known is None else known
        if (result := known.get(self)) is None:
            args, kwargs = tree_map_only(Node, lambda x: x.values(known), (self.args, self.kwargs))
            result = self.call(*args, **kwargs)
            result = result if self.output is None else result[self.output]
            if isinstance(result, WrappedWeight):
                result = result.copy_of_values()
            known[self] = result
        return result

    def for_writing(self) -> Tensor:
        """What was computed from it must not see the write, and its views must."""
        if self.is_view:
            self.inputs[0].for_writing()
            return self.values()
        self._keep()
        self._keep_copies()
        return self.values()

    def _keep(self) -> None:
        self.written, self.quantized, self.stored = self.values(), False, None

    def _keep_copies(self) -> None:
        for user in self.users:
            user._keep_copies() if user.is_view else user._keep()


class DeferredTensor(Tensor):
    node: Node

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def of(node: Node) -> "DeferredTensor":
        refuse_as_data(DeferredTensor)
        blank = node.blank
        layout = blank.shape, blank.stride(), int(blank.storage_offset()), blank.dtype
        tensor = make_wrapper(DeferredTensor, *layout, torch.device("cpu"))
        tensor.node = node
        return tensor

    @classmethod
    def own_names(cls) -> tuple[str, ...]:
        return ("node",)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ALIASES:
            return cls.of(args[0].node)
        if func is aten.equal.default and all(isinstance(x, cls) for x in args):
            return _equal(*(x.node for x in args))
        writes = schema_arguments(func)
        named = dict(zip(writes, args, strict=False)) | kwargs
        for tensor in tree_leaves([value for name, value in named.items() if writes[name]]):
            if isinstance(tensor, cls):
                tensor.node.for_writing()
        if not any(writes.values()) and (result := _recorded(func, args, kwargs)) is not None:
            return result
        args, kwargs = tree_map_only(cls, evaluate, (args, kwargs))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = standing_in(self.detach().clone(), self).requires_grad_(self.requires_grad)
        return memo.setdefault(id(self), copy)  # type: ignore[no-any-return]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"DeferredTensor(shape={tuple(self.shape)}, dtype={self.dtype})"


def _equal(one: Node, other: Node) -> bool:
    return one is other or torch.equal(one.values(), other.values())


def _recorded(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None for a call that has to run now, such as one whose result depends on the values."""
    if torch.Tag.nondeterministic_seeded in func.tags:
        return None
    if torch.device(kwargs.get("device") or "cpu").type != "cpu":
        return None
    # The caller may go on to change a plain operand.
    args, kwargs = tree_map_only(
        Tensor, lambda x: x.node if isinstance(x, DeferredTensor) else x.clone(), (args, kwargs)
    )
    on_meta = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
    blanks = tree_map_only(
        (Node, Tensor), lambda x: x.blank if isinstance(x, Node) else x.to("meta"), (args, on_meta)
    )
    try:
        result = func(*blanks[0], **blanks[1])
    except RuntimeError:  # Run on the values, it either works or raises torch's own error.
        return None

    def tensor(blank: Tensor, output: int | None) -> Tensor:
        node = Node(blank, func, args, kwargs, output)
        for source in node.inputs:
            source.users.add(node)
        return DeferredTensor.of(node)

    if isinstance(result, Tensor):
        return tensor(result, None)
    if isinstance(result, list | tuple) and all(isinstance(x, Tensor) for x in result):
        return type(result)(tensor(blank, index) for index, blank in enumerate(result))
    return None


def deferred(
    shape: Sequence[int], dtype: torch.dtype, read: Callable[[], Tensor], quantized: bool = False
) -> DeferredTensor:
    """`read` gives a new contiguous tensor on the host: a QuantizedWeight, if it is `quantized`."""
    blank = torch.empty(shape, dtype=dtype, device="meta")
    return DeferredTensor.of(Node(blank, read, quantized=quantized))


def from_entry(key: str, entry: Entry) -> Tensor:
    if (dtype := entry.dtype) is None:
        raise ValueError(f"{entry.file.path}: {key} is {entry.dtype_name}, which torch cannot hold")
    if not entry.size:
        return torch.empty(entry.shape, dtype=dtype, device="cpu")
    source = InFile.of(entry)
    stored = Stored(source, entry.size)
    tensor = deferred(entry.shape, dtype, lambda: stored.read().view(dtype).view(entry.shape))
    tensor.node.stored = source
    return tensor


def evaluate(tensor: Tensor) -> Tensor:
    """The values of any tensor, deferred or not, as a plain one."""
    return tensor.node.values() if isinstance(tensor, DeferredTensor) else tensor


def without_copies(node: Node) -> Node:
    """The node that this one is a copy of, in the same dtype or after one conversion."""
    dtype = node.blank.dtype
    while node.call in (to_copy, aten.clone.default) and node.written is None:
        if node.blank.dtype != dtype:
            break
        node = node.inputs[0]
    return node
