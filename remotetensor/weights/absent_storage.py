"""What a wrapped weight gives when it is asked for its storage."""

from typing import Any, NoReturn

import torch

from remotetensor._torch import is_being_compiled


def refuse_memory(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "a quantized or offloaded weight has no floats in memory: use `weight.to_torch()`"
    )


class _AbsentStorage(torch.UntypedStorage):
    """It is on the meta device, so torch refuses to put a tensor on it. A write would be lost."""

    data_ptr = copy_ = fill_ = resize_ = share_memory_ = byteswap = refuse_memory
    __getitem__ = __setitem__ = refuse_memory


def storage_of(weight: torch.Tensor) -> Any:
    """Torch's own has a null address. Only a compiler, which never reads it, gets that one."""
    return NotImplemented if is_being_compiled() else _AbsentStorage(weight.nbytes, device="meta")
