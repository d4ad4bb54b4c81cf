"""Records a call of a function on its real arguments, which stand for the graph's inputs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from remotetensor._torch.modes import disable_torch_function
from remotetensor.backend import native
from remotetensor.core import storage
from remotetensor.dispatch import overrides
from remotetensor.dispatch.call_info import Function, instances_in
from remotetensor.graph.frontends.proxy import Proxy, Recorder
from remotetensor.graph.frontends.sizes import NUMBERS
from remotetensor.graph.ir.dag import GraphError
from remotetensor.graph.state import aspects
from remotetensor.graph.state.observer import Observer, opaque_code
from remotetensor.graph.state.snapshot import Snapshot

# One call that hides its matmuls.
_OPENED = {F.multi_head_attention_forward: overrides.redispatching(F.multi_head_attention_forward)}

# A fake tensor has all of a real one's attributes but these, and those that are private.
_NOT_OF_FAKES = {"grad", "grad_fn", "is_leaf", "requires_grad", "retains_grad", "output_nr"}
_FLAGS = (Tensor.is_inference, Tensor.is_shared, Tensor.is_neg, Tensor.is_conj, Tensor.is_pinned)


class TraceRecorder(Recorder, TorchFunctionMode):
    """As a mode, it also sees the calls that have no proxy among their operands."""

    def __init__(self, snapshot: Snapshot, inputs: Sequence[Tensor]) -> None:
        super().__init__(inputs)
        self._snapshot = snapshot
        self._inputs: dict[int, Proxy] = {}
        self.observer = self.gradients.listener = Observer(snapshot, self._is_symbolic)
        self.error: GraphError | None = None
        """The first that it raised, which the code may have caught."""
        self.opened: set[Function | None] = set()

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.observer.saw_operation()
        if func in _OPENED and func not in overrides.implemented:
            self.opened.add(func)
            with self:
                return _OPENED[func](*args, **(kwargs or {}))
        try:
            return self.call(func, args, kwargs or {})
        except GraphError as error:
            self.error = self.error or error
            raise

    def add_inputs(
        self, inputs: Sequence[Tensor], flags: Sequence[bool], history: Sequence[Sequence[int]]
    ) -> None:
        """Given the sizes and strides of several calls, as `input_layouts` lists them, it makes
        them symbolic."""
        columns = list(zip(*history, strict=True)) if len(history) > 1 else []
        for index, x in enumerate(inputs):
            count = len(native.input_layouts([x])[1])
            own, columns = columns[:count], columns[count:]
            layout = self.symbols.layout(own) if own else None
            with disable_torch_function():
                self._inputs[id(x)] = self.input(x, f"x{index}", x.device, flags[index], layout)

    def proxy_for(self, tensor: Tensor) -> Proxy:
        if id(tensor) in self._inputs:
            return super().proxy_for(self._inputs[id(tensor)])
        if not (type(tensor) is Proxy or tensor in self._snapshot or id(tensor) in self.constants):
            self._require_own_memory(tensor)
        return super().proxy_for(tensor)

    def _require_own_memory(self, made: Tensor) -> None:
        """For a tensor that the code has made unseen, as `torch.Tensor(x)` does."""
        known = (*self._snapshot.inputs, *self._snapshot.constants.values())
        inputs = [x for x in known if issubclass(type(x), Tensor)]
        with disable_torch_function():
            memories = [x.untyped_storage() for x in (made, *inputs) if storage.has_storage(x)]
            if storage.has_storage(made) and memories.count(memories[0]) > 1:
                raise GraphError("it makes an alias of a tensor in a way that cannot be recorded")

    def _call(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for generator in instances_in((args, kwargs), torch.Generator):
            if generator not in self._snapshot:
                raise GraphError("it makes a torch.Generator, which a graph would make only once")
        if function in _FLAGS and type(args[0]) is not Proxy:
            return self._guarded(args[0], lambda x: (function(x),))
        return super()._call(function, args, kwargs)

    def _attribute_of_real(self, tensor: Tensor, name: str) -> Any:
        is_input = id(tensor) in self._inputs
        if name not in _NOT_OF_FAKES and not name.startswith("_"):
            return NotImplemented
        if is_input and name == "requires_grad":
            return NotImplemented  # The gradient mode's guard has it.
        value = self._guarded(tensor, lambda x: (getattr(x, name),))
        if not aspects.is_stateless(value):
            raise GraphError(f"it reads a tensor's `{name}`, which a graph cannot follow")
        return value

    def _guarded(self, tensor: Tensor, read: Any) -> Any:
        return self._snapshot.note(tensor, aspects.called(read))[0]

    def _is_symbolic(self, value: Any) -> bool:
        found: list[Any] = instances_in([value], (Tensor, *NUMBERS))  # type: ignore[arg-type]
        return any(type(x) in (Proxy, *NUMBERS) or id(x) in self._inputs for x in found)


opaque_code.add(TraceRecorder.__torch_function__.__code__)
opaque_code.update(
    x.__code__ for x in (Proxy.__deepcopy__, Proxy.to_torch, Proxy.__torch_dispatch__)
)
