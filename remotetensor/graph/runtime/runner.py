"""A recorded graph with its compiled form: what `Graph.compile` gives, and `trace` keeps."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from remotetensor import _torch
from remotetensor._torch import disable_torch_function
from remotetensor.backend import (
    device_of,
)
from remotetensor.core import storage
from remotetensor.core.tensor import ORDINARY_TYPES, RemoteTensor, as_remote
from remotetensor.graph.frontends.symbolic import GraphError, Recorder, copying_symbols
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Node
from remotetensor.graph.passes.moves import why_not_on_one_device
from remotetensor.graph.passes.pipeline import compile_dag
from remotetensor.graph.passes.quantized import assumed_of
from remotetensor.graph.runtime import interpreter
from remotetensor.graph.runtime.frozen import Snapshot, copy_in_each_call, copy_of
from remotetensor.weights import WrappedWeight

_TORCH_VALUES = (torch.dtype, torch.device, torch.Size)
_PLAIN_VALUES = (type(None), bool, int, float, complex, str, bytes, *_TORCH_VALUES)


def is_plain_value(value: Any) -> bool:
    return isinstance(value, _PLAIN_VALUES)


def flatten(value: Any) -> tuple[list[Any], Any]:
    """As torch's, except that a size is a leaf: it would be put together again as a tuple."""
    return _torch.tree_flatten(value, lambda x: type(x) is torch.Size)


def map_tensors(convert: Callable[[torch.Tensor], Any], value: Any) -> Any:
    leaves, structure = flatten(value)
    leaves = [convert(x) if isinstance(x, torch.Tensor) else x for x in leaves]
    return _torch.tree_unflatten(leaves, structure)


