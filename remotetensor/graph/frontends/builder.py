"""`rt.Graph`: declare inputs, combine them as tensors, compile."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from remotetensor.backend import DeviceName, device_for, get_device, host
from remotetensor.graph.frontends.proxy import Proxy, Recorder
from remotetensor.graph.ir.dag import GraphError
from remotetensor.graph.ir.values import describe
from remotetensor.graph.passes.freezing import FrozenConstants
from remotetensor.graph.runtime import interpreter
from remotetensor.graph.runtime.cache import GraphCache
from remotetensor.graph.runtime.runner import Capture
from remotetensor.graph.state.replay import Replay
from remotetensor.weights.base import is_foreign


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
    ) -> Proxy:
        """Declares the compiled graph's next argument, which can also be passed by `name`."""
        names = [node.name for node in self._recorder.dag.inputs]
        name = name or f"x{len(names)}"
        if name in names:
            raise ValueError(f"the graph already has an input named {name!r}")
        sizes: Any = shape if len(shape) != 1 else shape[0]
        layout = torch.empty(sizes, dtype=dtype, device="meta")
        return self._recorder.input(layout, name, host().torch_device)

    def constant(self, value: Any) -> Proxy:
        """A tensor, which is not copied, or what `torch.as_tensor` takes.

        Any tensor that is used beside a symbolic one becomes a constant by itself.
        """
        is_tensor = isinstance(value, torch.Tensor)
        return self._recorder.proxy_for(value if is_tensor else torch.as_tensor(value))

    def compile(
        self, outputs: Any, device: DeviceName | None = None, *, freeze: bool = False
    ) -> "CompiledGraph":
        """`outputs` is a symbolic tensor, or a tuple, list or dict of them.

        The device is by default that of the constants. With `freeze` they are copied now, and may
        be folded and repacked; without it, each call reads them anew.
        """
        if isinstance(outputs, str):
            raise TypeError("compile takes the graph's outputs first, and then the device")
        tensors, replay = Replay(lambda x: isinstance(x, torch.Tensor)).finish(outputs)
        nodes = [self._recorder.proxy_for(x).node for x in tensors]
        dag = copy.copy(self._recorder.dag)  # What is recorded later is no part of it.
        dag.inputs, dag.nodes = list(dag.inputs), list(dag.nodes)
        constants = [node.value for node in dag.constants]
        frozen = FrozenConstants(device_for(constants) if device is None else get_device(device))
        # Nothing tells a tensor that was made for this graph from one that is kept: copy them all.
        capture = Capture(dag, nodes, frozen, freeze, lambda x: replay(x, ()), temporaries=list)
        capture.is_recorded_on_host = True
        return CompiledGraph(capture)


class CompiledGraph:
    """Takes a tensor for each input, and gives RemoteTensors. Printing it shows what was fused."""

    def __init__(self, capture: Capture) -> None:
        self._capture, self._cache = capture, GraphCache(1)
        self._inputs = {node.name: node.tensor for node in capture.dag.inputs}
        self._cache.get(None, (), self._captured)

    def __str__(self) -> str:
        return str(self._cache.latest)

    def __call__(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
        given = self._checked(args, kwargs)
        runner = self._cache.get(None, given, self._captured)
        as_given = not all(given[i].is_contiguous() for i in runner.addressed_inputs)
        with interpreter.gradient_mode(runner.enables_gradients or None):
            inputs = [x if as_given or x.is_contiguous() else x.contiguous() for x in given]
        is_usual = not (as_given or interpreter.is_in_a_mode() or any(map(is_foreign, inputs)))
        results = runner(inputs) if is_usual else runner.interpret(inputs)
        for index in runner.written_inputs:
            if inputs[index] is not given[index]:
                given[index].copy_(inputs[index])
        return results

    def _captured(self) -> Capture:
        """The same calls serve again when a constant has only been quantized or widened."""
        if self._cache.latest and not self._cache.latest.live_constants.holds_but_for_storage():
            raise GraphError(
                "a constant has changed its shape, dtype or strides: build the graph again"
            )
        return self._capture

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
