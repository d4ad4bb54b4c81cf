"""Decides whether a module's call replays a graph, captures one or runs eagerly."""

import copy
import math
import threading
import time
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from remotetensor import profiler
from remotetensor._torch.compiler import hide_from_dynamo
from remotetensor._torch.modes import function_mode_enabled
from remotetensor._torch.modules import parameter_at
from remotetensor._torch.profiling import torch_is_profiling
from remotetensor.backend import is_capturing, native
from remotetensor.graph.frontends.freezer import Freezer
from remotetensor.graph.frontends.trace_cache import EAGER, Pace, TraceCache
from remotetensor.graph.frontends.trace_recorder import Unrolls
from remotetensor.graph.frontends.traced_graph import Call
from remotetensor.graph.frontends.tracer import Trace, thread
from remotetensor.graph.ir.dag import GraphError
from remotetensor.graph.runtime.replayer import Replayer
from remotetensor.graph.runtime.rough_agreement import agree
from remotetensor.graph.runtime.runner import Runner
from remotetensor.graph.state.observer import transparent_code
from remotetensor.model.forward_wrapper import ForwardWrapper
from remotetensor.model.schedule import Progress, Schedule, is_generating
from remotetensor.model.turnstile import Crowded, Turnstile

_PATIENCE = 4

# After so many calls that are like no earlier one, its submodules get their chance.
_MAX_WARM_UP = 8

# A graph of fewer calls saves nothing.
_MIN_CALLS = 2

# A wrapper takes microseconds, so only calls that are quicker than this feel it.
_BRIEF_SECONDS = 100e-6
_LONG_SECONDS = 1e-3

# Once a module has had this many calls of one kind, a few are timed, to see if its wrapper pays.
_SETTLED, _TRIALS = 256, 12

# A graph stays if it has this much of the eager call's speed.
_TOLERATED = 0.95

_IN_A_MODE = "autocast, a tracer or another mode is on"
_NEEDS_GRADIENT = "a gradient is needed: for inference, call it under torch.no_grad()"
_KEEPS_MISSING = "its graphs keep missing: some state or argument that it reads is new in each call"
_CROWDED = "another thread stayed inside the model while this one waited to capture it"
_BYPASSED = "its `forward` has been replaced: call `accelerate` again"
_IS_SLOWER = "its graph was slower than its eager calls"
_DISAGREES = "its graph did not give the eager call's result"

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling

_roots = weakref.WeakSet[nn.Module]()


class _TooSmall(GraphError):
    pass


class Shared:
    """What the modules of one model have in common."""

    def __init__(self, freeze: bool) -> None:
        self.freezer, self.pace, self.turnstile = Freezer(freeze, True), Pace(), Turnstile()
        self.progress = Progress()

    def __deepcopy__(self, memo: Any) -> "Shared":
        return Shared(self.freezer.is_on)


