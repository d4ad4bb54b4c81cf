"""Runs a graph one eager call at a time: for gradients, for modes, and where no executor runs."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from remotetensor import profiler
from remotetensor._torch.modes import function_mode_enabled
from remotetensor.backend import is_capturing, native
from remotetensor.graph.ir.dag import Dag, Node


def is_in_a_mode() -> bool:
    """Whether a tracer, autocast or the like needs to see each call.

    So does the user's own capture of a stream: checks would wait for values that never come, and
    it would go on reading a graph's constants after they were freed.
    """
    is_traced = torch.compiler.is_dynamo_compiling() or function_mode_enabled()
    return is_traced or native.active_mode() is not None or is_capturing()


def gradient_mode(enabled: bool | None) -> contextlib.AbstractContextManager[None]:
    """None leaves the mode as it is."""
    if enabled is None:
        return contextlib.nullcontext()
    return torch.enable_grad() if enabled else torch.no_grad()


def interpret(dag: Dag, inputs: Sequence[Any], place: Callable[[Any], Any] = lambda x: x) -> Any:
    """`place` gives what stands for each constant, and for each result that has no operands."""
    values: dict[Node, Any] = dict(zip(dag.inputs, inputs, strict=True))
    values |= {node: place(node.value) for node in dag.constants if node.users}
    readers = {node: len(node.users) for node in dag.nodes}
    for node in dag.nodes:
        with gradient_mode(node.gradients), profiler.coming_from(node.origin):
            result = node.run(values.__getitem__)
        values[node] = result if node.operands else place(result)
        for operand in readers.keys() & node.operands:
            readers[operand] -= 1
            if not readers[operand]:
                del values[operand]
    return dag.output.run(values.__getitem__)
