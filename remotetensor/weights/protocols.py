"""How Python shows, copies and pickles a wrapped weight, and how torch takes it apart."""

import copy
import multiprocessing.context
from typing import Any, SupportsIndex

from torch import Tensor

from remotetensor._torch.compiler import admit_to_compiled_graphs, is_being_exported
from remotetensor._torch.modes import (
    disable_torch_function,
    modes_off,
)
from remotetensor.core.tensor import RemoteTensor
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.identity import standing_in, user_attributes
from remotetensor.weights.layout import Layout
from remotetensor.weights.revision import revision


class PortableWeight(WrappedWeight):
    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        facts = {"shape": tuple(self.shape), "dtype": self.dtype}
        if not isinstance(self, WrappedWeight):  # It has just caught up.
            return repr(self)
        facts |= {name: getattr(self, name) for name in self.SETTINGS}
        if all(isinstance(getattr(self, part), RemoteTensor) for part in self.PARTS):
            facts["remote_device"] = self.remote_device
        listed = ", ".join(f"{name}={value!r}" for name, value in facts.items())
        return f"{type(self).__name__}({listed})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickles as its values, so the file opens without remotetensor."""
        values = self.copy_of_values().requires_grad_(self._trains_as_floats())
        if child := multiprocessing.context.get_spawning_popen():
            # Its memory is sent by descriptor, which must stay open until the child has started.
            vars(child).setdefault("weights", []).append(values)
        return standing_in(values, self).__reduce_ex__(protocol)

    def __copy__(self) -> "WrappedWeight":
        duplicate = self.shallow_copy()
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[Any, Any]) -> RemoteTensor:
        if self.shared.successor is not None:
            with disable_torch_function():
                current = standing_in(self._with_history(self._current()), self)
            return copy.deepcopy(current, memo)  # type: ignore[return-value]
        duplicate = memo[id(self)] = self.copied()
        standing_in(duplicate, self)
        if self.requires_grad and self.can_train():
            duplicate.requires_grad = True
        duplicate.shared.widening = copy.deepcopy(self.shared.widening, memo)
        vars(duplicate).update(copy.deepcopy(user_attributes(self), memo))
        return duplicate

    # How torch.compile and torch.export take it apart, and put it together.

    @property
    def floats(self) -> Tensor:
        """Its one part in an exported program, which has to run without our kernels."""
        with modes_off():
            return self.copy_of_values()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        if is_being_exported():
            return ["floats"], None
        settings = tuple(getattr(self, name) for name in self.SETTINGS)
        return list(self.PARTS), (*Layout.of(self)[2:], settings)

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], context: Any, shape: Any, strides: Any
    ) -> Tensor:
        if context is None:
            return parts["floats"]
        # Its parts are RemoteTensors, and may be the only ones in a graph.
        admit_to_compiled_graphs(RemoteTensor)
        offset, dtype, settings = context
        layout = Layout(tuple(shape), tuple(strides), offset, dtype)
        fields = parts | dict(zip(cls.SETTINGS, settings, strict=True))
        weight = cls.make(layout, parts[cls.PARTS[0]].device, **fields)
        weight.shared.is_stray = True
        return weight

    def _stable_hash_for_caching(self) -> str:
        """torch.compile's cache asks for this: all that a compiled graph may depend on."""
        parts = [getattr(self, part) for part in self.PARTS]
        described = [
            part._stable_hash_for_caching() if isinstance(part, PortableWeight) else Layout.of(part)
            for part in parts
        ]
        own = type(self), Layout.of(self), self.device, self.__tensor_flatten__()
        return repr((revision(), own, described))
