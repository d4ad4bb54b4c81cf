"""Runs calls on fake tensors, which have torch's shapes, strides and errors, but no values."""

from typing import Any

import torch
import torch.nn.functional as F

from remotetensor._torch.compiler import new_fake_mode
from remotetensor._torch.modes import disable_torch_function
from remotetensor.core import storage
from remotetensor.dispatch.call_info import Function, tensors_in
from remotetensor.graph.ir.values import substitute

# Each takes several fake operators and gives a new tensor, and layers repeat the same calls.
_COSTLY = (F.linear, F.conv2d, F.layer_norm, F.scaled_dot_product_attention)
_BATCH_NORMS = (F.batch_norm, torch.batch_norm, torch.ops.aten.batch_norm)


class Fakes:
    def __init__(self) -> None:
        self._mode, self.environment = new_fake_mode()
        self._layouts: dict[str, Any] = {}

    def like(
        self,
        tensor: torch.Tensor,
        device: torch.device,
        requires_grad: bool = False,
        layout: Any = None,
    ) -> torch.Tensor:
        with disable_torch_function():
            if not storage.has_ordinary_memory(tensor):
                fake: torch.Tensor = self._mode.from_tensor(tensor.detach())
                return fake
            (shape, strides), dtype = layout or (tensor.shape, tensor.stride()), tensor.dtype
        with self._mode, torch.inference_mode(False):
            if not requires_grad:
                return torch.empty_strided(shape, strides, dtype=dtype, device=device)
            span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            leaf = torch.empty(max(span, 0), dtype=dtype, device=device, requires_grad=True)
            return leaf.clone().as_strided(shape, strides)  # A leaf could not be written to.

    def run(self, function: Function, args: Any, kwargs: Any, may_recall: bool) -> Any:
        """With `may_recall`, a result may have the layout that an equal call gave before."""
        if torch.is_inference_mode_enabled():  # It takes fake tensors' calls apart by other rules.
            with torch.inference_mode(False), torch.no_grad():
                return self.run(function, args, kwargs, may_recall)
        with self._mode:
            if may_recall and function in _COSTLY and "out" not in kwargs:
                return self._recalled(function, args, kwargs)
            result = function(*args, **kwargs)
            return _as_batch_norm_lays_out(result) if function in _BATCH_NORMS else result

    def _recalled(self, function: Function, args: Any, kwargs: Any) -> Any:
        if any(x.requires_grad for x in tensors_in(*args, *kwargs.values())):
            return function(*args, **kwargs)
        key = repr((id(function), substitute((args, kwargs), _layout_of, torch.Tensor)))
        if key not in self._layouts:
            self._layouts[key] = _layout_of(function(*args, **kwargs))
        shape, strides, dtype, device, _ = self._layouts[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _layout_of(fake: torch.Tensor) -> tuple[Any, ...]:
    strides = fake.stride() if fake.layout == torch.strided else None
    return fake.shape, strides, fake.dtype, fake.device, fake.layout


def _as_batch_norm_lays_out(fake: torch.Tensor) -> torch.Tensor:
    """On fake tensors it keeps any order of the dimensions, which the real kernel does not."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(fake.dim())
    return fake if last and fake.is_contiguous(memory_format=last) else fake.contiguous()
