"""Keeps what nn.TransformerEncoder and its layers do with masks in inference.

Torch then has fast paths, which any tensor subclass or tracer turns off, with results of their own.
The encoder's fills padded positions with zeros. A layer's hides whatever a mask has non-zero.
"""

import copy
import functools
import types
from typing import Any, SupportsIndex

import torch
import torch.nn.functional as F  # noqa: F401
from torch import Tensor, nn

from remotetensor._torch.modules import (
    _detect_is_causal_mask,  # noqa: F401
    _get_seq_len,  # noqa: F401
    has_forward_hooks,
)
from remotetensor.core.tensor import ORDINARY_TYPES
from remotetensor.graph.frontends.proxy import Proxy
from remotetensor.graph.state import stand_ins
from remotetensor.model.parameters import is_trainable


class _Beneath:
    """It goes beneath a module's own class, whose name it keeps and as which it pickles."""

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> Any:
        return object.__new__, (_ORIGINALS.get(type(self), type(self)),), self.__getstate__()

    def __deepcopy__(self: Any, memo: dict[Any, Any]) -> Any:
        duplicate = memo[id(self)] = object.__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return duplicate


class _Encoder(_Beneath, nn.TransformerEncoder):
    # TorchScript compiles the wrapped source with our globals, hence the unused imports.
    @functools.wraps(nn.TransformerEncoder.forward)
    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        given = src_key_padding_mask
        if given is None or mask is not None or not _would_nest(self, src, given):
            return nn.TransformerEncoder.forward(self, src, mask, given, is_causal)
        masked = given != 0
        padding = torch.ones_like(masked).cumsum(1) > (~masked).sum(1, keepdim=True)
        bias = _hiding(padding, src.new_zeros(given.shape))
        if getattr(self, "mask_check", True):
            # Unless every row is padded on the right, torch takes its ordinary path. This has no
            # branch, so that a trace serves both.
            nests = (padding == masked).all()
            ordinary = (
                given if given.is_floating_point() else _hiding(masked, torch.zeros_like(bias))
            )
            padding, bias = padding & nests, bias.where(nests, ordinary)
        padding = padding.unsqueeze(2)
        output = src.masked_fill(padding, 0)
        for layer in self.layers:
            output = layer(output, src_mask=None, is_causal=False, src_key_padding_mask=bias)
        output = output.masked_fill(padding, 0)
        return output if self.norm is None else self.norm(output)


class _Layer(_Beneath, nn.TransformerEncoderLayer):
    @functools.wraps(nn.TransformerEncoderLayer.forward)
    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        masks = [src_mask, src_key_padding_mask]
        if any(x is not None and x.is_floating_point() for x in masks) and _would_fuse(self, src):
            masks = [x if x is None else x != 0 for x in masks]
        return nn.TransformerEncoderLayer.forward(self, src, masks[0], masks[1], is_causal)


def _hiding(hidden: Tensor, bias: Tensor) -> Tensor:
    return bias.masked_fill(hidden, -torch.inf)


def _has_fast_path(layer: nn.Module, src: Tensor) -> bool:
    return (
        torch.backends.mha.get_fastpath_enabled()
        and not (layer.training or torch.is_autocast_enabled())
        and (type(src) in (*ORDINARY_TYPES, Proxy) or torch.compiler.is_compiling())
        and not src.is_nested
        and src.dim() == 3
        and not (torch.is_grad_enabled() and any(map(is_trainable, (src, *layer.parameters()))))
    )


def _would_nest(encoder: nn.TransformerEncoder, src: Tensor, padding: Tensor) -> bool:
    is_captured = torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()
    return (
        getattr(encoder, "use_nested_tensor", False)
        and _has_fast_path(encoder.layers[0], src)
        and not (is_captured and getattr(encoder, "mask_check", True))
        and padding.shape == src.shape[:2]
        and (padding.dtype == torch.bool or padding.is_floating_point())
    )


def _would_fuse(layer: nn.TransformerEncoderLayer, src: Tensor) -> bool:
    attention = layer.self_attn
    return bool(
        _has_fast_path(layer, src)
        and attention.batch_first
        and attention.in_proj_weight is not None
        and attention.in_proj_bias is not None
        and attention.num_heads % 2 == 0
        and layer.activation_relu_or_gelu
        and layer.norm1.eps == layer.norm2.eps
        and not any(map(has_forward_hooks, layer.modules()))
    )


_OURS: dict[type, type] = {nn.TransformerEncoder: _Encoder, nn.TransformerEncoderLayer: _Layer}
_ORIGINALS: dict[type, type] = {}


@functools.cache
def _with_ours(kind: type, ours: type) -> type:
    bases = (ours,) if issubclass(ours, kind) else (kind, ours)
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    combined = type(kind.__name__, bases, names)
    _ORIGINALS[combined] = kind
    return combined


def _set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Libraries that wrap `forward` keep the method that they found, bound, as an attribute."""
    for name, value in vars(module).items():
        if isinstance(value, types.MethodType) and value == type(module).forward.__get__(module):
            vars(module)[name] = types.MethodType(kind.forward, module)
    module.__class__ = kind


def _keeping_results(kind: type) -> type:
    for torchs, ours in _OURS.items():
        if torchs in kind.__mro__ and ours not in kind.__mro__:
            return _with_ours(kind, ours)
    return kind


stand_ins.finders.append(_keeping_results)


def keep_fast_path_results(model: nn.Module) -> None:
    for module in model.modules():
        if (kind := _keeping_results(type(module))) is not type(module):
            _set_class(module, kind)


def leave_to_torch(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) in _ORIGINALS:
            _set_class(module, _ORIGINALS[type(module)])
