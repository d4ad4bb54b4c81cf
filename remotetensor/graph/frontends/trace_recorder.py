"""Records a call of a function on its real arguments, which stand for the graph's inputs."""

import inspect
import itertools
import traceback
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from remotetensor._torch import tracing
from remotetensor._torch.modes import disable_torch_function
from remotetensor.backend import native
from remotetensor.core import storage
from remotetensor.dispatch import overrides
from remotetensor.dispatch.call_info import Function, instances_in, name_of
from remotetensor.dispatch.fallback.moves import target_of
from remotetensor.graph.frontends.grad_modes import GradientObserver
from remotetensor.graph.frontends.proxy import Proxy, Recorder
from remotetensor.graph.frontends.sizes import INDEXING, NUMBERS
from remotetensor.graph.ir.dag import GraphError, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.ir.values import TensorInfo
from remotetensor.graph.state import aspects, code_names, objects
from remotetensor.graph.state.observer import Observer, located, opaque_code
from remotetensor.graph.state.snapshot import Snapshot
from remotetensor.weights import WrappedWeight

# One call that hides its matmuls.
_REDISPATCHED = {
    F.multi_head_attention_forward: overrides.redispatching(F.multi_head_attention_forward)
}

# A fake tensor has all of a real one's attributes but these, and those that are private.
_NOT_OF_FAKES = {"grad", "grad_fn", "is_leaf", "requires_grad", "retains_grad", "output_nr"}
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
_FLAGS = (Tensor.is_inference, Tensor.is_shared, Tensor.is_neg, Tensor.is_conj, Tensor.is_pinned)


class Unrolls(Exception):
    """The code loops over a size, so its graph would be long in the making, and serve no other."""


def memory_bytes(tensor: Tensor) -> bytes:
    with tracing.without_modes():
        memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        return memory.numpy().tobytes()


