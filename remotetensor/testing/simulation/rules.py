"""CUDA's rules for which devices the tensors of one call may be on.

They follow `device_check` in torch's native_functions.yaml, TensorIterator's allowance for host
scalars, and the checks in ATen's indexing.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.devices import OperatorMode, no_torch_function
from remotetensor.dispatch.call_info import CallInfo, tensors_in
from remotetensor.dispatch.placement import spans_devices
from remotetensor.testing.simulation import origins
from remotetensor.testing.simulation.accelerator import Accelerator, Place

Placed = tuple[Tensor, Place]

# Beyond `spans_devices`, these move their operands themselves, or keep sizes on the host.
_COPYING = {
    *("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter"),
    *("pad_sequence", "bernoulli", "tensor", "as_tensor", "asarray", "sparse_coo_tensor"),
    *("nested_view_from_jagged", "nested_view_from_buffer", "nested_from_padded_tensor"),
}

# These take lengths or split points from the host.
_WITH_HOST_INTEGERS = {
    *("ctc_loss", "pack_padded_sequence", "pad_packed_sequence", "tensor_split"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
}

# And these take their second argument from nowhere else.
_ONLY_FROM_HOST = {
    "pack_padded_sequence": "'lengths' argument should be a 1D CPU int64 tensor, but got 1D {}",
    "tensor_split": "tensor_split expected tensor_indices_or_sections to be on cpu, but it's on {}",
}

_READING_BY_INDEX = {"getitem", "index", "unsafe_index"}
_WRITING_BY_INDEX = {"index_put", "index_put_impl", "unsafe_index_put"}

# Their last operand, if it has no dimensions, is read as a number from any device.
# With each is the count of the operands that always come before it.
_WITH_A_VALUE = {"masked_fill": 2, "index_fill": 2}
_WITH_A_VALUE |= dict.fromkeys(["fill", "setitem", *_WRITING_BY_INDEX], 1)

# These are not elementwise, so a host tensor without dimensions is no number to them.
_WITHOUT_SCALARS = {
    *("stack", "hstack", "vstack", "dstack", "column_stack", "cat", "equal"),
    *("embedding", "index_select", "gather", "cross_entropy", "nll_loss", "nll_loss_forward"),
    *("masked_fill", "scatter", "scatter_add", "take", "index_add", "index_copy"),
    *("linear", "addmm", "baddbmm"),
}

# These compare their operands' devices themselves, and then only make views.
_CHECKING_FIRST = {"meshgrid"}


class _Thread(threading.local):
    is_checked = True


thread = _Thread()


@contextlib.contextmanager
def unchecked_placement() -> Iterator[None]:
    """Lets host tensors be operands again, as they may outside a simulation."""
    before, thread.is_checked = thread.is_checked, False
    try:
        yield
    finally:
        thread.is_checked = before


def misplaced(devices: Accelerator, message: str, tensors: Iterable[Placed]) -> RuntimeError:
    with no_torch_function():
        lines = [f"\n  {devices.device_at(at)}: {origins.describe(x)}" for x, at in tensors]
    return RuntimeError(message + "".join(lines))


def _binding(call: CallInfo[Tensor], placed: list[Placed]) -> list[Placed]:
    """The operands that have to be on one device."""
    name, written = call.name, call.written
    if len(placed) > _WITH_A_VALUE.get(name, len(placed)) and placed[-1][0].dim() == 0:
        placed = placed[:-1]
    indices: list[Tensor] = []
    if name in _READING_BY_INDEX or name in _WRITING_BY_INDEX or name == "setitem":
        indices = tensors_in(call.args[1:2], call.kwargs.get("indices"))
        written = call.operands[:1]

    def may_stay_on_host(tensor: Tensor) -> bool:
        if tensor.is_meta or any(tensor is index for index in indices):
            return True
        if any(tensor is target for target in written):
            return False
        is_length = name in _WITH_HOST_INTEGERS and not tensor.is_floating_point()
        return is_length or (tensor.dim() == 0 and name not in _WITHOUT_SCALARS)

    return [(x, at) for x, at in placed if at is not None or not may_stay_on_host(x)]


def _conflict(call: CallInfo[Tensor], places: Sequence[Place]) -> list[Placed]:
    """Two operands that may not meet, with the host's last, or nothing."""
    if len(set(places)) < 2 or spans_devices(call) or call.name in _COPYING:
        return []
    with no_torch_function():
        placed = _binding(call, list(zip(call.operands, places, strict=True)))
    groups = [placed]
    if call.name.startswith("foreach_"):  # Each position in the lists is a call of its own.
        by_id = {id(x): (x, at) for x, at in placed}
        lists = (x for x in call.args if isinstance(x, list | tuple))
        groups = [
            [by_id[id(x)] for x in row if id(x) in by_id] for row in zip(*lists, strict=False)
        ]
    for group in groups:
        first_at = {at: (x, at) for x, at in reversed(group)}
        if len(first_at) > 1:
            return sorted(first_at.values(), key=lambda pair: (pair[1] is None, pair[1]))[:2]
    return []


class _Referee(OperatorMode):
    """Raises the error if one of the call's operators does mix devices.

    The arguments alone do not tell: `x.view(n)` reads a tensor as a number, and `x[1:] = y` copies.
    """

    def __init__(self, devices: Accelerator, message: str, conflict: list[Placed]) -> None:
        super().__init__()
        self._devices, self._message, self._conflict = devices, message, conflict
        self._temporaries: dict[int, Placed] = {}

    def run_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = CallInfo[Tensor](operator, args, kwargs)
        known, find = self._temporaries, self._devices.place_of
        places = [known[id(x)][1] if id(x) in known else find(x) for x in call.operands]
        if getattr(call.function, "namespace", None) == "aten" and _conflict(call, places):
            raise misplaced(self._devices, self._message, self._conflict)
        result = call.run()
        place = next((at for at in places if at is not None), None)
        if places and not call.is_in_place:
            known.update({id(x): (x, place) for x in tensors_in(result)})
        return result


def run_checked(devices: Accelerator, call: CallInfo[Tensor], places: Sequence[Place]) -> Any:
    if not thread.is_checked or len(places) < 2:
        return devices.run(call, places)
    if call.name in _ONLY_FROM_HOST and places[1] is not None:
        message = _ONLY_FROM_HOST[call.name].format(devices.device(places[1]))
        raise misplaced(devices, message, [(call.operands[1], places[1])])
    if not (conflict := _conflict(call, places)) or not devices.can_check(call):
        return devices.run(call, places)
    first, second = (devices.device_at(at) for _, at in conflict)
    message = (
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first} and {second}! (in {call.name})"
    )
    if call.name in _READING_BY_INDEX:
        message += (
            "\nindices should be either on cpu or on the same device as the indexed tensor "
            f"({devices.device_at(places[0])})"
        )
    # Our own devices would refuse these before any operator runs, and not say where they were made.
    on_two = all(at is not None and x.dim() for x, at in conflict)
    if call.name in _CHECKING_FIRST or (on_two and call.is_known and call.name != "setitem"):
        raise misplaced(devices, message, conflict)
    with _Referee(devices, message, conflict).pushed():
        return devices.run(call, places)


def check_generator(devices: Accelerator, generator: torch.Generator, place: Place) -> None:
    expected, found = devices.device_at(place).type, generator.device.type
    if thread.is_checked and expected != found:
        raise RuntimeError(f"Expected a '{expected}' device type for generator but found '{found}'")
