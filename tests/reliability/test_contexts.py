"""However one of our contexts ends, it leaves things as it found them."""

import contextlib
import itertools
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, randn, remote, run_script

import remotetensor as rt
from reliability.support import ambient_state, interrupt_everywhere, on_another_thread
from remotetensor.backend import interrupts

CONTEXTS = {
    "profile": rt.profile,
    "strict": rt.strict,
    "configure": lambda: rt.npu.configure(memory="64MiB", precision="float32"),
    "no_leaks": rt.testing.no_leaks,
    "fail_allocation": lambda: rt.testing.fail_allocation(10**6),
}


def press():
    signal.raise_signal(signal.SIGINT)


def assert_pairs_unwind(pairs):
    before = ambient_state()
    for (outer, inner), error in itertools.product(pairs, [ValueError, KeyboardInterrupt]):
        with pytest.raises(error), outer():
            between = ambient_state()
            with pytest.raises(error), inner():
                raise error
            assert ambient_state() == between
            with inner():
                raise error
        assert ambient_state() == before


def test_an_exception_unwinds_nested_contexts(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # no_leaks would spend seconds there.
    assert_pairs_unwind(itertools.product(CONTEXTS.values(), repeat=2))


@pytest.mark.parametrize("name", ["profile", "strict", "configure"])
def test_ctrl_c_as_a_context_opens_or_closes(name, points, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    x, context = remote(randn(3, 3), "npu"), CONTEXTS[name]

    def action():
        with context(), context():
            x @ x

    interrupt_everywhere(lambda: (action, lambda: on_another_thread(action)), points)


def test_a_users_implementation_is_not_left_bypassed(implements, points):
    implements(torch.special.airy_ai)(lambda x: x * 0 + 7)
    x = remote(randn(3))

    def check():
        assert_close(torch.special.airy_ai(x), torch.full((3,), 7.0))

    interrupt_everywhere(lambda: (lambda: torch.special.airy_ai(x), check), points * 4)


def test_a_context_still_decorates_a_function():
    @rt.strict()
    def nested(depth):
        return nested(depth - 1) if depth else rt.ones(1).erfinv()

    before = ambient_state()
    with pytest.raises(rt.FallbackError):
        nested(2)
    assert ambient_state() == before


@pytest.mark.parametrize("presses", [1, 2, 3])
def test_only_the_third_press_cuts_a_hold_short(presses):
    finished = False
    with pytest.raises(KeyboardInterrupt), interrupts.held():
        for _ in range(presses):
            with interrupts.held():
                press()
        finished = True
    assert finished == (presses < 3)
    assert not ambient_state()["held back"]


def test_the_third_press_stops_a_call_that_blocks():
    lock, ended, gave_up = threading.Lock(), threading.Event(), threading.Event()

    def press_three_times():
        for _ in range(3):
            ended.wait(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if not ended.wait(20):
            gave_up.set()
            lock.release()

    lock.acquire()
    with pytest.raises(KeyboardInterrupt), interrupts.held():
        threading.Thread(target=press_three_times).start()
        lock.acquire()
    ended.set()
    assert not gave_up.is_set()


def test_a_users_handler_gets_the_press_that_was_held_back():
    calls = []
    signal.signal(signal.SIGINT, lambda *_: calls.append("handler"))
    with interrupts.held():
        press()
        calls.append("held")
        interrupts.allow()
        press()
        calls.append("held again")
    assert calls == ["held", "handler", "held again", "handler"]


def test_another_threads_hold_does_not_delay_a_press():
    with contextlib.ExitStack() as stack:
        on_another_thread(lambda: stack.enter_context(interrupts.held()))
        assert not ambient_state()["held back"]


def check_device_mode():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    mode = rt.npu.device_mode
    others = [mode, rt.profile, rt.strict, CONTEXTS["configure"]]
    assert_pairs_unwind([pair for other in others for pair in ((mode, other), (other, mode))])

    def step():
        with mode(), mode():
            x = torch.ones(2, device="npu", requires_grad=True)
            F.relu(x * 3).sum().backward()
            assert x.device.type == "npu"
            assert x.grad.tolist() == [3, 3]

    interrupt_everywhere(lambda: (step, step), 300)


@pytest.mark.slow
def test_device_mode(request):
    """In another process, since torch cannot forget the device's name."""
    run_script(
        f"""
        import sys
        sys.path.insert(0, {str(request.path.parents[1])!r})
        from reliability.test_contexts import check_device_mode
        check_device_mode()
        """
    )
