"""Symbolic tensors, and the recorder that notes what is done to them."""

import contextvars
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from remotetensor import interrupts, storage, torch_internals
from remotetensor.backend import native
from remotetensor.calls import Function, name_of
from remotetensor.graph import eager, recording
from remotetensor.graph.effects import Effect
from remotetensor.graph.info import TensorInfo, describe, is_foreign
from remotetensor.graph.ir import Dag, Node
from remotetensor.graph.values import substitute
from remotetensor.torch_internals import dispatch_off, inference_mode

_VALUE_READERS = """
    item tolist numpy is_nonzero equal allclose __bool__ __int__
    __float__ __complex__ __index__ __array__ __dlpack__ __contains__
"""
_READS_VALUES = frozenset(_VALUE_READERS.split())

_READS_MEMORY = ("data_ptr", "untyped_storage", "storage", "storage_offset")

# Each takes several fake operators and gives a new tensor, and layers repeat the same calls.
_COSTLY = (F.linear, F.conv2d, F.layer_norm, F.scaled_dot_product_attention)

# Set while `deepcopy` is used to find the symbols in an object of any type, or to fill them in.
copying_symbols = contextvars.ContextVar[Any]("copying_symbols")


class GraphError(RuntimeError):
    """Something was done to a symbolic tensor that a graph cannot express."""


class Symbol(torch.Tensor):
    """Stands for a tensor of a graph. It has a shape and a dtype, but no values."""

    recorder: "Recorder"
    node: Node
    fake: torch.Tensor

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        found: list[Symbol] = []
        substitute((args, kwargs), found.append, Symbol)
        return found[0].recorder.call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise GraphError(
            f"{func} reached a symbolic tensor from code that a graph cannot record, such as "
            "TorchScript, torch.vmap or a C++ extension"
        )

    def to_torch(self) -> torch.Tensor:
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Symbol({self.node.info})"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        return copying_symbols.get(torch.clone)(self)