class _Results:
    """The structure that a graph's results are returned in: tuples, dicts or any object."""

    def __init__(self, outputs: Any, recorder: Recorder) -> None:
        self._leaves, self._structure = flatten(outputs)
        self._positions: dict[int, int] = {}
        self.nodes: list[Node] = []

        def note(tensor: torch.Tensor) -> torch.Tensor:
            if self._positions.setdefault(id(tensor), len(self.nodes)) == len(self.nodes):
                self.nodes.append(recorder.symbol_for(tensor).node)
            return tensor

        self._convert(note)

    def rebuild(self, values: Sequence[Any]) -> Any:
        leaves = self._convert(lambda tensor: values[self._positions[id(tensor)]])
        return _torch.tree_unflatten(leaves, self._structure)

    def _convert(self, convert: Callable[[torch.Tensor], Any]) -> list[Any]:
        def converted(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return convert(leaf)
            if is_plain_value(leaf):
                return leaf
            token = copying_symbols.set(convert)
            try:
                return copy.deepcopy(leaf)
            finally:
                copying_symbols.reset(token)

        return [converted(leaf) for leaf in self._leaves]


class Compiled:
    """One graph, for one device and one set of input layouts."""

    def __init__(
        self,
        recorder: Recorder,
        outputs: Any,
        snapshot: Snapshot,
        freeze: bool,
        renew: Callable[[list[torch.Tensor]], list[torch.Tensor]],
    ) -> None:
        """Of the constants that are returned, `renew` picks those that each call must copy."""
        self._results = _Results(outputs, recorder)
        self._snapshot, self._freeze = snapshot, freeze
        results = tuple(self._results.nodes)
        self.dag = self._differentiable = recorder.dag.copy(results)
        if any(node.for_gradients for node in recorder.dag.nodes):
            self._differentiable = recorder.dag.copy(results, for_gradients=True)
        self._knows_gradients = not recorder.gradients.missed_a_function
        self.enables_gradients = any(node.gradients for node in self._differentiable.nodes)

        aliases = Aliases(self.dag)
        self._written = _ids(filter(aliases.is_written, self.dag.constants))
        self._returned = _ids(filter(aliases.is_returned, self.dag.constants)) - self._written
        self._addressed = _ids(filter(aliases.is_addressed, self.dag.constants))
        inputs = list(enumerate(self.dag.inputs))
        self.written_inputs = [i for i, x in inputs if aliases.is_written(x)]
        self.addressed_inputs = [i for i, x in inputs if aliases.is_addressed(x)]
        nodes = (*self.dag.constants, *self._differentiable.constants)
        constants = {id(node.value): node.value for node in nodes if node.value is not None}
        self._live = [x for key, x in constants.items() if not freeze or key in self._written]
        self._layouts = self._read_layouts()

        returned = [constants[key] for key in self._returned]
        renewed = renew([x for x in returned if not isinstance(x, WrappedWeight)])
        self._returned -= set(map(id, renewed))
        for dag in {self.dag, self._differentiable}:
            for node in dag.constants:
                if any(node.value is x for x in renewed):
                    copy_in_each_call(dag, node, id(node.value) in self._addressed)

        why_spread = why_not_on_one_device(self.dag) if not snapshot.device.is_host else None
        self._has_one_device = why_spread is None
        self.dag.unsupported = self.dag.unsupported or why_spread
        self.dag.unsupported = snapshot.device.supports_graphs().reason or self.dag.unsupported
        for key in constants.keys() - self._written if freeze else ():
            self._frozen(constants[key])
        self._executable = None if self.dag.unsupported else compile_dag(self.dag, snapshot, freeze)

    def __str__(self) -> str:
        return str(self._executable or f"graph that runs call by call: {self.dag.unsupported}")

    def is_stale(self) -> bool:
        """Whether a constant has been given another shape, dtype, layout or kind of storage."""
        return self._read_layouts() != self._layouts

    def refresh(self) -> None:
        """Compiles the same calls again, for constants that have been quantized or widened."""
        layouts = self._read_layouts()
        if [x[:3] for x in layouts] != [x[:3] for x in self._layouts]:
            raise GraphError(
                "a constant has changed its shape, dtype or strides: build the graph again"
            )
        if self._executable:
            self._executable = compile_dag(self.dag, self._snapshot, self._freeze)
        self._layouts = layouts

    def runs_natively(self, inputs: Sequence[torch.Tensor]) -> bool:
        return self._executable is not None and not self._needs_gradients(inputs)

    def run_native(self, inputs: Sequence[torch.Tensor]) -> Any:
        assert self._executable
        return self._results.rebuild(self._executable(inputs))

    def run_eager(self, inputs: Sequence[torch.Tensor]) -> Any:
        if not self._knows_gradients and self._needs_gradients(inputs):
            raise GraphError(
                "a gradient is needed through a custom autograd.Function that could not be "
                "recorded, as happens under a profiler: make the graph again outside it"
            )
        place = functools.partial(self._placed, move=self._has_one_device)
        results = interpreter.interpret(
            self._differentiable, self.place(inputs), self._constant, place
        )
        return self._results.rebuild(results)

    def place(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The inputs as RemoteTensors, on the graph's device unless it needs their very memory."""
        staying = {*self.written_inputs, *self.addressed_inputs}
        return [self._placed(x, move=i not in staying) for i, x in enumerate(inputs)]

    def _needs_gradients(self, inputs: Sequence[torch.Tensor]) -> bool:
        is_on = self.enables_gradients or torch.is_grad_enabled()
        return is_on and any(x.requires_grad for x in (*inputs, *self._live))

    def _read_layouts(self) -> list[Any]:
        with disable_torch_function():
            return [
                (
                    x.shape,
                    x.dtype,
                    storage.has_ordinary_memory(x) and x.stride(),
                    assumed_of(x),  # First, as it may change the type.
                    type(x),
                )
                for x in self._live
            ]

    def _constant(self, tensor: torch.Tensor) -> Any:
        if id(tensor) in self._written:
            return tensor
        whole = id(tensor) in self._addressed
        if not self._freeze:
            return self._placed(tensor, move=self._has_one_device and not whole)
        frozen = self._frozen(tensor)
        return copy_of(frozen, None, whole) if id(tensor) in self._returned else frozen

    def _frozen(self, constant: torch.Tensor) -> torch.Tensor:
        return self._snapshot.of(constant, id(constant) in self._addressed, self._has_one_device)

    def _placed(self, value: Any, move: bool = True) -> Any:
        is_usual = type(value) in ORDINARY_TYPES
        if not is_usual or interpreter.is_in_a_mode() or not storage.has_ordinary_memory(value):
            return value
        with interpreter.gradient_mode(self.enables_gradients or None):
            if move and device_of(value) != self._snapshot.device:
                return RemoteTensor.from_torch(value, self._snapshot.device)
            return as_remote(value)


def _ids(constants: Iterable[Node]) -> set[int]:
    return {id(node.value) for node in constants}
