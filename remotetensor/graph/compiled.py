"""A recorded graph with its compiled form: what `Graph.compile` gives, and `trace` keeps."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from remotetensor import storage, torch_internals
from remotetensor.graph import eager
from remotetensor.graph.aliases import Aliases
from remotetensor.graph.compiler import compile_dag
from remotetensor.graph.ir import Node
from remotetensor.graph.snapshot import Snapshot
from remotetensor.graph.symbolic import Recorder, copying_symbols
from remotetensor.tensor import ORDINARY_TYPES, RemoteTensor, as_remote
from remotetensor.torch_internals import dispatch_off

_PLAIN_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def is_plain_value(value: Any) -> bool:
    return isinstance(value, _PLAIN_VALUES)


class _Results:
    """The structure that a graph's results are returned in: tuples, dicts or any object."""

    def __init__(self, outputs: Any, recorder: Recorder) -> None:
        self._leaves, self._structure = torch_internals.tree_flatten(outputs)
        self._positions: dict[int, int] = {}
        self.nodes: list[Node] = []

        def note(tensor: torch.Tensor) -> torch.Tensor:
            if self._positions.setdefault(id(tensor), len(self.nodes)) == len(self.nodes):
                self.nodes.append(recorder.symbol_for(tensor).node)
            return tensor

        self._convert(note)

    def rebuild(self, values: Sequence[Any]) -> Any:
        leaves = self._convert(lambda tensor: values[self._positions[id(tensor)]])
        return torch_internals.tree_unflatten(leaves, self._structure)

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

    def __init__(self, recorder: Recorder, outputs: Any, snapshot: Snapshot, freeze: bool) -> None:
        self._results = _Results(outputs, recorder)
        self.dag = recorder.dag.copy(tuple(self._results.nodes))
        self._snapshot, self._freeze = snapshot, freeze
        aliases = Aliases(self.dag)
        self._written = [x.value for x in self.dag.constants if aliases.is_written(x)]
        self.written_inputs = [i for i, x in enumerate(self.dag.inputs) if aliases.is_written(x)]
        constants = [node.value for node in self.dag.constants if node.value is not None]
        self._live = [x for x in constants if not freeze or self._is_written(x)]
        self._layouts = self._read_layouts()
        if snapshot.device.startswith("cuda"):
            self.dag.unsupported = "on CUDA, each operation is a kernel of its own"
        self._executable = None
        if not self.dag.unsupported:
            self._executable = compile_dag(self.dag, snapshot, freeze)
        elif freeze:
            for constant in constants:
                self._constant(constant)

    def __str__(self) -> str:
        return str(self._executable or f"graph that runs call by call: {self.dag.unsupported}")

    def is_stale(self) -> bool:
        """Whether a constant has been given another shape, dtype, layout or kind of storage."""
        return self._read_layouts() != self._layouts

    def runs_natively(self, inputs: Sequence[torch.Tensor]) -> bool:
        tracked = [*inputs, *self._live] if torch.is_grad_enabled() else []
        return self._executable is not None and not any(x.requires_grad for x in tracked)

    def run_native(self, inputs: Sequence[torch.Tensor]) -> Any:
        assert self._executable
        return self._results.rebuild(self._executable(inputs))

    def run_eager(self, inputs: Sequence[torch.Tensor]) -> Any:
        results = eager.interpret(self.dag, self.place(inputs), self._constant, self._placed)
        return self._results.rebuild(results)

    def place(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The inputs as RemoteTensors, on the graph's device unless it writes to them."""
        return [self._placed(x, move=i not in self.written_inputs) for i, x in enumerate(inputs)]

    def _read_layouts(self) -> list[Any]:
        with dispatch_off():
            return [
                (x.shape, x.dtype, type(x), storage.has_ordinary_memory(x) and x.stride())
                for x in self._live
            ]

    def _is_written(self, constant: torch.Tensor) -> bool:
        return any(constant is x for x in self._written)

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._is_written(tensor):
            return tensor
        return self._snapshot.of(tensor) if self._freeze else self._placed(tensor)

    def _placed(self, value: Any, move: bool = True) -> Any:
        is_usual = type(value) in ORDINARY_TYPES
        if not is_usual or eager.is_in_a_mode() or not storage.has_ordinary_memory(value):
            return value
        if move and storage.device_of(value) != self._snapshot.device:
            return RemoteTensor.from_torch(value, self._snapshot.device)
        return as_remote(value)
