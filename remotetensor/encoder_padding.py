"""Keeps what nn.TransformerEncoder gives at padded positions.

In inference torch leaves them out, as a nested tensor, and fills them with zeros. Any tensor
subclass turns that off, and they would hold values that change, say, a mean over the sequence.
"""

import copy
import functools
from typing import Any, SupportsIndex

import torch
import torch.nn.functional as F  # noqa: F401
from torch import Tensor, nn

from remotetensor.tensor import ORDINARY_TYPES
from remotetensor.torch_internals import _detect_is_causal_mask, _get_seq_len  # noqa: F401
from remotetensor.wrapped import is_trainable


class _ZeroingPadding(nn.TransformerEncoder):
    """It goes beneath an encoder's own class, whose name it keeps and as which it pickles."""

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

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return object.__new__, (_original(type(self)),), self.__getstate__()

    def __deepcopy__(self, memo: dict[Any, Any]) -> nn.Module:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin


def _hiding(hidden: Tensor, bias: Tensor) -> Tensor:
    return bias.masked_fill(hidden, -torch.inf)


def _would_nest(encoder: nn.TransformerEncoder, src: Tensor, padding: Tensor) -> bool:
    first = encoder.layers[0]
    is_captured = torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not (first.training or torch.is_autocast_enabled())
        and not (is_captured and getattr(encoder, "mask_check", True))
        and (type(src) in ORDINARY_TYPES or torch.compiler.is_compiling())
        and not src.is_nested
        and src.dim() == 3
        and padding.shape == src.shape[:2]
        and (padding.dtype == torch.bool or padding.is_floating_point())
        and not (torch.is_grad_enabled() and any(map(is_trainable, (src, *first.parameters()))))
    )


@functools.cache
def _zeroing(kind: type) -> type:
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    if kind is not nn.TransformerEncoder:
        return type(kind.__name__, (kind, _ZeroingPadding), names)
    return type(kind.__name__, (_ZeroingPadding,), names)


def _original(kind: type) -> type:
    first = kind.__bases__[0]
    return nn.TransformerEncoder if first is _ZeroingPadding else first


def keep_padding(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and not isinstance(module, _ZeroingPadding):
            kind: type = type(module)
            module.__class__ = _zeroing(kind)


def leave_padding_to_torch(model: nn.Module) -> None:
    for module in model.modules():
        if _ZeroingPadding in type(module).__bases__:
            module.__class__ = _original(type(module))
