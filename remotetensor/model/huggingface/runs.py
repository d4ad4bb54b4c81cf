"""Finds where a fused or rearranged weight's elements come from, without reading any.

Stacking experts, joining or splitting layers and permuting heads all move runs of neighbouring
elements whole. So a float weight can stay in its checkpoint, and a quantized one keeps its blocks.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from remotetensor._torch.tensors import to_copy, unsafe_view
from remotetensor.model.huggingface.deferred import Node

aten = torch.ops.aten

_COPIES = {to_copy, aten.clone.default}
_PERMUTES = {aten.t.default, aten.transpose.int, aten.permute.default}
_RESHAPES = {
    *(aten.view.default, unsafe_view, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
}
# With the position of the dimension among their arguments.
_PICKS = {
    **dict.fromkeys([aten.slice.Tensor, aten.select.int, aten.unbind.int], 1),
    **{aten.index_select.default: 1, aten.split.Tensor: 2, aten.split_with_sizes.default: 2},
}


class Runs(NamedTuple):
    numbers: Tensor
    """It has the weight's shape, but for one element for each run along `axis`."""
    axis: int


class _Broken(Exception):
    """An operation computes new values, or cuts through a run."""


def trace(node: Node, leaves: Mapping[Node, Runs], length: int) -> Runs | None:
    """The result's runs, by the numbers that they have in the leaves."""
    try:
        return _Tracer(leaves, length, node.blank.dtype).runs(node)
    except _Broken:
        return None


class _Tracer(NamedTuple):
    leaves: Mapping[Node, Runs]
    length: int
    dtype: torch.dtype

    def runs(self, node: Node) -> Runs:
        if node in self.leaves:
            return self.leaves[node]
        call, first = node.call, node.args[0]
        if call in (aten.cat.default, aten.stack.default):
            return self._joined(node)
        if node.inputs != [first] or (call in _COPIES and node.blank.dtype != self.dtype):
            raise _Broken
        numbers, axis = runs = self.runs(first)
        if call in _COPIES:
            return runs
        if call in _PERMUTES:
            marked = torch.empty(_line(numbers, axis, 2), device="meta")
            return Runs(_apply(node, numbers), _apply(node, marked).shape.index(2))
        if call in _RESHAPES:
            return self._reshaped(runs, first.blank.shape, node.blank.shape)
        if call is aten.index.Tensor:
            *before, index = node.args[1]
            if any(x is not None for x in before) or index.dim() != 1 or index.dtype == torch.bool:
                raise _Broken
            return self._picked(node, runs, len(before))
        if call in _PICKS:
            return self._picked(node, runs, _dim(node, _PICKS[call]) % numbers.dim())
        raise _Broken

    def _joined(self, node: Node) -> Runs:
        if not all(isinstance(x, Node) and x.blank.dtype == node.blank.dtype for x in node.args[0]):
            raise _Broken
        parts = [self.runs(x) for x in node.args[0]]
        if len({(x.axis, x.numbers.dim()) for x in parts}) > 1:
            raise _Broken
        numbers, axis = _apply(node, [x.numbers for x in parts]), parts[0].axis
        is_shifted = node.call is aten.stack.default and _dim(node, 1) % numbers.dim() <= axis
        return Runs(numbers, axis + is_shifted)

    def _reshaped(self, runs: Runs, old: torch.Size, new: torch.Size) -> Runs:
        """The dimensions after the runs' own have to stay as they are."""
        after = old[runs.axis + 1 :]
        axis = len(new) - len(after) - 1
        if axis < 0 or new[axis + 1 :] != after or new[axis] % self.length:
            raise _Broken
        return Runs(runs.numbers.reshape(*new[:axis], new[axis] // self.length, *after), axis)

    def _picked(self, node: Node, runs: Runs, dim: int) -> Runs:
        numbers, axis = runs
        is_dropped = node.blank.dim() < numbers.dim()
        if dim != axis:
            return Runs(_apply(node, numbers), axis - (is_dropped and dim < axis))
        size = numbers.size(axis) * self.length
        picked = _apply(node, torch.arange(size, device="cpu").view(_line(numbers, axis, size)))
        if is_dropped or picked.numel() % self.length:
            raise _Broken
        picked = picked.reshape(-1, self.length)
        which = picked[:, 0] // self.length
        if (picked != which[:, None] * self.length + torch.arange(self.length, device="cpu")).any():
            raise _Broken
        return Runs(numbers.index_select(axis, which), axis)


def _line(like: Tensor, axis: int, size: int) -> list[int]:
    return [size if dim == axis else 1 for dim in range(like.dim())]


def _dim(node: Node, position: int) -> int:
    return int(node.args[position] if len(node.args) > position else node.kwargs.get("dim", 0))


def _apply(node: Node, first: Any) -> Tensor:
    result = node.call(first, *node.args[1:], **node.kwargs)
    return result if node.output is None else result[node.output]  # type: ignore[no-any-return]
