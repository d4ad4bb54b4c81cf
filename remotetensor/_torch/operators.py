"""Watches the ATen operators that a call runs, on real tensors or on shapes alone."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.lookup import needed_for, private

_FEATURE = "Estimating a compiled graph"

Observer = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes an operator with its arguments, runs it and returns the result."""


def observing(observer: Observer, opens_composites: bool = False) -> AbstractContextManager[Any]:
    """Torch takes composite operators apart first, but not in inference mode."""
    base: Any = private("torch.utils._python_dispatch.TorchDispatchMode", _FEATURE)
    if not isinstance(base, type):
        base()  # Raises the error that names it.

    class Observing(base):  # type: ignore[misc]
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if opens_composites and _is_composite(func):
                with self:  # `decompose` would prefer Python's versions, which run other kernels.
                    return func._op_dk(
                        torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs or {}
                    )
            return observer(func, args, kwargs or {})

    return Observing()


@needed_for(_FEATURE)
def _is_composite(operator: Any) -> bool:
    name = operator.name()
    is_torchs = operator.namespace == "aten" and torch._C._dispatch_has_kernel(name)
    return is_torchs and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, "CompositeImplicitAutograd"
    )


@needed_for(_FEATURE)
def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    formals = operator._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    return [given.get(x.name) for x in formals if x.alias_info and x.alias_info.is_write]


class Placeholders:
    """Makes host tensors without values. Whatever does not depend on one is still computed."""

    def __init__(self) -> None:
        self._mode = private("torch._subclasses.FakeTensorMode", _FEATURE)(
            allow_non_fake_inputs=True, allow_fallback_kernels=False
        )
        self._tensor = private("torch._subclasses.FakeTensor", _FEATURE)

    def like(self, meta: Tensor) -> Tensor:
        placeholder: Tensor = self._tensor(self._mode, meta.detach(), torch.device("cpu"))
        return placeholder

    @staticmethod
    def run(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An observer. Torch works out a grouped matmul's shape only in bfloat16."""
        if operator.overloadpacket.__name__ == "_grouped_mm":
            left, right, *rest = args
            return operator(left.bfloat16(), right.bfloat16(), *rest, **kwargs).to(left.dtype)
        return operator(*args, **kwargs)

    @staticmethod
    def lacked_values(error: BaseException) -> bool:
        names = {"DataDependentOutputException", "DynamicOutputShapeException"}
        return type(error).__name__ in names
