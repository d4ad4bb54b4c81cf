"""A quantized weight whose columns are stored in another order than its input's.

GPTQ's activation order gives one scale to columns that are not neighbours. Sorted by group they
make blocks, and the input is gathered to match.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.modes import (
    disable_torch_function,
    enable_torch_function,
    inference_mode,
    is_watched,
)
from remotetensor._torch.tensors import to_copy
from remotetensor.backend import device_of
from remotetensor.core import storage
from remotetensor.core.tensor import ORDINARY_TYPES
from remotetensor.dispatch.kernels import Kernel
from remotetensor.weights.base import Encoding, WrappedWeight, copy_to
from remotetensor.weights.layout import Layout
from remotetensor.weights.quantized import expert_calls, expert_views, kernels, packed_calls
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight
from remotetensor.weights.quantized.selected_experts import SELECTIONS
from remotetensor.weights.routing import in_turn
from remotetensor.weights.writes import Write

aten = torch.ops.aten


def _is_frozen_matrix(cls: Any, weight: Any, transposed: bool) -> bool:
    is_ours = type(weight) is cls and not weight.requires_grad
    return is_ours and weight.dim() == 2 and weight.transposed == transposed


def _matmul(function: Any, at: int, cls: Any, *args: Any, **kwargs: Any) -> Any:
    """The input is the argument `at`, and the weight is the next."""
    transposed = function not in (F.linear, aten.linear.default)
    if len(args) < at + 2 or not _is_frozen_matrix(cls, args[at + 1], transposed):
        return NotImplemented
    (input, weight), is_operator = args[at : at + 2], hasattr(function, "overloadpacket")
    # A tracer has to see this weight, and would take its stand-in for a constant.
    is_direct = type(input) in ORDINARY_TYPES and not is_watched()
    is_usual = is_direct or (is_operator and not isinstance(input, WrappedWeight))
    if not (
        is_usual and storage.has_ordinary_memory(input) and input.shape[-1:] == weight.order.shape
    ):
        return NotImplemented
    stored = weight.as_stored()
    with disable_torch_function() if is_operator else enable_torch_function():
        gathered = input.index_select(-1, weight.order)
        return function(*args[:at], gathered, stored, *args[at + 2 :], **kwargs)


def _embedding(cls: Any, input: Any, weight: Any, **options: Any) -> Any:
    if not _is_frozen_matrix(cls, weight, False) or options["max_norm"] is not None or is_watched():
        return NotImplemented
    stored = weight.as_stored()
    with enable_torch_function():
        return F.embedding(input, stored, **options).index_select(-1, weight.order.argsort())


def _matmuls(first: list[Any], second: list[Any]) -> dict[Any, Kernel]:
    return {f: partial(_matmul, f, at) for at, some in enumerate([first, second]) for f in some}


class ReorderedWeight(QuantizedWeight):
    PARTS = ("packed", "order")
    FUNCTIONS = in_turn(
        _matmuls(
            [F.linear, torch.mm, Tensor.mm, torch.matmul, Tensor.matmul, Tensor.__matmul__],
            [torch.addmm, Tensor.addmm],
        ),
        {F.embedding: _embedding},
        expert_calls.FUNCTIONS,
        expert_views.FUNCTIONS,
    )
    OPERATORS = in_turn(
        _matmuls([aten.linear.default, aten.mm.default], [aten.addmm.default]),
        {to_copy: packed_calls.OPERATORS[to_copy]},
        expert_calls.OPERATORS,
        expert_views.OPERATORS,
        SELECTIONS,
    )

    order: Tensor
    """int64, with a row for each expert: stored column `c` multiplies the input's `order[c]`."""

    @staticmethod
    def of(stored: QuantizedWeight, order: Tensor) -> "ReorderedWeight":
        """The order has to be a permutation."""
        with disable_torch_function(), inference_mode(False):
            fields = stored.fields() | {"order": copy_to(order.long(), device_of(stored))}
            return ReorderedWeight.make(Layout.of(stored), stored.device, **fields)  # type: ignore[return-value]

    def as_stored(self) -> QuantizedWeight:
        """The weight that the gathered input is multiplied by."""
        fields = {x: getattr(self, x) for x in (*QuantizedWeight.PARTS, *self.SETTINGS)}
        return QuantizedWeight.make(Layout.of(self), self.device, **fields)

    def _columns(self, values: Tensor) -> tuple[int, Tensor]:
        """The summed dimension, and the order spread over the other."""
        summed, other = (-2, -1) if self.transposed else (-1, -2)
        return summed, kernels.fetched(self.order).to(values.device).unsqueeze(other).expand_as(
            values
        )

    def read_values(self) -> Tensor:
        stored = super().read_values()
        return stored.scatter(*self._columns(stored), stored)

    def _updated(self, values: Tensor, write: Write) -> Tensor:
        values = values.detach().cpu()
        new = super()._updated(values.gather(*self._columns(values)), write)
        return new if isinstance(new, QuantizedWeight) else Layout.of(self).arrange(values)

    def encoding(self) -> Encoding:
        """The order is small, and stays in host memory."""
        stored, order = super().encoding(), self.order.detach().to("cpu", copy=True)

        def decode(data: Tensor, layout: Layout) -> Tensor:
            return ReorderedWeight.of(stored.decode(data, layout), order)  # type: ignore[arg-type]

        return Encoding(stored.format, decode, stored.rows_together if self.dim() == 2 else 0)