class Recorder:
    """Runs each call on fake tensors, which have torch's shapes, strides and errors."""

    def __init__(self, freeze: bool = False) -> None:
        self.dag = Dag()
        self.constants: dict[int, Symbol] = {}
        """By the id of the tensor."""
        self.closed = False
        self._freeze = freeze
        self._layouts: dict[str, Any] = {}
        self._fake_mode = torch_internals.new_fake_mode()

    def input(self, example: torch.Tensor, name: str, device: torch.device) -> Symbol:
        fake = self._fake(example, device)
        return self._symbol(self.dag.add_input(describe(example), name), fake)

    def symbol_for(self, tensor: torch.Tensor) -> Symbol:
        """A real tensor becomes a constant, which is read again in every call."""
        if isinstance(tensor, Symbol):
            if tensor.recorder is not self:
                raise GraphError("these symbolic tensors belong to different graphs")
            return tensor
        if id(tensor) not in self.constants:
            with dispatch_off():
                fake = self._fake(tensor, tensor.device)
            node = self.dag.add_constant(describe(tensor), tensor)
            self.constants[id(tensor)] = self._symbol(node, fake)
        return self.constants[id(tensor)]

    def call(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            attribute = function.__self__.__name__  # type: ignore[attr-defined]
            function, args = getattr, (*args, attribute)
        given: dict[Node, torch.Tensor] = {}

        def to_node(tensor: torch.Tensor) -> Node:
            node = self.symbol_for(tensor).node
            given[node] = tensor
            return node

        nodes = substitute((args, kwargs), to_node, torch.Tensor)
        if self.closed and function is not getattr:
            raise GraphError("this symbolic tensor was left over from a trace that has ended")
        if name in _READS_VALUES:
            return self._read(function, *nodes)
        if name in _READS_MEMORY or _names_npu(*nodes):
            raise GraphError(
                f"`{name}` needs a tensor's memory, and a symbolic one has none. In a graph use "
                "torch's factories, not remotetensor's, and choose the device when you compile"
            )
        if name == "__set__":
            raise GraphError(f"a graph cannot assign to a tensor's `{function.__self__.__name__}`")  # type: ignore[attr-defined]
        if mode := native.active_mode():
            self.dag.unsupported, self.dag.can_be_interpreted = mode, False
        fakes = substitute((args, kwargs), lambda x: self.symbol_for(x).fake, torch.Tensor)
        try:
            with interrupts.held(), self._fake_mode:
                result = self._run_fake(function, name, *fakes)
        except torch_internals.errors_without_values() as error:
            raise GraphError(
                f"the shape that {name_of(function)} gives cannot be worked out without values"
            ) from error

        has_tensors = any(isinstance(x, torch.Tensor) for x in torch_internals.tree_leaves(result))
        if not has_tensors and not (given and result is None and function is not getattr):
            return _checked_metadata(result)
        first_new = len(self.dag.nodes)
        node = recording.record(self.dag, function, nodes[0], nodes[1], result, fakes)
        for new in self.dag.nodes[first_new:]:
            new.stops_gradient = not torch.is_grad_enabled()
        return given[node] if node in given and has_tensors else self._wrapped(node, result)

    def _run_fake(self, function: Function, name: str, args: Any, kwargs: Any) -> Any:
        if function not in _COSTLY or "out" in kwargs or self.dag.unsupported:
            result = function(*args, **kwargs)
            return _as_batch_norm_lays_out(result) if name == "batch_norm" else result
        key = repr((name, substitute((args, kwargs), _layout_of, torch.Tensor)))
        if key not in self._layouts:
            self._layouts[key] = _layout_of(function(*args, **kwargs))
        shape, strides, dtype, device, _ = self._layouts[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def _wrapped(self, node: Node, result: Any) -> Any:
        if isinstance(result, torch.Tensor):
            return self._symbol(node, result)
        if not isinstance(result, list | tuple):
            return result
        items = [
            self._wrapped(recording.record_item(self.dag, node, index, item), item)
            for index, item in enumerate(result)
        ]
        return getattr(type(result), "_make", type(result))(items)

    def _read(self, function: Function, args: Any, kwargs: Any) -> Any:
        """Values can be read only if they are the same in every call."""
        part = self.dag.copy((args, kwargs))
        varies = any(node.users for node in part.inputs) or (part.constants and not self._freeze)
        if varies or any(node.effect is not Effect.NONE for node in part.nodes):
            raise GraphError(
                f"`{function.__name__}` needs the values of a symbolic tensor, which are not known "
                "until the graph runs, so a graph cannot branch on them or turn them into Python "
                "numbers. Use torch.where, or torch.compile, which splits the graph there"
            )
        args, kwargs = eager.interpret(part, [None] * len(part.inputs))
        return function(*args, **kwargs)

    def _fake(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        if is_foreign(tensor):
            self.dag.unsupported = f"an operand is a {type(tensor).__name__}"
        with dispatch_off():
            if not storage.has_ordinary_memory(tensor):
                with interrupts.held():
                    fake: torch.Tensor = self._fake_mode.from_tensor(tensor.detach())
                return fake
            shape, strides, dtype = tensor.shape, tensor.stride(), tensor.dtype
        with interrupts.held(), self._fake_mode, inference_mode(False):
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def _symbol(self, node: Node, fake: torch.Tensor) -> Symbol:
        assert isinstance(node.info, TensorInfo)
        shape, host = node.info.example_shape, torch.device("cpu")
        symbol = torch_internals.make_wrapper(Symbol, shape, [0] * len(shape), 0, fake.dtype, host)
        symbol.recorder, symbol.node, symbol.fake = self, node, fake
        return symbol


def _layout_of(fake: torch.Tensor) -> tuple[Any, ...]:
    strides = fake.stride() if fake.layout == torch.strided else None
    return fake.shape, strides, fake.dtype, fake.device, fake.layout


def _as_batch_norm_lays_out(fake: torch.Tensor) -> torch.Tensor:
    """On fake tensors it keeps any order of the dimensions, which the real kernel does not."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(fake.dim())
    return fake if last and fake.is_contiguous(memory_format=last) else fake.contiguous()


def _names_npu(args: Any, kwargs: dict[str, Any]) -> bool:
    given = (*args[1:2], kwargs.get("device"))
    return any(isinstance(value, str) and value.startswith("npu") for value in given)


def _checked_metadata(result: Any) -> Any:
    def refuse(_: Any) -> None:
        raise GraphError(
            "this size depends on the values of a symbolic tensor, and is not known until the "
            "graph runs"
        )

    substitute(result, refuse, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return result
