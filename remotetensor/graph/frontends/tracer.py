"""`rt.trace`: a graph from a module or a function, recorded again for each new set of shapes."""

import enum
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from remotetensor import _torch, backend
from remotetensor._torch import autocast_off, disable_torch_function, inference_mode
from remotetensor.backend import (
    Device,
    device_for,
    get_device,
)
from remotetensor.core import storage
from remotetensor.dispatch.call_info import Function
from remotetensor.dispatch.overrides import redispatching
from remotetensor.graph.frontends.gradients import GradMode
from remotetensor.graph.frontends.symbolic import GraphError, Recorder
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag
from remotetensor.graph.ir.info import catch_up, is_foreign
from remotetensor.graph.runtime import interpreter
from remotetensor.graph.runtime.frozen import Snapshot
from remotetensor.graph.runtime.guards import Watch
from remotetensor.graph.runtime.runner import Compiled, flatten, is_plain_value, map_tensors
from remotetensor.weights import WrappedWeight

CACHE_SIZE = 16

# One call that hides its products.
_OPENED = {F.multi_head_attention_forward: redispatching(F.multi_head_attention_forward)}

# `torch.compiler.is_compiling` is one flag for the whole process.
_tracing = threading.RLock()


class _Recording(TorchFunctionMode):
    """Also records the calls that have no symbolic operand: on weights alone, or on nothing."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _OPENED:
            with self:
                return _OPENED[func](*args, **(kwargs or {}))
        return self._recorder.call(func, args, kwargs or {})


class _Entry(NamedTuple):
    compiled: Compiled
    watch: Watch
    mode: GradMode | None
    """The only one that it serves, if any."""


class Traced:
    """Called like the function that it was traced from. Printing it shows its latest graph."""

    def __init__(self, function: Callable[..., Any], device: Device | None, freeze: bool) -> None:
        self._function, self._device, self._freeze = function, device, freeze
        self._snapshots: dict[Device, Snapshot] = {}
        self._cache: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._lock = threading.Lock()
        self.traces = 0
        """How many times the function has been traced."""

    def __str__(self) -> str:
        with self._lock:
            latest = next(reversed(self._cache.values()), None)
        return str(latest.compiled) if latest else "graph that has not been traced yet"

    def __reduce__(self) -> Any:
        """A copy traces its own copy of the module, when it is first called."""
        return Traced, (self._function, self._device, self._freeze)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if interpreter.is_in_a_mode():
            return self._function(*args, **kwargs)
        compiled, inputs = self.prepare(args, kwargs)
        if compiled.runs_natively(inputs):
            return compiled.run_native(inputs)
        if self._freeze and compiled.dag.can_be_interpreted:
            return compiled.run_eager(inputs)
        # The function itself, since it may define gradients of its own.
        placed = dict(zip(map(id, inputs), compiled.place(inputs), strict=True))
        args, kwargs = map_tensors(lambda x: placed[id(x)], (args, kwargs))
        return self._function(*args, **kwargs)

    def prepare(self, args: Any, kwargs: dict[str, Any]) -> tuple[Compiled, list[torch.Tensor]]:
        """The graph for these arguments, and the distinct tensors among them."""
        is_flat = not kwargs and all(isinstance(x, torch.Tensor) for x in args)
        leaves, structure = (args, None) if is_flat else flatten((args, kwargs))
        tensors = {id(x): x for x in leaves if isinstance(x, torch.Tensor)}
        positions = {identity: index for index, identity in enumerate(tensors)}
        inputs = list(tensors.values())
        with disable_torch_function():
            layouts = tuple((x.shape, x.dtype, _strides(x), _kind_of(x)) for x in inputs)
        others = tuple(positions[id(x)] if id(x) in tensors else _key_of(x) for x in leaves)
        call = (
            structure,
            layouts,
            others,
            device_for(inputs),
            torch.get_default_dtype(),
        )

        with self._lock:
            # A graph serves every gradient mode, unless its function asked about that.
            key: Hashable = (call, None)
            if (entry := self._cache.get(key)) is None:
                key = (call, self._mode_of(inputs))
                entry = self._cache.get(key)
            if entry:
                self._cache.move_to_end(key)
        is_stale = entry and not self._freeze and entry.watch.has_changed()
        if entry is None or is_stale or entry.compiled.is_stale():
            entry = self._trace(args, kwargs, inputs, self._mode_of(inputs))
            with self._lock:
                self._cache.pop(key, None)
                self._cache[call, entry.mode] = entry
                if len(self._cache) > CACHE_SIZE:
                    self._cache.popitem(last=False)
        return entry.compiled, inputs

    def _mode_of(self, inputs: list[torch.Tensor]) -> GradMode:
        with disable_torch_function():
            mode = GradMode.of(inputs)
        # The function itself then serves the calls whose inputs need a gradient.
        is_moot = mode.enabled and not self._freeze
        return mode._replace(inputs=(False,) * len(inputs)) if is_moot else mode

    def _trace(
        self, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor], mode: GradMode
    ) -> _Entry:
        def made_anew(constants: list[torch.Tensor]) -> list[torch.Tensor]:
            """Only a second run tells `from_numpy(kept)` from `from_numpy(numpy.zeros(2))`."""
            if not constants:
                return []
            again = self._record(args, kwargs, inputs, mode)[0].dag.constants
            kept = {_address_of(node.value) for node in again if node.value is not None}
            return [x for x in constants if _address_of(x) not in kept]

        with _tracing, autocast_off():
            recorder, outputs, watch = self._record(args, kwargs, inputs, mode)
            constants = [node.value for node in recorder.dag.constants]
            device = self._device or device_for([*inputs, *constants])
            snapshot = self._snapshots.setdefault(device, Snapshot(device))
            self.traces += 1
            with inference_mode(False):
                compiled = Compiled(recorder, outputs, snapshot, self._freeze, made_anew)
            return _Entry(compiled, watch, mode if recorder.gradients.was_read else None)

    def _record(
        self, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor], mode: GradMode
    ) -> tuple[Recorder, Any, Watch]:
        watch, owner = Watch(), getattr(self._function, "__self__", self._function)
        if isinstance(owner, torch.nn.Module):
            watch.add(owner)
        with inference_mode(mode.inference), interpreter.gradient_mode(mode.enabled):
            recorder = Recorder(self._freeze)
            symbols = {
                id(x): recorder.input(x, f"x{i}", x.device, mode.inputs[i])
                for i, x in enumerate(inputs)
            }
            args, kwargs = map_tensors(lambda x: symbols[id(x)], (args, kwargs))
            try:
                with (
                    watch.tracing(recorder),
                    _torch.compiling(),
                    _Recording(recorder),
                    recorder.gradients.watching(),
                ):
                    outputs = self._function(*args, **kwargs)
            finally:
                recorder.closed = True
        outputs = map_tensors(recorder.symbol_for, outputs)
        _refuse_written_temporaries(recorder.dag)
        return recorder, outputs, watch


def _address_of(tensor: torch.Tensor) -> int:
    with disable_torch_function():
        return tensor.data_ptr() if storage.is_in_host_memory(tensor) else id(tensor)


def _refuse_written_temporaries(dag: Dag) -> None:
    """A tensor that no torch function made is a constant, which would keep what a call wrote."""
    aliases = Aliases(dag)
    for node in filter(aliases.is_written, dag.constants):
        reference = weakref.ref(node.value)
        node.value = None
        node.value = reference()
        if node.value is None:
            raise GraphError(
                "the traced code writes to a tensor that it made in a way that a graph cannot "
                "record, such as torch.from_numpy or torch.Tensor(...): clone it first"
            )


def _kind_of(tensor: torch.Tensor) -> Hashable:
    catch_up(tensor)
    return is_foreign(tensor), isinstance(tensor, WrappedWeight)


def _strides(tensor: torch.Tensor) -> Hashable:
    return tensor.stride() if tensor.layout == torch.strided else tensor.layout


def _key_of(value: Any) -> Hashable:
    if is_plain_value(value) or isinstance(value, enum.Enum | slice | type(...)):
        return repr(value)  # Which tells 1 from 1.0 and True, and 0.0 from -0.0.
    raise TypeError(
        f"a traced function cannot take a {type(value).__name__}: its arguments must be tensors, "
        "plain values, and tuples, lists and dicts of them. torch.compile takes any object"
    )


def trace(
    fn: Callable[..., Any],
    /,
    *examples: Any,
    device: backend.DeviceName | None = None,
    freeze: bool = False,
    **keyword_examples: Any,
) -> Traced:
    """Compiles a module or a function for arguments like these. No example or weight is changed.

    The device is by default that of the examples and weights. With `freeze` the weights are copied
    now, and may be folded and repacked; without it, each call reads them anew.
    """
    if not callable(fn):
        raise TypeError(f"trace takes a module or a function, not {type(fn).__name__}")
    traced = Traced(fn, None if device is None else get_device(device), freeze)
    traced.prepare(examples, keyword_examples)
    return traced
