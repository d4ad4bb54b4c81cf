"""However one of our contexts ends, it leaves things as it found them."""

import contextlib
import itertools

import pytest
import torch

import remotetensor as rt
from reliability.support import ambient_state, interrupt_everywhere
from remotetensor._torch.compiler import turn_compiled_code_off
from remotetensor.model.transaction import transact

CONTEXTS = {
    "profile": rt.profile,
    "strict": rt.strict,
    "configure": lambda: rt.npu.configure(memory="64MiB", precision="float32"),
    "no_leaks": rt.testing.no_leaks,
    "fail_allocation": lambda: rt.testing.fail_allocation(10**6),
}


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


def test_a_context_still_decorates_a_function():
    @rt.strict()
    def nested(depth):
        return nested(depth - 1) if depth else rt.ones(1).erfinv()

    before = ambient_state()
    with pytest.raises(rt.FallbackError):
        nested(2)
    assert ambient_state() == before


@pytest.mark.slow
@pytest.mark.parametrize("mode", [rt.npu.device_mode, rt.testing.simulate_cuda])
def test_a_simulation_unwinds(mode):
    others = [mode, rt.profile, rt.strict, CONTEXTS["configure"]]
    assert_pairs_unwind([pair for other in others for pair in ((mode, other), (other, mode))])


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_the_users_stance_returns_when_overlapping_holders_end(first_to_end):
    holders = [contextlib.ExitStack(), contextlib.ExitStack()]
    with torch.compiler.set_stance("fail_on_recompile"):
        for holder in holders:
            turn_compiled_code_off(holder.callback)
        holders.pop(first_to_end).close()
        assert ambient_state()["stance"] == "force_eager"
        holders.pop().close()
        assert ambient_state()["stance"] == "fail_on_recompile"


def test_ctrl_c_at_any_point_leaves_torch_compile_on():
    def action():
        transact(torch.nn.Module(), lambda change: change.temporarily(turn_compiled_code_off))

    interrupt_everywhere(lambda: (action, lambda: None), 1000)
