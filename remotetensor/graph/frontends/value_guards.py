"""Where traced code reads a tensor's values, a small graph of its own checks them in each call."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from remotetensor import profiler
from remotetensor._torch.modes import without_gradients
from remotetensor.dispatch.call_info import Function, instances_in, name_of
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag, GraphError, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.ir.values import substitute
from remotetensor.graph.passes.freezing import FrozenConstants
from remotetensor.graph.passes.matching import is_tensor
from remotetensor.graph.runtime import interpreter
from remotetensor.graph.runtime.runner import Capture, Runner

_GIVING_MEMORY = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)

# Checking a value that took more work than this would run much of the model twice.
_MAX_CALLS = 64
_MATMULS = {
    "linear",
    "matmul",
    "mm",
    "bmm",
    "addmm",
    "conv1d",
    "conv2d",
    "conv3d",
    "scaled_dot_product_attention",
}


def cannot_read(function: Function, why: str) -> GraphError:
    return GraphError(
        f"`{function.__name__}` needs the values of a symbolic tensor, {why}, so a graph cannot "
        "branch on them or turn them into Python numbers. Use torch.where, or torch.compile"
    )


@contextlib.contextmanager
def _refusing_random_numbers(function: Function, part: Dag) -> Iterator[None]:
    """Those that a call draws in place show in no effect but the write."""
    error = cannot_read(function, "which are random")
    if instances_in([(x.call.args, x.call.kwargs) for x in part.nodes], torch.Generator):
        raise error
    writers = [node for node in part.nodes if node.effect is Effect.WRITES]
    touched = (x for node in writers for x in (node, *node.written) if is_tensor(x))
    generators = list(map(_default_generator, {x.tensor.device for x in touched}))
    before = [generator.get_state() for generator in generators]
    yield
    for generator, state in zip(generators, before, strict=True):
        if not torch.equal(state, generator.get_state()):
            generator.set_state(state)
            raise error


def _default_generator(device: torch.device | None) -> Any:
    module = torch if device is None else getattr(torch, device.type, torch)
    own = getattr(module, "default_generators", None)
    return own[device.index] if own and device else torch.default_generator


class ValueGuards:
    def __init__(self, dag: Dag, inputs: Sequence[Any] | None) -> None:
        """Without example `inputs`, only values that depend on no tensor can be read."""
        self._dag, self._inputs = dag, inputs
        self._nodes: set[Node] = set()
        self._reads: list[tuple[Function, Any, str]] = []

    def add_example(self, value: int) -> None:
        self._inputs = [*(self._inputs or ()), value]

    def read(self, function: Function, args: Any, kwargs: Any) -> Any:
        # Copies, because the code may go on to write to them.
        kept = substitute((args, kwargs), self._copied)
        nodes = self._needed_for(function, instances_in(kept, Node))
        part = self._part(nodes).copy(kept)
        reads_inputs = any(node.users for node in part.inputs)
        if varies := reads_inputs or bool(part.constants):
            if self._inputs is None or function in _GIVING_MEMORY:
                raise cannot_read(function, "which are not known until the graph runs")
            if len(part.nodes) > _MAX_CALLS or any(x.binding.op in _MATMULS for x in part.nodes):
                raise cannot_read(function, "which take too much work to check in each call")
        with profiler.unobserved(), _refusing_random_numbers(function, part):
            args, kwargs = interpreter.interpret(part, self._inputs or [None] * len(part.inputs))
            result = function(*args, **kwargs)
        if reads_inputs and instances_in([result], (float, complex)):  # type: ignore[arg-type]
            raise cannot_read(function, "which will be others in each call")
        if varies:
            self._nodes |= nodes
            self._reads.append((function, kept, repr(result)))
        return result

    def compile(
        self, frozen: FrozenConstants, freeze: bool, is_recorded_on_host: bool
    ) -> Callable[[Any], bool] | None:
        """Whether other inputs give the same values."""
        if not self._reads:
            return None
        outputs = instances_in([kept for _, kept, _ in self._reads], Node)
        capture = Capture(self._part(self._nodes), outputs, frozen, freeze, guards_layouts=False)
        capture.is_recorded_on_host = is_recorded_on_host
        runner, positions = Runner(capture), {node: i for i, node in enumerate(outputs)}
        reads = []
        for function, kept, expected in self._reads:
            args, kwargs = substitute(kept, lambda x: _Output(positions[x]))
            is_lone = len(args) == 1 and not kwargs and type(args[0]) is _Output
            reads.append((function, args[0] if is_lone else (args, kwargs), expected))

        def compare(inputs: Sequence[Tensor]) -> bool:
            try:
                values = runner(inputs)
                for function, kept, expected in reads:
                    if type(kept) is _Output:
                        result = function(values[kept])
                    else:
                        args, kwargs = substitute(kept, values.__getitem__, _Output)
                        result = function(*args, **kwargs)
                    if repr(result) != expected:
                        return False
            except (RuntimeError, IndexError, ValueError):
                return False  # An earlier read would have kept the code from coming so far.
            return True

        def hold(inputs: Sequence[Tensor]) -> bool:
            if not (profiler.is_listening() or torch.is_grad_enabled()):
                return compare(inputs)
            with profiler.unobserved():
                return without_gradients(compare, inputs)

        return hold

    def _copied(self, node: Node) -> Node:
        return node if node.info is int else self._dag.add(node.info, Tensor.clone, node)

    def _part(self, nodes: set[Node]) -> Dag:
        part = copy.copy(self._dag)
        part.nodes = [node for node in self._dag.nodes if node in nodes]
        return part

    def _needed_for(self, function: Function, values: list[Node]) -> set[Node]:
        """The calls that give these, which must be able to run before all the others."""
        aliases, needed = Aliases(self._dag), set(values)
        for node in reversed(self._dag.nodes):
            targets = (alias for target in node.written for alias in aliases.group(target))
            if node in needed or not needed.isdisjoint(targets):
                if node.effect is Effect.ORDERED or not (node.op or node.call.is_known):
                    raise cannot_read(function, f"which come from `{name_of(node.call.function)}`")
                # A size is the same whatever was written.
                if node.call.function is not Tensor.size:
                    needed.update(node.operands)
                needed.update((node, node.stands_for or node))
        if any(x.is_source and x.info is not int for x in needed & aliases.changing):
            raise cannot_read(function, "which the call itself may have changed")
        return needed


class _Output(int):
    """A position among the small graph's results."""
