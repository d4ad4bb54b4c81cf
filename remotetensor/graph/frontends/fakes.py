"""Runs calls on fake tensors, which have torch's shapes, strides and errors, but no values.

That takes milliseconds where sizes are symbolic, and layers repeat the same calls. So tensors of
one layout share a fake, and a call on shared fakes is run only once.
"""

import dataclasses
import types
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch import symbolic
from remotetensor._torch.compiler import new_fake_mode, running_on_fakes
from remotetensor._torch.modes import disable_torch_function
from remotetensor.core import storage
from remotetensor.dispatch.call_info import CallInfo, instances_in, tensors_in
from remotetensor.graph.frontends.record_call import Outcome, changes_in_place
from remotetensor.graph.ir.values import Info, TensorInfo, substitute

_BATCH_NORMS = (F.batch_norm, torch.batch_norm, torch.ops.aten.batch_norm)
_LITERALS = {
    *(int, bool, str, types.NoneType, types.EllipsisType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_SYMBOLIC_NUMBERS: Any = (torch.SymInt, torch.SymFloat, torch.SymBool)

# Padding to a multiple doubles a size's expression each time, which soon takes minutes to simplify.
_MOST_REPEATS = 3


@dataclasses.dataclass(eq=False)
class Fake:
    """One tensor's. It is given a `tensor` of its own before a call may change that."""

    tensor: Tensor


class _Unrepeatable(Exception):
    pass


class Fakes:
    def __init__(self) -> None:
        self._mode, self.environment = new_fake_mode()
        self._by_layout: dict[Hashable, Tensor] = {}
        self._shared: set[int] = set()
        self._outcomes: dict[Hashable, Outcome] = {}
        self._made: dict[Hashable, Tensor] = {}
        self._may_share = True

    def like(
        self, tensor: Tensor, device: torch.device, requires_grad: bool = False, layout: Any = None
    ) -> Fake:
        with disable_torch_function():
            if not storage.has_ordinary_memory(tensor):
                return Fake(self._mode.from_tensor(tensor.detach()))
            (shape, strides), dtype = layout or (tensor.shape, tensor.stride()), tensor.dtype
        if requires_grad:
            self._may_share = False  # A write passes the flag on to the target's base and views.
            with self._mode, torch.inference_mode(False):
                span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
                leaf = torch.empty(max(span, 0), dtype=dtype, device=device, requires_grad=True)
                return Fake(leaf.clone().as_strided(shape, strides))  # A leaf cannot be written to.
        key = *map(symbolic.key_of, (*shape, *strides)), dtype, device
        if key not in self._made:
            with self._mode, torch.inference_mode(False):
                made = torch.empty_strided(shape, strides, dtype=dtype, device=device)
                self._made[key] = self._share(made)
        return Fake(self._made[key])

    def run(self, call: CallInfo[Fake], may_recall: bool) -> Outcome:
        """The call's sizes are torch's symbolic ones."""
        self._may_share &= may_recall and not _sets_flags(call)
        if not self._may_share or not call.is_known or changes_in_place(call):
            return self._run_apart(call)
        try:
            key = call.function, self._key((call.args, call.kwargs, torch.get_default_dtype()))
        except _Unrepeatable:
            return self._run_shared(call)
        outcome = self._outcomes.get(key) or self._run_shared(call)
        if outcome.is_repeatable:
            self._outcomes[key] = outcome
        return outcome

    def _key(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind is Fake and id(value.tensor) in self._shared:
            return id(value.tensor)
        if kind is Fake and (number := symbolic.value_of_fake(value.tensor)):
            return number
        if kind in _LITERALS:
            return kind, value
        if kind in (tuple, list, torch.Size):
            return kind, *map(self._key, value)
        if kind is dict:
            return *value, *map(self._key, value.values())
        if kind is slice:
            return kind, *map(self._key, (value.start, value.stop, value.step))
        if kind is float:
            return kind, value.hex()
        if kind is torch.SymInt:
            return kind, symbolic.key_of(value)
        raise _Unrepeatable

    def _run_shared(self, call: CallInfo[Fake]) -> Outcome:
        try:
            outcome = self._run(call)
        except RuntimeError:  # Perhaps only because two operands seem to overlap.
            return self._run_apart(call)
        if depends_on_values(outcome.result):  # A fake remembers the size that its values gave.
            return self._run_apart(call)
        if not outcome.shares_memory or all(id(x.tensor) in self._shared for x in call.operands):
            outcome.result = self._share(outcome.result)
        touched = tensors_in(outcome.result, [x.tensor for x in call.written])
        outcome.is_repeatable = self._shared.issuperset(map(id, touched))
        return outcome

    def _run_apart(self, call: CallInfo[Fake]) -> Outcome:
        for operand in call.operands:
            if id(operand.tensor) in self._shared:
                operand.tensor = self._copy(operand.tensor)
        return self._run(call)

    def _run(self, call: CallInfo[Fake]) -> Outcome:
        if torch.is_inference_mode_enabled():  # It takes fake tensors' calls apart by other rules.
            with torch.inference_mode(False), torch.no_grad():
                return self._run(call)
        args, kwargs = substitute((call.args, call.kwargs), lambda x: x.tensor, Fake)
        with running_on_fakes(self._mode):
            function = _grouped_mm if call.name == "grouped_mm" and call.is_known else call.function
            result = function(*args, **kwargs)
            result = _as_batch_norm_lays_out(result) if call.function in _BATCH_NORMS else result
        for size in _symbolic_sizes(result):
            symbolic.fix_repeated_symbols(size, _MOST_REPEATS)
        outcome = Outcome.of(result, (args, kwargs))
        if isinstance(outcome.info, TensorInfo | tuple):
            _guard_order(result, outcome.info, outcome.shares_memory)
        outcome.same_as = next((i for i, x in enumerate(call.operands) if x.tensor is result), None)
        return outcome

    def _share(self, result: Any) -> Any:
        if isinstance(result, list | tuple) and tensors_in(result):
            return getattr(type(result), "_make", type(result))(list(map(self._share, result)))
        layout = symbolic.layout_of_fake(result) if isinstance(result, Tensor) else None
        if layout is None or id(result) in self._shared:
            return result
        shared = self._by_layout.setdefault(layout, result)
        self._shared.add(id(shared))
        return shared

    def _copy(self, fake: Tensor) -> Tensor:
        with self._mode, torch.inference_mode(False):
            layout, offset = (fake.shape, fake.stride()), fake.storage_offset()
            if symbolic.base_of(fake) is None and symbolic.key_of(offset) == 0:
                return fake.new_empty_strided(*layout)
            memory = fake.new_empty(fake.untyped_storage().nbytes() // fake.element_size())
            return memory.as_strided(*layout, offset)


def _sets_flags(call: CallInfo[Fake]) -> bool:
    return call.name == "requires_grad" or bool(call.kwargs.get("requires_grad"))


def depends_on_values(result: Any) -> bool:
    """Whether it is, or has, a size that is not known until the graph runs."""
    return not all(map(symbolic.has_example, _symbolic_sizes(result)))


def _symbolic_sizes(result: Any) -> list[Any]:
    shapes = [x.shape for x in tensors_in(result) if not x.is_nested]
    return instances_in([result, shapes], _SYMBOLIC_NUMBERS)


def _guard_order(result: Any, info: Info, is_view: bool) -> None:
    """The order of its dimensions is read from the example, and must hold for other sizes too.

    `x[:, :5]`, for one, is dense only where the rows have five elements.
    """
    if isinstance(info, tuple):
        for item, described in zip(result, info, strict=True):
            _guard_order(item, described, is_view)
    elif isinstance(info, TensorInfo) and info.order and not depends_on_values(result):
        covered = 1
        for dim in reversed(info.order):
            size, stride = result.size(dim), result.stride(dim)
            if info.example_shape[dim] == 1:
                bool(size == 1)
            elif is_view and 0 not in info.example_shape:
                bool(symbolic.key_of(stride) == symbolic.key_of(covered) or stride == covered)
                covered = stride * size


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """On fake tensors it takes only bfloat16, as on a GPU. A CPU's takes any floats."""
    if (a.dim(), b.dim()) != (2, 3) or b.size(-1) * a.element_size() % 16:  # Rows get padded.
        return F.grouped_mm(a, b, offs=offs, bias=bias, out_dtype=out_dtype)
    return a.new_empty(a.size(0), b.size(-1), dtype=out_dtype)


def _as_batch_norm_lays_out(fake: Tensor) -> Tensor:
    """On fake tensors it keeps any order of the dimensions, which the real kernel does not."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(fake.dim())
    return fake if last and fake.is_contiguous(memory_format=last) else fake.contiguous()