class CapturedForward(ForwardWrapper):
    """While an outer module is captured, or may yet be, those inside it only pass calls on."""

    __slots__ = (
        *("_cache", "_declined", "_failure", "_has_opened", "_rests", "_skipped", "_trainable"),
        *("_warm_up", "_rested", "_schedule", "is_active", "is_root", "replays", "shared"),
    )

    def __init__(self, module: nn.Module, own: Any, shared: Shared, is_root: bool) -> None:
        super().__init__(module, own)
        self.shared, self.is_root, self.is_active = shared, is_root, True
        if is_root:
            _roots.add(module)
        self._cache = TraceCache(self.wrapped, shared.freezer, _PATIENCE, shared.pace)
        self._schedule = Schedule(shared.progress)
        self._declined: set[Hashable] = set()
        self._warm_up = self._rested = self.replays = 0
        self._has_opened = self._rests = False
        self._failure: str | None = None
        self._skipped: str | None = None
        self._trainable: tuple[list[str], str] | None = None
        """Where a parameter that requires a gradient was last found."""

    @property
    def graphs(self) -> int:
        return self._cache.traces

    @property
    def latest(self) -> Runner | None:
        return self._cache.runners.latest

    @property
    def replayers(self) -> list[Replayer]:
        """Those of the graphs that it keeps, from the one that was last used."""
        runners = sorted(self._cache.runners, key=lambda runner: -runner.last_used)
        return [runner.replayer for runner in runners if runner.replayer]

    @property
    def reason(self) -> str | None:
        """Why its calls, or some of them, run eagerly."""
        if self.is_active and not self._warm_up + self.replays and self.is_bypassed():
            return _BYPASSED
        return self._skipped or self._failure

    def __deepcopy__(self, memo: Any) -> "CapturedForward":
        module, own, shared = copy.deepcopy((self.module, self.own, self.shared), memo)
        if id(self) not in memo:
            memo[id(self)] = CapturedForward(module, own, shared, self.is_root)
            memo[id(self)].is_active = self.is_active
        return memo[id(self)]  # type: ignore[no-any-return]

    def detach(self) -> None:
        """Whoever still holds it then gets eager calls."""
        self.is_active = False
        super().detach()
        self._cache.clear()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_dynamo_compiling() or thread.passes_through or thread.is_tracing:
            if self.own is None:
                return type(self.module).forward(self.module, *args, **kwargs)
            return self.own(*args, **kwargs)
        return self._serve(args, kwargs)

    def _serve(self, args: Any, kwargs: dict[str, Any]) -> Any:
        turnstile, me = self.shared.turnstile, threading.get_ident()
        try:
            turnstile.inside.append(me)
            if turnstile.only_user != me:
                turnstile.admit(me)
            if not self.is_active:
                return self._call(args, kwargs)
            if self._trainable and torch.is_grad_enabled() and self._still_trains():
                self._skipped = _NEEDS_GRADIENT
                return self._call_whole(args, kwargs)
            if self._rests and time.monotonic() < self.shared.pace.resumes:
                self._rested += 1
                return (self._call if self._rested % _SETTLED else self._call_timed)(args, kwargs)
            if function_mode_enabled() or native.active_mode() or is_capturing():
                self._skipped = _IN_A_MODE
                return self._call_whole(args, kwargs)
            self._skipped, call = None, Call(args, kwargs)
            self._schedule.note_call()
            runner = self._cache.find(call)
            return self._replay(runner, call) if runner else self._miss(call)
        finally:
            turnstile.inside.remove(me)

    def _call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.own is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.own(*args, **kwargs)

    def _call_whole(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """With its submodules eager too."""
        try:
            thread.passes_through = True
            return self._call(args, kwargs)
        finally:
            thread.passes_through = False

    def _call_timed(self, args: Any, kwargs: dict[str, Any]) -> Any:
        start = time.perf_counter()
        result = self._call(args, kwargs)
        if time.perf_counter() - start < _BRIEF_SECONDS and self._rested > 4 * _SETTLED:
            self._retire(self._failure)
        return result

    def _retire(self, reason: str | None) -> None:
        """Leaves the module's calls to its own `forward` for good. It can still be asked why."""
        self._failure, self.is_active = reason, False
        self.step_aside()
        self._cache.clear()

    def _call_in_parts(self, call: Call) -> Any:
        if not self._has_opened and self.is_active:
            self._has_opened = True
            wrap_inside(self.module, self.shared)
        return self._call(*call.arguments)

    def _still_trains(self) -> bool:
        path = self._trainable
        found = parameter_at(self.module, *path) if path else None
        if found is None or not found.requires_grad:
            self._trainable = None
        return self._trainable is not None

    def _trains(self, call: Call) -> bool:
        if not torch.is_grad_enabled():
            return False
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad:
                *path, last = name.split(".")
                self._trainable = path, last
                return True
        args, kwargs = call.arguments
        return any(isinstance(x, Tensor) and x.requires_grad for x in (*args, *kwargs.values()))

    def _miss(self, call: Call) -> Any:
        cache, in_a_loop = self._cache, is_generating()
        has_only_failed = self._failure and not any(cache.runners)
        is_stray = in_a_loop and self._schedule.note_miss() and not has_only_failed
        if not cache.may_trace():
            return self._call_stray(call) if is_stray else self._give_up(call)
        self._rests = False
        if self._trains(call):
            self._skipped = _NEEDS_GRADIENT
            return self._call_whole(*call.arguments)
        signature = runner = failure = None
        try:
            self._warm_up += not is_stray
            signature, repeats = cache.note(call)
            if in_a_loop:
                is_due = not is_stray or self._schedule.take_turn()
            else:
                is_due = repeats and self._warm_up > 1
            runner = self._capture(call, signature, in_a_loop) if is_due else None
        except _TooSmall:
            self.detach()
        except Unrolls:  # As a state-space model's scan of a prompt does.
            cache.count_failure()
        except Exception as error:
            failure = str(error) if isinstance(error, GraphError) else repr(error)
        if runner:
            return self._replay(runner, call)
        if is_stray:
            result = self._call_stray(call)
        elif failure or self._failure or self._warm_up > _MAX_WARM_UP:
            result = self._call_in_parts(call)
        else:
            result = self._call_whole(*call.arguments)
        if failure:  # Had the eager call raised too, the call would have been at fault.
            self._failure = failure
            self._declined.add(signature)
            cache.count_failure()
        return result

    def _call_stray(self, call: Call) -> Any:
        """Graphs of its submodules would be as seldom used as one of its own."""
        start = time.monotonic()
        result = self._call_whole(*call.arguments)
        self._schedule.note_wait(time.monotonic() - start)
        return result

    def _give_up(self, call: Call) -> Any:
        runners = self._cache.runners
        self._failure = self._failure or _KEEPS_MISSING
        runners.discard(lambda runner: runner.source.calls < 2)  # They only cost checks.
        self._rests = not any(runners)
        return self._call_in_parts(call)

    def _capture(self, call: Call, signature: Hashable, in_a_loop: bool) -> Runner | None:
        cache = self._cache
        if signature in self._declined and not cache.keeps_missing:
            cache.count_failure()
            return None

        def trace() -> Runner | None:
            cache.trace(call, self._require_worthwhile, sizes_will_vary=in_a_loop)
            self._warm_up = 0
            self._schedule.note_trace(time.monotonic() - start)
            self._declined.discard(signature)
            self._failure = _KEEPS_MISSING if cache.keeps_missing and self._failure else None
            return cache.find(call)

        start = time.monotonic()
        try:
            return self.shared.turnstile.run_alone(trace, True, None)  # type: ignore[no-any-return]
        except Crowded:  # As when `forward` waits for a thread that it has started.
            self.shared.pace.rest_after(start)
            raise GraphError(_CROWDED) from None

    def _require_worthwhile(self, trace: Trace) -> None:
        dag = trace.recorder.dag
        if dag.fallback_reason:
            raise GraphError(dag.fallback_reason)
        if len(dag.nodes) < _MIN_CALLS and not (self.is_root or self.graphs):
            raise _TooSmall

    def _replay(self, runner: Runner, call: Call) -> Any:
        graph, cache = runner.source, self._cache
        if runner.fallback_reason:
            self._skipped = runner.fallback_reason
            return self._call_whole(*call.arguments)
        if torch.is_grad_enabled() and graph.needs_gradients(call.inputs):
            self._skipped = _NEEDS_GRADIENT
            self._trains(call)
            return self._call_whole(*call.arguments)
        if graph.changes_state:  # No other call may come between reading the state and changing it.
            result = self._replay_alone(runner, call)
        else:
            result = cache.replay(runner, call)
        if result is EAGER:
            return self._call_whole(*call.arguments)
        if graph.calls == 1 and graph.is_repeatable:
            with profiler.unobserved():
                eager = self._call_whole(*call.arguments)
                if not agree(result, eager):
                    self._failure = _DISAGREES
                    cache.runners.discard(lambda other: other is runner)
                    return eager
        self.replays += 1
        if graph.calls == 2:
            self._schedule.note_reuse()
        if graph.calls == _SETTLED and graph.is_repeatable and self._loses(runner, call):
            self._retire(_IS_SLOWER)
        return result

    def _loses(self, runner: Runner, call: Call) -> bool:
        """A graph that is mostly calls of torch, or a single call, can lose to eager code."""
        replays = self.replays
        serves_most = 2 * runner.source.calls > replays
        # Another device's time is not the host's, and a profiler's would tilt the trial.
        if (
            not (serves_most and runner.device.is_host)
            or profiler.is_open()
            or torch_is_profiling()
        ):
            return False
        graph = eager = math.inf
        for _ in range(_TRIALS):
            graph = min(graph, _seconds(self._serve, call))
            eager = min(eager, _seconds(self._call_whole, call))
            if eager > max(graph, _LONG_SECONDS):  # It has won, and more trials would be felt.
                break
        self.replays = replays
        return graph * _TOLERATED > eager

    def _replay_alone(self, runner: Runner, call: Call) -> Any:
        turnstile = self.shared.turnstile

        def replay() -> Any:
            # Another thread may have come and gone since the guards were checked.
            serves = not turnstile.was_shared or runner.source.serves(call)
            return self._cache.replay(runner, call) if serves else EAGER

        return turnstile.run_alone(replay, False, EAGER)


def _seconds(run: Callable[..., Any], call: Call) -> float:
    start = time.perf_counter()
    run(*call.arguments)
    return time.perf_counter() - start


transparent_code.add(CapturedForward.__call__.__code__)
hide_from_dynamo(CapturedForward._serve)


def is_inside_a_captured_model(module: nn.Module) -> bool:
    models = (root for root in list(_roots) if CapturedForward.of(root))
    return any(module is inner for model in models for inner in model.modules())


def wrap(module: nn.Module, shared: Shared, is_root: bool = False) -> None:
    own = vars(module).get("forward")
    is_method = isinstance(type(module).forward, types.FunctionType)
    is_defined = own is not None or (is_method and type(module).forward is not nn.Module.forward)
    is_one_call = not list(module.children()) and type(module).__module__.startswith("torch.")
    is_taken = isinstance(module, torch.jit.ScriptModule) or ForwardWrapper.of(module)
    if (is_root or (is_defined and not is_one_call)) and not is_taken:
        CapturedForward(module, own, shared, is_root).attach()


def wrap_inside(module: nn.Module, shared: Shared) -> None:
    """Those that other code may call: `generate` calls an inner model, and not the outer one.

    What is inside the layers of a list waits until a layer is declined, as most modules are there
    and each wrapper slows an eager call.
    """
    pending, seen = [module], {module}
    for parent in pending:
        for child in [x for x in parent.children() if x not in seen]:
            seen.add(child)
            wrap(child, shared)
            if not (isinstance(parent, nn.ModuleList) and ForwardWrapper.of(child)):
                pending.append(child)
