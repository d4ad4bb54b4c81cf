"""`accelerate(compile=True)`: graphs behind each module's own `forward`."""

import contextlib
import copy
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from remotetensor import profiler
from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.tensors import tree_leaves
from remotetensor.backend import device_of
from remotetensor.graph.frontends.freezer import Freezer
from remotetensor.graph.frontends.trace_cache import EAGER, Pace, TraceCache
from remotetensor.graph.frontends.traced_graph import Call
from remotetensor.graph.frontends.tracer import Trace, thread
from remotetensor.graph.ir.dag import GraphError
from remotetensor.graph.runtime import interpreter
from remotetensor.graph.runtime.runner import Runner
from remotetensor.graph.state.observer import transparent_code
from remotetensor.graph.state.snapshot import Transparent
from remotetensor.model.parameters import require_module
from remotetensor.model.turnstile import Turnstile
from remotetensor.weights.offloaded.offloaded_weight import OffloadedWeight

_PATIENCE = 3

# After so many calls that are like no earlier one, its submodules get their chance.
_MAX_WARM_UP = 8

# Only a net for gross errors: fusion changes rounding, and so may a device's half precision.
_TOLERANCE = 0.05

_KEEPS_MISSING = "its graphs keep missing: some state or argument that it reads is new in each call"


class _Shared:
    """What the modules of one model have in common."""

    def __init__(self, freeze: bool) -> None:
        self.freezer, self.pace, self.turnstile = Freezer(freeze, True), Pace(), Turnstile()

    def __deepcopy__(self, memo: Any) -> "_Shared":
        return _Shared(self.freezer.is_on)


