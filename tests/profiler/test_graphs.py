"""A profile sees each step of a graph, in the module and at the line where it was recorded."""

import pytest
import torch
from torch import nn

import remotetensor as rt
from profiler.support import FALLBACK_LINE, GRAPHS, Block, Network, calls_of, profiled, warmed_up
from remotetensor.graph import compile_graph

# Each activation is fused into the matmul before it.
STEPS = {"Network": 5, "blocks.0": 2, "blocks.0.up": 1, "blocks.1": 2, "blocks.1.up": 1, "head": 1}


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("kind", GRAPHS)
def test_each_step_is_timed_in_the_module_that_recorded_it(kind):
    x = torch.randn(4, 32)
    run = warmed_up(kind, Network(), x)
    with torch.no_grad():
        expected = run(x)
        with rt.profile() as profile:
            assert torch.equal(run(x).cpu(), expected.cpu())
    assert (profile.native, profile.fallback) == ({"linear": 3}, {"cummax": 2})
    assert calls_of(profile.operations) == {"linear": 3, "cummax": 2}
    assert calls_of(profile.modules) == STEPS
    assert all(cost.seconds > 0 for cost in profile.modules.values())
    assert {site.line for site in profile.sites} == {"", FALLBACK_LINE}


def test_a_graph_on_the_npu_has_simulated_time_for_each_module():
    x = rt.ones(4, 32, device="npu")
    profile = profiled(warmed_up("compile", Network(), x, "npu"), x)
    assert calls_of(profile.modules) == STEPS
    assert all(cost.simulated_seconds > 0 for cost in profile.modules.values())
    assert profile.modules["head"].multiply_adds == 4 * 32 * 16


def test_a_model_is_captured_and_replayed_inside_a_profile_as_outside():
    inside, outside = (rt.accelerate(Network(), compile=True) for _ in range(2))
    x = torch.randn(4, 32)
    profile = profiled(lambda: [inside(x) for _ in range(5)])
    with torch.no_grad():
        [outside(x) for _ in range(5)]
    assert rt.explain(inside).replays == rt.explain(outside).replays > 0
    assert profile.operations["linear"].calls == profile.native["linear"] == 5 * 3


@pytest.mark.parametrize("kind", ["compile", "trace", "torch.compile"])
def test_graphs_inside_a_model_take_its_names(kind):
    """Under torch.compile the two blocks share one graph."""
    model, x = rt.accelerate(Network()), rt.ones(4, 32)
    parts = [warmed_up(kind, block, x) for block in model.blocks]

    def forward(self, x):
        return self.head(parts[1](parts[0](x)))

    model.__class__ = type("Network", (Network,), {"forward": forward})
    assert calls_of(profiled(model, x).modules) == STEPS


def test_a_compiled_function_names_the_model_that_it_calls():
    model, x = rt.accelerate(Network()), rt.ones(4, 32)
    run = torch.compile(lambda x: model(x), backend=compile_graph)
    assert calls_of(profiled(run, x).modules) == STEPS


def test_a_compiled_model_keeps_its_names_behind_a_decorator():
    def forward(*args):
        return Network.forward(*args)

    x = rt.ones(4, 32)
    model = type("Network", (Network,), {"forward": forward})()
    assert calls_of(profiled(warmed_up("torch.compile", model, x), x).modules) == STEPS


def test_matmuls_that_are_merged_belong_to_the_module_that_holds_them():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return torch.maximum(self.a(x), self.b(x))

    x = torch.randn(4, 32)
    profile = profiled(warmed_up("freeze", nn.Sequential(Pair()), x), x)
    assert profile.native["linear"] == 1
    assert list(profile.modules) == ["Sequential", "0"]


def test_a_graph_that_runs_call_by_call_keeps_its_modules():
    x = rt.ones(4, 32)
    traced = rt.trace(rt.accelerate(Block(32)), x, freeze=True)
    with rt.profile() as profile:
        traced(x.requires_grad_())
    assert calls_of(profile.modules) == {"Block": 3, "up": 1, "activation": 1}


def test_the_steps_before_an_error_are_kept():
    table = rt.ones(2, 3)
    traced = rt.trace(lambda rows: table.exp().index_select(0, rows), rt.tensor([1]))
    rows = rt.tensor([2])
    with rt.profile() as profile, pytest.raises(IndexError):
        traced(rows)
    assert profile.operations["exp"].calls == profile.native["exp"] > 0
