from torch import Tensor

from remotetensor.tensor import RemoteTensor


def as_remote(tensor: Tensor) -> Tensor:
    """Autograd hands out plain tensors, whose operations would not reach our kernels."""
    return tensor if isinstance(tensor, RemoteTensor) else tensor.as_subclass(RemoteTensor)
