"""CUDA's rules for which devices the tensors of one call may be on."""

from torch import Tensor

from remotetensor._torch.modes import functorch_active
from remotetensor.backend import Device, device_of, host
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor
from remotetensor.dispatch.call_info import CallInfo
from remotetensor.dispatch.placement import require_one_device

# These take lengths or split points from the host.
_WITH_HOST_INTEGERS = {
    *("ctc_loss", "pack_padded_sequence", "pad_packed_sequence", "tensor_split"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
}

_INDEXING = {"getitem", "setitem", "index_put"}


def place_of(tensor: Tensor) -> Device:
    """A plain tensor is the host's even on a device's memory, as `as_plain` gives it."""
    is_plain = not isinstance(tensor, RemoteTensor) and tensor.is_cpu
    return host() if is_plain else device_of(tensor)


def check_placement(call: CallInfo[Tensor]) -> None:
    # A torch.func transform's tensors do not tell their device, and sparse ones are the host's.
    if len(call.operands) < 2 or functorch_active():
        return
    places = list(map(place_of, call.operands))
    if len(set(places)) == 1:
        return
    name = call.name
    anchored = call.operands[:1] if name in _INDEXING else call.written

    def may_stay_on_host(tensor: Tensor) -> bool:
        if not storage.has_ordinary_memory(tensor):
            return True
        if any(tensor is target for target in anchored):
            return False
        is_length = name in _WITH_HOST_INTEGERS and not tensor.is_floating_point()
        return name in _INDEXING or is_length or (tensor.dim() == 0 and name != "stack")

    placed = zip(call.operands, places, strict=True)
    require_one_device(call, (at for x, at in placed if not (at.is_host and may_stay_on_host(x))))