class TraceRecorder(Recorder, TorchFunctionMode):
    """As a mode, it also sees the calls that have no proxy among their operands."""

    def __init__(self, snapshot: Snapshot, inputs: Sequence[Tensor]) -> None:
        super().__init__(inputs)
        self._snapshot = snapshot
        self._inputs: dict[int, Proxy] = {}
        self.observer = self.gradients.listener = Observer(snapshot, self._is_symbolic)
        self.observer.formats_numbers = Proxy.__format__.__code__
        self.error: Exception | None = None
        """The first that it raised, which the code may have caught."""
        self.caught: GraphError | None = None
        """For a call that has raised. The real one might not, so the code must not go on."""
        self.may_be_caught: dict[Node, GraphError | None] = {}
        """The calls that may raise for some values, and whose error the code may catch.

        With the line that does so, unless that is a library's.
        """
        self.made_unseen: list[tuple[Tensor, bytes]] = []
        """Each with what it held when it was first used."""
        self.redispatched: set[Function | None] = set()

    def __torch_function__(
        self, func: Function, classes: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.observer.saw_operation()
        if func in _REDISPATCHED and func not in overrides.implemented:
            self.redispatched.add(func)
            with self:
                return _REDISPATCHED[func](*args, **(kwargs or {}))
        try:
            return self.call(func, args, kwargs or {})
        except GraphError as error:
            self.error = self.error or error
            raise
        except Exception as error:
            if not isinstance(error, TypeError | AttributeError):  # No value could change those.
                cause = GraphError(f"it catches an error of `{name_of(func)}`")
                self.caught = self.caught or located(
                    cause, list(traceback.walk_stack(inspect.currentframe()))
                )
            raise

    def add_inputs(
        self, inputs: Sequence[Tensor], flags: Sequence[bool], history: Sequence[Sequence[int]]
    ) -> None:
        """Given the sizes and strides of recent calls, as `input_layouts` lists them, it makes
        them symbolic."""
        self.observer.has_symbols = bool(history)
        columns = list(zip(*history, strict=True))
        for index, x in enumerate(inputs):
            count = len(native.input_layouts([x])[1])
            own, columns = columns[:count], columns[count:]
            layout = self.symbols.layout(own) if own else None
            with disable_torch_function():
                self._inputs[id(x)] = self.input(x, f"x{index}", x.device, flags[index], layout)

    def integer(self, history: tuple[Any, ...]) -> Any:
        """What stands for an int that has had these values. Call it after `add_inputs`."""
        self.observer.has_symbols = True
        size, is_new = self.symbols.integer(history)
        if is_new:
            self.values.add_example(history[-1])
        return size

    def refuse_to_unroll(self, size: Any) -> None:
        if self.symbols.may_differ(size):
            self.error = self.error or Unrolls()
            raise self.error

    def proxy_for(self, tensor: Tensor) -> Proxy:
        if id(tensor) in self._inputs:
            return super().proxy_for(self._inputs[id(tensor)])
        if not (type(tensor) is Proxy or tensor in self._snapshot or id(tensor) in self.constants):
            self._require_own_memory(tensor)
            if storage.is_in_host_memory(tensor):
                self.made_unseen.append((tensor, memory_bytes(tensor)))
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
        is_python = isinstance(function, types.FunctionType)
        if is_python and not code_names.is_framework(function.__module__):
            raise GraphError(f"`{function.__name__}` dispatches by itself, and cannot be recorded")
        if function is not Tensor.register_hook and any(map(_is_code, (*args, *kwargs.values()))):
            raise GraphError(f"`{name_of(function)}` calls back, which cannot be recorded")
        if (
            args
            and type(args[0]) is Proxy
            and getattr(function, "__self__", None) is tracing.VERSION
        ):
            raise GraphError("it reads the version of a tensor that it has computed")
        count = len(self.dag.nodes)
        result = super()._call(function, args, kwargs)
        for node in filter(_may_raise, self.dag.nodes[count:]):
            self._note_handlers(node)
        if function in _DROPOUTS and _is_idle(kwargs):
            # It gives its operand, though on a fake of symbolic size it gives a copy.
            return result if function in overrides.implemented else args[0]
        return self._operand_if_unchanged(result, args[0]) if args else result

    def _note_handlers(self, node: Node) -> None:
        for frame, line in _users_frames():
            if code_names.names_of(frame.f_code).catches_errors:
                self.may_be_caught[node] = None
                if not code_names.is_library(frame.f_globals.get("__name__")):
                    cause = GraphError(
                        f"it may catch an error of `{name_of(node.call.function)}`, in a call that "
                        "writes to a tensor or draws random numbers"
                    )
                    self.may_be_caught[node] = located(cause, [(frame, line)])
                    return

    def _operand_if_unchanged(self, result: Any, operand: Any) -> Any:
        """In torch, `x.contiguous()` and `x.float()` may be `x` itself, and code can tell."""
        if type(result) is not Proxy or result is operand or not isinstance(operand, Tensor):
            return result
        known = operand if type(operand) is Proxy else self._inputs.get(id(operand))
        known = self.constants.get(id(operand)) if known is None else known
        node = result.node
        if known is None or known.fake is not result.fake or node.effect is Effect.WRITES:
            return result
        # The graph's device is not known yet.
        is_move = node.call.function is Tensor.cpu or target_of(node.call)
        if is_move and any(
            _compares_identities(x) for x, _ in itertools.islice(_users_frames(), 1)
        ):
            raise GraphError("it may ask whether a move to the CPU has given the same tensor")
        if is_move or isinstance(operand, WrappedWeight):
            return result
        if known is operand:
            known.node = node  # A fake's strides may be wrong, so the call stays.
        return operand

    def _attribute_of_real(self, tensor: Tensor, name: str) -> Any:
        is_input = id(tensor) in self._inputs
        if name not in _NOT_OF_FAKES and not name.startswith("_"):
            return NotImplemented
        if is_input and name == "requires_grad":
            return NotImplemented  # The gradient mode's guard has it.
        value = self._guarded(tensor, lambda x: (getattr(x, name),))
        if not objects.is_stateless(value):
            raise GraphError(f"it reads a tensor's `{name}`, which a graph cannot follow")
        return value

    def _guarded(self, tensor: Tensor, read: Any) -> Any:
        return self._snapshot.note(tensor, aspects.called(read))[0]

    def _is_symbolic(self, value: Any) -> bool:
        found: list[Any] = instances_in([value], (Tensor, *NUMBERS))  # type: ignore[arg-type]
        return any(type(x) in (Proxy, *NUMBERS) or id(x) in self._inputs for x in found)


def _is_idle(dropout: dict[str, Any]) -> bool:
    return dropout.get("training") is False or (
        type(dropout.get("p")) is float and not dropout["p"]
    )


def _is_code(value: Any) -> bool:
    return callable(value) and not isinstance(value, type | Tensor)


def _users_frames() -> Iterator[tuple[types.FrameType, int]]:
    """Those of the traced code that are no framework's, from the innermost, with their lines."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is GradientObserver.observe.__code__:
            return
        if not code_names.is_framework(frame.f_globals.get("__name__")):
            yield frame, line


def _compares_identities(frame: types.FrameType) -> bool:
    is_users = not code_names.is_library(frame.f_globals.get("__name__"))
    return is_users and code_names.names_of(frame.f_code).compares_identities


def _may_raise(node: Node) -> bool:
    """For some values: an index may be out of range, and of torch's own calls nothing is known."""
    described = [x.info for x in node.operands if isinstance(x.info, TensorInfo)]
    gives_tensors = isinstance(node.info, TensorInfo | tuple) and not node.for_gradients
    has_indices = any(x.dtype in (torch.int32, torch.int64) for x in described)
    has_indices |= node.call.function in INDEXING and any(x.info is int for x in node.operands)
    return gives_tensors and (has_indices or not node.op)


opaque_code.add(TraceRecorder.__torch_function__.__code__)
opaque_code.update(
    x.__code__ for x in (Proxy.__deepcopy__, Proxy.to_torch, Proxy.__torch_dispatch__)
)