def _forward_of_class(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


class CapturedForward(Transparent):
    """While an outer module is captured, or may yet be, those inside it only pass calls on."""

    def __init__(self, module: nn.Module, own: Any, shared: _Shared, is_root: bool) -> None:
        """`own` is a `forward` that the module has in place of its class's."""
        self.module, self._own, self.shared, self.is_root = module, own, shared, is_root
        self.__wrapped__ = own or types.MethodType(type(module).forward, module)
        self.__name__ = "forward"
        self.wrapped = own or functools.partial(_forward_of_class, module)
        self._cache = TraceCache(self.wrapped, shared.freezer, _PATIENCE, shared.pace)
        self._declined: set[Any] = set()
        self._warm_up = self.replays = 0
        self._failure: str | None = None
        self._skipped: str | None = None
        vars(module)["__getstate__"] = self._state_of_module

    @property
    def graphs(self) -> int:
        return self._cache.traces

    @property
    def latest(self) -> Runner | None:
        return self._cache.runners.latest

    @property
    def reason(self) -> str | None:
        """Why its calls, or some of them, run eagerly."""
        return self._skipped or self._failure

    def __deepcopy__(self, memo: Any) -> "CapturedForward":
        module, own, shared = copy.deepcopy((self.module, self._own, self.shared), memo)
        return memo.get(id(self)) or CapturedForward(module, own, shared, self.is_root)

    def _state_of_module(self) -> Any:
        """A pickle opens without remotetensor, and a shallow copy must not call the original."""
        state = type(self.module).__getstate__(self.module)
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if name != "__getstate__"}
            if sys._getframe(1).f_code is not copy.deepcopy.__code__:
                self._leave(state)
        return state

    def _leave(self, attributes: dict[str, Any]) -> None:
        attributes.pop("__getstate__", None)
        if attributes.get("forward") is self:
            del attributes["forward"]
            attributes.update({"forward": self._own} if self._own else {})

    def remove(self) -> None:
        self._leave(vars(self.module))
        self._cache.clear()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or thread.is_tracing or thread.passes_through:
            return self.wrapped(*args, **kwargs)
        with self.shared.turnstile:
            if skipped := self._why_not_now():
                self._skipped = skipped
                return self._call_whole(args, kwargs)
            self._skipped, call = None, Call(args, kwargs)
            runner = self._cache.find(call) or self._capture(call)
            if runner is not None and (result := self._replay(runner, call)) is not EAGER:
                self.replays += 1
                return result
            if self._failure or self._warm_up > _MAX_WARM_UP:
                return self.wrapped(*args, **kwargs)
            return self._call_whole(args, kwargs)

    def _why_not_now(self) -> str | None:
        if torch.is_grad_enabled() and any(x.requires_grad for x in self.module.parameters()):
            return "a gradient is needed: for inference, call it under torch.no_grad()"
        return "autocast, a tracer or another mode is on" if interpreter.is_in_a_mode() else None

    def _call_whole(self, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            thread.passes_through = True
            return self.wrapped(*args, **kwargs)
        finally:
            thread.passes_through = False

    def _capture(self, call: Call) -> Runner | None:
        cache = self._cache
        if not cache.may_trace():
            self._failure = self._failure or _KEEPS_MISSING
            return None
        signature = None
        try:
            self._warm_up += 1
            if (signature := cache.repeats(call)) is None or self._warm_up < 2:
                return None
            if signature in self._declined and not cache.keeps_missing:
                cache.count_failure()
                return None
            with self.shared.turnstile.alone(patient=True) as is_alone:
                if not is_alone:
                    return None
                cache.trace(call, self._require_worthwhile)
        except Exception as error:  # The eager call raises it again, if it is the model's own.
            self._failure = str(error) if isinstance(error, GraphError) else repr(error)
            self._declined.add(signature)
            cache.count_failure()
            return None
        self._warm_up = 0
        self._failure = self._failure if cache.keeps_missing else None
        return cache.find(call)

    def _require_worthwhile(self, trace: Trace) -> None:
        dag = trace.recorder.dag
        if dag.fallback_reason:
            raise GraphError(dag.fallback_reason)
        if len(dag.nodes) < 2 and not self.is_root:
            raise GraphError("it is a single call, which a graph would not speed up")

    def _replay(self, runner: Runner, call: Call) -> Any:
        graph = runner.source
        if runner.fallback_reason:
            self._skipped = runner.fallback_reason
            return EAGER
        if torch.is_grad_enabled() and graph.needs_gradients(call.inputs):
            self._skipped = "a gradient is needed"
            return EAGER
        if graph.changes_state:  # No other call may come between reading the state and changing it.
            with self.shared.turnstile.alone(patient=False) as is_alone:
                serves = is_alone and (not self.shared.turnstile.was_crowded or graph.serves(call))
                return self._cache.replay(runner, call) if serves else EAGER
        result = self._cache.replay(runner, call)
        if graph.calls == 1 and graph.is_repeatable and result is not EAGER:
            with profiler.unobserved():
                if not _agree(result, self._call_whole(*call.arguments)):
                    self._failure = "its graph did not give the eager call's result"
                    self._cache.runners.discard(lambda other: other is runner)
                    return EAGER
        return result


transparent_code.add(CapturedForward.__call__.__code__)


def _agree(ours: Any, eager: Any) -> bool:
    a, b = tree_leaves(ours), tree_leaves(eager)
    with disable_torch_function():
        return len(a) == len(b) and all(map(_leaves_agree, a, b))


def _leaves_agree(a: Any, b: Any) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is type(b) and (not isinstance(a, int | str) or a == b)
    if a is b or (a.shape, a.dtype) != (b.shape, b.dtype) or b.layout != torch.strided:
        return (a.shape, a.dtype) == (b.shape, b.dtype)
    if not b.is_floating_point():  # A near tie may fall the other way.
        return bool((a != b).sum() <= _TOLERANCE * b.numel())
    a, b = (x.nan_to_num(0.0, 0.0, 0.0).double() for x in (a, b))
    return bool((a - b).norm() <= _TOLERANCE * b.norm() + 1e-6 * b.numel() ** 0.5)


def captured_forwards(model: nn.Module) -> dict[str, CapturedForward]:
    forwards = ((name, vars(module).get("forward")) for name, module in model.named_modules())
    return {name: forward for name, forward in forwards if isinstance(forward, CapturedForward)}


def why_not_capturable(model: nn.Module) -> str | None:
    if isinstance(model, torch.jit.ScriptModule):
        return "it is TorchScript"
    if any(isinstance(x, OffloadedWeight) for x in model.parameters()):
        return "its weights are offloaded, and streaming them takes the time"
    reasons = (device_of(x).supports_graphs().reason for x in model.parameters())
    return next(filter(None, reasons), None)


def install(model: nn.Module, freeze: bool) -> None:
    remove(model)
    shared = _Shared(freeze)
    for module in () if why_not_capturable(model) else model.modules():
        forward = vars(module).get("forward")
        is_method = isinstance(type(module).forward, types.FunctionType)
        is_one_call = not any(module.children()) and type(module).__module__.startswith("torch.")
        can_wrap = (forward or is_method) and not isinstance(module, torch.jit.ScriptModule)
        if can_wrap and (module is model or not is_one_call):
            vars(module)["forward"] = CapturedForward(module, forward, shared, module is model)


def remove(model: nn.Module) -> None:
    for forward in captured_forwards(model).values():
        forward.remove()


@contextlib.contextmanager
def lifted(model: nn.Module) -> Iterator[None]:
    """For a change to the model, after which capturing starts afresh."""
    require_module(model)
    roots = [x for x in captured_forwards(model).values() if x.is_root]
    try:
        for root in roots:
            remove(root.module)
        yield
    finally:
        for root in roots:
            install(root.module, root.shared.freezer.is_on)
