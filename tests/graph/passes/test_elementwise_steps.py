"""An elementwise overload's check is also its test in fused graphs."""

import pytest
import torch

import remotetensor as rt
from graph.support import CLOSE, assert_like_torch, native_calls, recorded
from remotetensor.backend import native
from remotetensor.graph.ir import programs
from remotetensor.graph.passes import rows
from remotetensor.testing.checks.case import Random
from remotetensor.testing.checks.elementwise import OVERLOADS

PLAIN_OVERLOADS = {
    overload.name: overload
    for family in OVERLOADS.values()
    for overload in family
    if not overload.call
}


@pytest.mark.parametrize("name", native.elementwise_steps())
def test_it_is_fused_with_its_neighbour(name):
    overload, random = PLAIN_OVERLOADS[name], Random(torch.float32)
    inputs = [domain.sample(random, 3, 67) for domain in overload.domains]

    def function(first, *others):
        return overload.function(first * 0.5, *others)

    for device in ("cpu", "npu"):
        run = rt.trace(function, *inputs, device=device)
        assert native_calls(run, *inputs) == {"fused": 1}
        assert_like_torch(run, function, *inputs)

    # What runs if a device declines the program.
    dag = recorded(function, *inputs)
    rows.fuse(dag)
    (node,) = [node for node in dag.nodes if node.op == "row_program"]
    in_torch = programs.evaluate(node["program"], inputs)
    torch.testing.assert_close(in_torch, function(*inputs).float(), **CLOSE)
