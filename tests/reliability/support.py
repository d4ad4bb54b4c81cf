"""Presses Ctrl-C at chosen points, and reads everything that an interrupted call could leave on."""

import inspect
import random
import signal
import sys
import threading
from collections import Counter

import torch
import torch._dynamo

import remotetensor as rt
from remotetensor.backend import native
from remotetensor.backend.npu.settings import settings


def _is_strict():
    try:
        rt.ones(1).erfinv()
    except rt.FallbackError:
        return True
    return False


def _armed_failure(device):
    native.fail_allocation(device, left := native.fail_allocation(device, 0))
    return left > 0


def ambient_state():
    return {
        "subclass dispatch": torch._C._is_torch_function_enabled(),
        "function modes": torch._C._len_torch_function_stack(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "included keys": str(torch._C._dispatch_tls_local_include_set()),
        "excluded keys": str(torch._C._dispatch_tls_local_exclude_set()),
        "gradients": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "compiling": torch.compiler.is_compiling(),
        "stance": torch._dynamo.eval_frame._stance.stance,
        "module hooks": len(torch.nn.modules.module._global_forward_pre_hooks),
        "threads": threading.active_count(),
        "npu": settings(),
        "armed": (armed := [_armed_failure(device) for device in ("cpu", "npu:0", "npu:1")]),
        "strict": None if any(armed) else _is_strict(),
        "profiling": rt.profiler.is_open(),
    }


def on_another_thread(function):
    """It would wait for ever for a lock that this thread still held."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), daemon=True)
    thread.start()
    thread.join(120)
    (result,) = results
    return result


def _run_watched(action, visit):
    """Visits the points at which Python checks for signals: as a function begins, and after a call
    of C. A point is told from others by its caller too."""

    def watch(frame, event, _):
        begins = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (begins or event == "c_return") and frame.f_code.co_filename != __file__:
            caller = frame.f_back
            visit((frame.f_code, frame.f_lasti, caller.f_code, caller.f_lasti))

    sys.setprofile(watch)
    try:
        action()
    finally:
        sys.setprofile(None)


def _interrupt(action, point, visits):
    """Whether Ctrl-C was pressed and is due, and the exception, which keeps its frames alive."""
    pressed, dropped = [], []

    def visit(here):
        nonlocal visits
        if here == point and (visits := visits - 1) == 0:
            sys.setprofile(None)
            pressed.append(True)
            signal.raise_signal(signal.SIGINT)

    # Python drops an exception that is raised in a finalizer.
    usual, sys.unraisablehook = sys.unraisablehook, lambda lost: dropped.append(lost.exc_type)
    try:
        _run_watched(action, visit)
    except KeyboardInterrupt as interrupt:
        return True, interrupt
    except ValueError as error:  # Torch raises its own in place of one that lands in `asarray`.
        if not pressed or "could not determine the shape" not in str(error):
            raise
        return True, error
    finally:
        sys.unraisablehook = usual
    return bool(pressed) and KeyboardInterrupt not in dropped, None


def _choose_points(action, count):
    """Up to half are where a context opens or closes, since most can go wrong there."""
    visits = Counter()
    _run_watched(action, lambda point: visits.update([point]))
    chance = random.Random(0)
    points = chance.sample(list(visits), len(visits))
    at_edges = [point for point in points if point[0].co_name in ("__enter__", "__exit__")]
    chosen = list(dict.fromkeys(at_edges[: count // 2] + points))[: 2 * count]
    return [(point, chance.randint(1, visits[point])) for point in chosen]


def interrupt_everywhere(prepare, count):
    """`prepare()` gives an action, and a check to make once that has been interrupted."""
    prepare()[0]()  # Imports and caches would make the first run unlike the rest.
    before, interrupted = ambient_state(), 0
    # Some points are in finalizers, or are not reached again, so there are more in reserve.
    points = _choose_points(prepare()[0], count)
    for point, visits in points:
        if interrupted == count:
            break
        action, check = prepare()
        is_due, interrupt = _interrupt(action, point, visits)
        where = f"after Ctrl-C in {point[0]}, called by {point[2]}"
        assert not is_due or interrupt, f"nothing was raised {where}"
        interrupted += is_due
        assert ambient_state() == before, where
        try:
            check()
        except Exception as error:
            raise AssertionError(where) from error
        del interrupt  # As a notebook does with its last traceback, some time later.
        assert ambient_state() == before, where
    assert interrupted >= 0.8 * min(count, len(points)) > 0
