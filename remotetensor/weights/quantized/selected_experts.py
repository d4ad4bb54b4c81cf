"""`stack[index]`, which in torch is a copy of each expert's matrix for each token that chose it."""

from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.modes import disable_torch_function, dispatch_mode_count
from remotetensor._torch.tensors import PARAMETER_FLAG, to_copy
from remotetensor.backend import device_of
from remotetensor.core.tensor import RemoteTensor, wrap
from remotetensor.weights.base import WrappedWeight, copy_to
from remotetensor.weights.identity import become
from remotetensor.weights.layout import Layout, dense_strides
from remotetensor.weights.quantized import expert_calls
from remotetensor.weights.quantized.packing import FLOATS
from remotetensor.weights.routing import RoutedWeight, WeightView
from remotetensor.weights.writes import Write

aten = torch.ops.aten


class ExpertsView(WeightView):
    """Whole matrices of a stack or a selection, in any arrangement."""

    FUNCTIONS = WeightView.FUNCTIONS | expert_calls.FUNCTIONS

    @staticmethod
    def of(weight: WrappedWeight, layout: Layout) -> WrappedWeight:
        return ExpertsView.make(layout, weight.device, source=weight.whole().alias())


def _converted(cls: Any, selected: Any, **options: Any) -> Any:
    """As autocast asks. Only what it dequantizes to changes."""
    dtype = options.pop("dtype", None)
    as_it_is = (None, False, selected.device, torch.strided, torch.preserve_format)
    if dtype not in FLOATS or any(x not in as_it_is for x in options.values()):
        return NotImplemented
    whole, layout = selected.whole(), Layout.of(selected)._replace(dtype=dtype)
    if (
        type(whole) is not cls
        or layout.offset
        or selected.numel() != whole.numel()
        or 0 in layout.strides
    ):
        return NotImplemented
    stack = whole.stack.shallow_copy(Layout.of(whole.stack)._replace(dtype=dtype))
    stack.shared.readers = whole.stack.shared.readers
    return whole.shallow_copy(Layout.of(whole)._replace(dtype=dtype), stack=stack).alias(layout)


class SelectedExperts(RoutedWeight):
    """It reads the stack's bytes where they lie, until either of the two is written to."""

    PARTS = ("stack", "chosen")
    FUNCTIONS = expert_calls.FUNCTIONS
    OPERATORS = expert_calls.OPERATORS | {to_copy: _converted}
    FALLBACK_REASON = "a quantized weight has to be dequantized"

    stack: Any
    """A QuantizedWeight that nothing else holds."""
    chosen: Tensor
    """Contiguous, and of its shape without the last two dimensions."""

    def _gathered(self) -> Any:
        return gather(self.stack, self.chosen.flatten())

    def read_values(self) -> Tensor:
        if not self.numel():
            return self.chosen.new_empty(self.shape, dtype=self.dtype)
        values: Tensor = self._gathered().read_values().unflatten(0, self.chosen.shape)
        return values

    def write_values(self, values: Tensor, write: Write) -> None:
        # A graph break would not do: AOTAutograd returns a wrapper and its views as strangers.
        if type(self.stack.packed) is not RemoteTensor:
            raise RuntimeError(
                "under torch.compile, experts that were selected from a quantized stack cannot be "
                "written to: use `stack[ids].clone()`"
            )
        self.supersede(copy_to(Layout.of(self).arrange(values), device_of(self)))

    def viewed(self, layout: Layout) -> WrappedWeight:
        own = Layout.of(self)
        if layout == own or (found := layout.among_matrices(own)) is None:
            return super().viewed(layout)
        if len(layout.shape) > 2 or not _is_real(self.stack):
            return ExpertsView.of(self, layout)
        one = gather(self.stack, self.chosen.flatten()[found.places[2]].unsqueeze(0)).copied(
            device_of(self)
        )
        return one.viewed(layout._replace(offset=0)).shallow_copy(layout)  # type: ignore[no-any-return]

    def _set_trainable(self, trainable: bool) -> None:
        if not trainable:
            return super()._set_trainable(trainable)
        self.write_values(self.copy_of_values(), Write.OVERWRITE)
        self.catch_up()
        self.requires_grad = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name != PARAMETER_FLAG:
            return super().__setattr__(name, value)
        with disable_torch_function():  # As when experts are pruned: the others must be freed.
            is_stack = self.dim() == 3 and self.numel()
            become(
                self, copy_to(self._gathered() if is_stack else self.read_values(), device_of(self))
            )
        setattr(self, name, value)


def _is_real(stack: Any) -> bool:
    return type(stack.packed) is RemoteTensor and not dispatch_mode_count()


def gather(stack: Any, index: Tensor) -> Any:
    """A stack with copies of those experts' bytes."""
    parts = {name: getattr(stack, name)[index] for name in stack.PARTS}
    parts = {name: wrap(x) if type(x) is Tensor else x for name, x in parts.items()}
    return stack.shallow_copy(Layout.of(stack).stacked((len(index),)), **parts)


def _select(stack: Any, index: Any, lowest: int) -> Any:
    if not isinstance(index, Tensor) or index.dtype not in (torch.int64, torch.int32):
        return NotImplemented
    if _is_real(stack):
        chosen = index.to(
            stack.device, torch.int64, copy=True, memory_format=torch.contiguous_format
        )
        for extreme in map(int, chosen.aminmax()) if chosen.numel() else ():
            if not lowest <= extreme < len(stack):
                raise IndexError(
                    f"index {extreme} is out of bounds for dimension 0 with size {len(stack)}"
                )
        own = stack.shallow_copy(packed=wrap(stack.packed.data))
        own.shared.readers = stack.shared.lend(own.packed)
    else:  # A tracer cannot record a copy that is put off.
        chosen = torch.arange(index.numel(), device=stack.device).view(index.shape)
        own = gather(stack, index.flatten())
    layout = Layout.of(stack).stacked(tuple(index.shape))
    return SelectedExperts.make(layout, stack.device, stack=own, chosen=chosen)


def _is_stack(cls: Any, weight: Any) -> bool:
    return type(weight) is cls and weight.dim() == 3


def _index(cls: Any, stack: Any, indices: list[Any]) -> Any:
    if not _is_stack(cls, stack) or len(indices) != 1:
        return NotImplemented
    return _select(stack, indices[0], -len(stack))


def _index_select(cls: Any, stack: Any, dim: int, index: Tensor) -> Any:
    if not _is_stack(cls, stack) or dim not in (0, -3) or index.dim() != 1:
        return NotImplemented
    own = Layout.of(stack)
    dense = stack.shallow_copy(own._replace(strides=dense_strides(own.shape)))
    dense.shared = stack.shared
    return _select(dense, index, 0)


SELECTIONS: dict[Any, Any] = {aten.index.Tensor: _index, aten.index_select.default: _index_select}
"""The operators of a stack that make one."""
