"""`rt.trace`: a graph from a module or a function, recorded again for each new set of shapes."""

import enum
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from remotetensor._torch.compiler import compiling
from remotetensor._torch.modes import autocast_off, disable_torch_function
from remotetensor.backend import Device, DeviceName, device_for, get_device
from remotetensor.core import storage
from remotetensor.dispatch import overrides
from remotetensor.dispatch.call_info import Function
from remotetensor.graph.frontends.module_state import ModuleState
from remotetensor.graph.frontends.proxy import Recorder
from remotetensor.graph.frontends.structures import PLAIN_VALUES, Template, flatten
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag, GraphError
from remotetensor.graph.passes.freezing import FrozenConstants
from remotetensor.graph.runtime import guards, interpreter
from remotetensor.graph.runtime.cache import GraphCache
from remotetensor.graph.runtime.runner import Capture, Runner
from remotetensor.weights.base import is_foreign

CACHE_SIZE = 16

# One call that hides its matmuls.
_OPENED = {F.multi_head_attention_forward: overrides.redispatching(F.multi_head_attention_forward)}

# `torch.compiler.is_compiling` is one flag for the whole process.
_tracing = threading.RLock()


class _Recording(TorchFunctionMode):
    """Also records the calls that have no symbolic operand: on weights alone, or on nothing."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.opened = recorder, set[Function | None]()

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _OPENED and func not in overrides.implemented:
            self.opened.add(func)
            with self:
                return _OPENED[func](*args, **(kwargs or {}))
        return self._recorder.call(func, args, kwargs or {})


class Traced:
    """Called like the function that it was traced from. Printing it shows its latest graph."""

    def __init__(
        self, function: Callable[..., Any], device: DeviceName | None, freeze: bool
    ) -> None:
        self._function, self._freeze = function, freeze
        self._device = None if device is None else get_device(device)
        self._frozen: dict[Device, FrozenConstants] = {}
        self._cache = GraphCache(CACHE_SIZE)
        self.traces = 0
        """How many times the function has been traced."""

    def __str__(self) -> str:
        return str(self._cache.latest or "graph that has not been traced yet")

    def __reduce__(self) -> Any:
        """A copy traces its own copy of the module, when it is first called."""
        return Traced, (self._function, self._device and self._device.name, self._freeze)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if interpreter.is_in_a_mode():
            return self._function(*args, **kwargs)
        runner, inputs = self.prepare(args, kwargs)
        return runner(inputs)

    def prepare(self, args: Any, kwargs: dict[str, Any]) -> tuple[Runner, list[torch.Tensor]]:
        """The graph for these arguments, and the distinct tensors among them."""
        is_flat = not kwargs and all(isinstance(x, torch.Tensor) for x in args)
        leaves, structure = (args, None) if is_flat else flatten((args, kwargs))
        tensors = {id(x): x for x in leaves if isinstance(x, torch.Tensor)}
        positions = {identity: index for index, identity in enumerate(tensors)}
        inputs = list(tensors.values())
        with disable_torch_function():
            layouts = tuple([(guards.layout_of(x), is_foreign(x)) for x in inputs])
        others = tuple(positions[id(x)] if id(x) in tensors else _key_of(x) for x in leaves)
        key = (structure, layouts, others, device_for(inputs), torch.get_default_dtype())
        return self._cache.get(key, inputs, lambda: self._trace(args, kwargs, inputs)), inputs

    def _trace(self, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor]) -> Capture:
        def made_anew(constants: list[torch.Tensor]) -> list[torch.Tensor]:
            """Only a second run tells `from_numpy(kept)` from `from_numpy(numpy.zeros(2))`."""
            again = self._record(args, kwargs, inputs).dag.constants if constants else ()
            kept = {_address_of(node.value) for node in again if node.value is not None}
            return [x for x in constants if _address_of(x) not in kept]

        capture = self._record(args, kwargs, inputs)
        capture.temporaries = made_anew
        self.traces += 1
        return capture

    def _record(self, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor]) -> Capture:
        function, freeze = self._function, self._freeze
        enabled, inference, flags = mode = _mode_of(inputs, freeze)
        modules = ModuleState()
        if isinstance(owner := getattr(function, "__self__", function), torch.nn.Module):
            modules.add(owner)
        with torch.inference_mode(inference), interpreter.gradient_mode(enabled):
            recorder = Recorder(freeze)
            proxies = {
                id(x): recorder.input(x, f"x{i}", x.device, flags[i]) for i, x in enumerate(inputs)
            }
            arguments = Template((args, kwargs), lambda x: proxies[id(x)])
            args, kwargs = arguments(arguments.proxies)
            try:
                with (
                    _tracing,
                    autocast_off(),
                    modules.tracing(recorder),
                    compiling(),
                    _Recording(recorder) as recording,
                    recorder.gradients.observing(),
                ):
                    results = function(*args, **kwargs)
            finally:
                recorder.closed = True
        results = Template(results, recorder.proxy_for)
        outputs = [recorder.proxy_for(x).node for x in results.proxies]
        _refuse_written_temporaries(recorder.dag)

        device = self._device or device_for([*inputs, *(x.value for x in recorder.dag.constants)])
        frozen = self._frozen.setdefault(device, FrozenConstants(device))
        capture = Capture(recorder.dag, outputs, frozen, freeze, results)
        capture.state_guards += [] if freeze else modules.guards()
        if recording.opened:
            capture.state_guards.append(guards.same_implementations(recording.opened))
        if recorder.gradients.was_read:  # Otherwise the graph serves every gradient mode.
            capture.input_guards.append(lambda given: _mode_of(given, freeze) == mode)
        if not freeze or recorder.saw_a_mode:
            capture.fallback = functools.partial(_call_itself, function, arguments)
        return capture


def _call_itself(function: Function, arguments: Template, runner: Runner, inputs: Any) -> Any:
    """In place of its calls, since it may define gradients of its own."""
    args, kwargs = arguments(runner.place(inputs))
    return function(*args, **kwargs)


def _mode_of(inputs: Sequence[torch.Tensor], freeze: bool) -> tuple[bool, bool, list[bool]]:
    """All that a function can ask: if gradients are on, if inference mode is, and of each input."""
    enabled = torch.is_grad_enabled()
    # The function itself then serves the calls whose inputs need a gradient.
    is_moot = enabled and not freeze
    with disable_torch_function():
        flags = [x.requires_grad and not is_moot for x in inputs]
    return enabled, torch.is_inference_mode_enabled(), flags


def _address_of(tensor: torch.Tensor) -> int:
    with disable_torch_function():
        return tensor.data_ptr() if storage.is_in_host_memory(tensor) else id(tensor)


def _refuse_written_temporaries(dag: Dag) -> None:
    """A tensor that no torch function made is a constant, which would keep what a call wrote."""
    for node in Aliases(dag).written.intersection(dag.constants):
        reference = weakref.ref(node.value)
        node.value = None
        node.value = reference()
        if node.value is None:
            raise GraphError(
                "the traced code writes to a tensor that it made in a way that a graph cannot "
                "record, such as torch.from_numpy or torch.Tensor(...): clone it first"
            )


def _key_of(value: Any) -> Hashable:
    if isinstance(value, (PLAIN_VALUES, enum.Enum, slice, type(...))):
        return repr(value)  # Which tells 1 from 1.0 and True, and 0.0 from -0.0.
    raise TypeError(
        f"a traced function cannot take a {type(value).__name__}: its arguments must be tensors, "
        "plain values, and tuples, lists and dicts of them. torch.compile takes any object"
    )


def trace(
    fn: Callable[..., Any],
    /,
    *examples: Any,
    device: DeviceName | None = None,
    freeze: bool = False,
    **keyword_examples: Any,
) -> Traced:
    """Compiles a module or a function for arguments like these. No example or weight is changed.

    The device is by default that of the examples and weights. With `freeze` the weights are copied
    now, and may be folded and repacked; without it, each call reads them anew.
    """
    if not callable(fn):
        raise TypeError(f"trace takes a module or a function, not {type(fn).__name__}")
    traced = Traced(fn, device, freeze)
    traced.prepare(examples, keyword_examples)
    return traced
