"""`rt.Graph`: declare inputs, combine them as tensors, compile."""

from collections.abc import Sequence
from typing import Any

import torch

from remotetensor import backend
from remotetensor.backend import (
    device_for,
    get_device,
)
from remotetensor.graph.frontends.symbolic import Recorder, Symbol
from remotetensor.graph.ir.info import describe, is_foreign
from remotetensor.graph.runtime import interpreter
from remotetensor.graph.runtime.frozen import Snapshot
from remotetensor.graph.runtime.runner import Compiled


class Graph:
    """A computation on symbolic tensors, which operators, methods and torch's functions all take.

    graph = rt.Graph()
    x = graph.input(4, 8)
    run = graph.compile(torch.relu(x @ weight))
    """

    def __init__(self) -> None:
        self._recorder = Recorder()

    def input(
        self, *shape: int | Sequence[int], dtype: torch.dtype | None = None, name: str | None = None
    ) -> Symbol:
        """Declares the compiled graph's next argument, which can also be passed by `name`."""
        names = [node.name for node in self._recorder.dag.inputs]
        name = name or f"x{len(names)}"
        if name in names:
            raise ValueError(f"the graph already has an input named {name!r}")
        sizes: Any = shape if len(shape) != 1 else shape[0]
        layout = torch.empty(sizes, dtype=dtype, device="meta")
        return self._recorder.input(layout, name, torch.device("cpu"))

    def constant(self, value: Any) -> Symbol:
        """A tensor, which is not copied, or what `torch.as_tensor` takes.

        Any tensor that is used beside a symbolic one becomes a constant by itself.
        """
        is_tensor = isinstance(value, torch.Tensor)
        return self._recorder.symbol_for(value if is_tensor else torch.as_tensor(value))

    def compile(
        self, outputs: Any, device: backend.DeviceName | None = None, *, freeze: bool = False
    ) -> "CompiledGraph":
        """`outputs` is a symbolic tensor, or a tuple, list or dict of them.

        The device is by default that of the constants. With `freeze` they are copied now, and may
        be folded and repacked; without it, each call reads them anew.
        """
        if isinstance(outputs, str):
            raise TypeError("compile takes the graph's outputs first, and then the device")
        constants = [node.value for node in self._recorder.dag.constants]
        name = device_for(constants) if device is None else get_device(device)
        # Nothing tells a tensor that was made for this graph from one that is kept: copy them all.
        return CompiledGraph(Compiled(self._recorder, outputs, Snapshot(name), freeze, list))


class CompiledGraph:
    """Takes a tensor for each input, and gives RemoteTensors. Printing it shows what was fused."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self._inputs = {node.name: node.tensor for node in compiled.dag.inputs}

    def __str__(self) -> str:
        return str(self._compiled)

    def __call__(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
        given = self._checked(args, kwargs)
        if self._compiled.is_stale():
            self._compiled.refresh()
        as_given = not all(given[i].is_contiguous() for i in self._compiled.addressed_inputs)
        with interpreter.gradient_mode(self._compiled.enables_gradients or None):
            inputs = [x if as_given or x.is_contiguous() else x.contiguous() for x in given]
        is_usual = not (as_given or interpreter.is_in_a_mode() or any(map(is_foreign, inputs)))
        if is_usual and self._compiled.runs_natively(inputs):
            results = self._compiled.run_native(inputs)
        else:
            results = self._compiled.run_eager(inputs)
        for index in self._compiled.written_inputs:
            if inputs[index] is not given[index]:
                given[index].copy_(inputs[index])
        return results

    def _checked(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        by_keyword = list(self._inputs)[len(args) :]
        if len(args) > len(self._inputs) or kwargs.keys() != set(by_keyword):
            got = f"{len(args)} positional" + (f" and {', '.join(kwargs)}" if kwargs else "")
            raise TypeError(
                f"the graph takes the inputs ({', '.join(self._inputs)}), but got {got}"
            )
        given = [*args, *(kwargs[name] for name in by_keyword)]
        for (name, wanted), x in zip(self._inputs.items(), given, strict=True):
            if not isinstance(x, torch.Tensor):
                raise TypeError(f"input {name} must be a tensor, not {type(x).__name__}")
            if (x.shape, x.dtype) != (wanted.shape, wanted.dtype):
                raise ValueError(
                    f"input {name} must have dtype and shape {wanted}, not {describe(x)}"
                )
        return given
