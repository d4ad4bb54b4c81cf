from torch import Tensor

from remotetensor.tensor import RemoteTensor
from remotetensor.torch_internals import is_legacy_batched


def as_remote(tensor: Tensor) -> Tensor:
    """Autograd hands out plain tensors, whose operations would not reach our kernels."""
    if isinstance(tensor, RemoteTensor) or is_legacy_batched(tensor):
        return tensor
    return tensor.as_subclass(RemoteTensor)
