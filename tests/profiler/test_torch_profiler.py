"""Native calls show in torch.profiler."""

from collections import Counter

import pytest
import torch
from torch import nn

import remotetensor as rt
from profiler.support import GRAPHS, Network, warmed_up


def recorded(run, *inputs, **options):
    with (
        torch.profiler.profile(**options) as profile,
        torch.no_grad(),
        torch.profiler.record_function("mine"),
    ):
        run(*inputs)
    return [event for event in profile.events() if event.name.startswith("remotetensor::")]


def names_of(events):
    return Counter(event.name.removeprefix("remotetensor::") for event in events)


def test_eager_calls_have_their_shapes_and_lie_in_the_users_ranges():
    events = recorded(rt.accelerate(Network()), torch.ones(4, 32), record_shapes=True)
    assert names_of(events) == {"linear": 3, "relu": 2}
    assert events[-1].input_shapes == [[4, 32], [16, 32], [16]]
    assert {event.cpu_parent.name for event in events} == {"mine"}
    assert all(event.cpu_time_total > 0 for event in events)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantized_calls_show(weights):
    model = rt.accelerate(nn.Sequential(nn.Linear(128, 128)), weights=weights)
    assert names_of(recorded(model, torch.ones(4, 128), record_shapes=True)) == {
        "quantized_linear": 1
    }


def test_a_backward_passs_kernels_lie_in_autograds_events():
    loss = (rt.ones(2, 4) @ rt.ones(4, 4, requires_grad=True)).sum()
    (event,) = (x for x in recorded(loss.backward) if x.name == "remotetensor::matmul")
    assert "Backward" in event.cpu_parent.name


@pytest.mark.parametrize("kind", GRAPHS)
def test_a_graphs_steps_lie_inside_it(kind):
    x = torch.ones(4, 32)
    graph, *steps = recorded(warmed_up(kind, Network(), x), x)
    torch.compiler.reset()
    assert graph.name == "remotetensor::graph"
    assert sum(count for name, count in names_of(steps).items() if "linear" in name) == 3
    assert all(step.cpu_parent is graph for step in steps)
    assert [event.name for event in graph.cpu_children].count("aten::cummax") == 2


def test_steps_that_a_team_of_threads_runs_show_too():
    x = torch.ones(1, 1024)
    run = warmed_up("compile", nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3))), x)
    assert names_of(recorded(run, x))["linear"] == 3


def test_a_model_is_captured_while_stacks_are_recorded_and_keeps_its_graph():
    model, x = rt.accelerate(Network(), compile=True), torch.ones(4, 32)
    events = recorded(lambda: [model(x) for _ in range(4)], with_stack=True)
    assert names_of(events)["graph"] == rt.explain(model).replays == 3
    with torch.no_grad():
        model(x)
    assert (rt.explain(model).graphs, rt.explain(model).replays) == (1, 4)
