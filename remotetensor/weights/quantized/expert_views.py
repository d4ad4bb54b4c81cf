"""`stack[e]` and a stack's transpose, which a mixture takes for every token in every layer.

Any view's general route takes longer than multiplying by a small expert. These still pass through
torch's dispatcher, which makes the result share the stack's version counter.
"""

from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.modes import inference_mode, is_watched, views_tracked
from remotetensor._torch.tensors import make_wrapper
from remotetensor.core.tensor import ORDINARY_TYPES, RemoteTensor, wrap
from remotetensor.weights.layout import Layout

aten = torch.ops.aten


def _is_stack(cls: Any, weight: Any) -> bool:
    is_ours = type(weight) is cls and weight.dim() == 3 and not weight.requires_grad
    return is_ours and type(weight.packed) is RemoteTensor and not is_watched()


def _alias(stack: Any, own: Layout, layout: Layout, **changes: Any) -> Tensor:
    """What `stack.alias(layout)` gives, if the view's fields differ by these changes."""
    kind, device, source = type(stack), stack.device, stack.source
    fields = stack.fields() | {"shared": stack.shared, "parent": stack}
    fields["was_trainable"] = stack.was_trainable
    with inference_mode(stack.is_inference()):
        if source is None:
            source = make_wrapper(kind, *own, device)
            vars(source).update(fields)
        view: Tensor = make_wrapper(kind, *layout, device)
    vars(view).update(fields, source=source, **changes)
    return view


def _transposed(cls: Any, stack: Any, *dims: int) -> Any:
    if not _is_stack(cls, stack) or sorted(dims) not in ([1, 2], [-2, -1]):
        return NotImplemented
    own = Layout.of(stack)
    shape, strides = ((first, third, second) for first, second, third in own[:2])
    layout = Layout(shape, strides, own.offset, own.dtype)
    return _alias(stack, own, layout, transposed=not stack.transposed)


def _selected(cls: Any, stack: Any, dim: int, index: int) -> Any:
    if not _is_stack(cls, stack) or dim != 0 or not 0 <= index < stack.size(0):
        return NotImplemented
    own = Layout.of(stack)
    layout = Layout(own.shape[1:], own.strides[1:], own.offset + index * own.strides[0], own.dtype)
    with views_tracked():
        parts = {name: wrap(getattr(stack, name)[index]) for name in stack.PARTS}
    return _alias(stack, own, layout, **parts)


def _transpose(cls: Any, stack: Any, *args: Any, **kwargs: Any) -> Any:
    return stack.transpose(*args, **kwargs) if _is_stack(cls, stack) else NotImplemented


def _getitem(cls: Any, stack: Any, index: Any) -> Any:
    is_scalar = type(index) in ORDINARY_TYPES and (index.dim(), index.dtype) == (0, torch.int64)
    is_one = is_scalar or type(index) is int
    return stack.select(0, int(index)) if is_one and _is_stack(cls, stack) else NotImplemented


FUNCTIONS: dict[Any, Any] = {Tensor.transpose: _transpose, Tensor.__getitem__: _getitem}
OPERATORS: dict[Any, Any] = {aten.transpose.int: _transposed, aten.select.int: _selected}
