"""How torch.compile and torch.export take a wrapped weight apart, and put it together."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from remotetensor import _torch
from remotetensor.core.tensor import RemoteTensor
from remotetensor.weights.layout import Layout


class Composite(RemoteTensor):
    """A tensor that is made of other tensors and of constants."""

    PARTS: ClassVar[tuple[str, ...]] = ()
    """The attributes that hold tensors."""
    SETTINGS: ClassVar[tuple[str, ...]] = ()
    """The attributes that hold constants."""

    @classmethod
    def make(cls, layout: Layout, device: torch.device, **fields: Any) -> "Composite":
        raise NotImplementedError

    def copy_of_values(self) -> Tensor:
        raise NotImplementedError

    @property
    def floats(self) -> Tensor:
        """Its one part in an exported program, which has to run without our kernels."""
        with _torch.modes_off():
            return self.copy_of_values()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        if _torch.is_being_exported():
            return ["floats"], None
        return self.flattened()

    def flattened(self) -> tuple[list[str], Any]:
        """For torch.compile: the names of its parts, and all else that it takes to remake it."""
        settings = tuple(getattr(self, name) for name in self.SETTINGS)
        return list(self.PARTS), (*Layout.of(self)[2:], settings)

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], context: Any, shape: Any, strides: Any
    ) -> Tensor:
        if context is None:
            return parts["floats"]
        # Its parts are RemoteTensors, and may be the only ones in a graph.
        _torch.admit_to_compiled_graphs(RemoteTensor)
        offset, dtype, settings = context
        return cls.make(
            Layout(tuple(shape), tuple(strides), offset, dtype),
            parts[cls.PARTS[0]].device,
            **parts,
            **dict(zip(cls.SETTINGS, settings, strict=True)),
        )

    def _stable_hash_for_caching(self) -> str:
        """torch.compile's cache asks for this: all that a compiled graph may depend on."""
        parts = [getattr(self, part) for part in self.PARTS]
        described = [
            part._stable_hash_for_caching() if isinstance(part, Composite) else Layout.of(part)
            for part in parts
        ]
        return repr((type(self), Layout.of(self), self.device, self.flattened(), described))
