"""Formulas that a graph fuses for a GPU."""

import pytest
import torch
import torch.nn.functional as F
from graph.discrete import stand_in
from graph.support import recorded
from torch.testing import assert_close

import remotetensor as rt
from remotetensor import backend
from remotetensor.backend.cuda import Cuda
from remotetensor.graph.ir.operations import BOOKKEEPING
from remotetensor.graph.passes import epilogues, rotary, rows

ROUNDED = torch.tensor(0.3, dtype=torch.bfloat16).item()


def fused(function, device, *inputs):
    dag = recorded(function, *inputs)
    epilogues.absorb(dag, device)
    rows.fuse(dag, device)
    return dag.nodes


@pytest.mark.parametrize(
    "function, on_cpu, on_gpu",
    [
        (lambda x: x + 0.3, f"add t1 {ROUNDED} 1.0", "add t1 0.3 1.0"),
        (lambda x: 0.3 - x, f"sub {ROUNDED} t1 1.0", "sub 0.3 t1 1.0"),
        (lambda x: x / 0.3, "div t1 0.3", f"mul t1 {1 / 0.3}"),
        (lambda x: x.add(2, alpha=0.3), "add t1 2.0 0.3", "add t1 2.0 0.3"),
        (lambda x: x > 0.3, f"gt t1 {ROUNDED}", f"gt t1 {ROUNDED}"),
    ],
)
def test_a_program_takes_numbers_as_its_device_does(function, on_cpu, on_gpu):
    x = torch.ones(2, 8, dtype=torch.bfloat16)
    for device, step in ((backend.host(), on_cpu), (Cuda(0), on_gpu)):
        (node,) = fused(lambda x: function(x.relu()), device, x)
        assert node["program"].split("; ")[2] == step


def test_so_does_an_activation():
    x = torch.ones(2, 8, dtype=torch.bfloat16)
    function = lambda x, weight: F.linear(x, weight) + 0.3  # noqa: E731
    (on_cpu,) = fused(function, backend.host(), x, x.clone())
    dag = recorded(function, x, x.clone())
    with stand_in.in_use() as device:
        epilogues.absorb(dag, device)
    assert f"add t0 {ROUNDED} 1.0" in on_cpu["activation"]
    assert "add t0 0.3 1.0" in dag.nodes[-1]["activation"]


@pytest.mark.parametrize(
    "length, calls", [(16384, ["row_program"]), (16385, ["row_program", "sum"])]
)
def test_a_sum_that_outgrows_a_block_is_left_to_the_whole_gpu(length, calls):
    nodes = fused(lambda x: (x * 2).exp().sum(-1, True), Cuda(0), torch.ones(1, length))
    assert [node.op for node in nodes] == calls


def rms_norm(x, y, row):
    wide = x.float()
    return row * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotate(x, y, row):
    x = x.transpose(0, 1)
    first, second = x.chunk(2, -1)
    return x * row + torch.cat((-second, first), -1) * y[0, 0]


FORMULAS = {
    "layer norm": lambda x, y, row: F.layer_norm(x + y, row.shape, row, row),
    "RMS norm": rms_norm,
    "GELU": lambda x, y, row: F.gelu(x + row),
    "GELU by tanh": lambda x, y, row: F.gelu(x + row, approximate="tanh"),
    "gate": lambda x, y, row: F.silu(x) * y,
    "rotary": rotate,
    "masked softmax": lambda x, y, row: (x / 3).masked_fill(y > 1, -1e4).softmax(-1),
    "one for each row": lambda x, y, row: (x.sin() - 0.3).amax(-1, True),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_is_one_program(name):
    x = torch.ones(3, 2, 8, dtype=torch.bfloat16)
    dag = recorded(FORMULAS[name], x, x.clone(), x[0, 0].clone())
    rotary.recognize(dag)
    rows.fuse(dag, Cuda(0))
    assert [node.op for node in dag.nodes if node.op not in BOOKKEEPING] == ["row_program"]


@pytest.fixture
def gpu():
    with torch.no_grad():
        yield


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_is_one_launch_with_torchs_result(gpu, name, dtype):
    tolerance = (32 if dtype == torch.float32 else 2) * torch.finfo(dtype).eps
    for length in (64, 198, 768, 16384):
        shapes = (5, 7, length), (5, 7, length), (length,)
        inputs = [rt.randn(shape, dtype=dtype, device="cuda") for shape in shapes]
        run = rt.trace(FORMULAS[name], *inputs)
        with rt.strict(), rt.profile() as profile:
            result = run(*inputs)
        assert sum(profile.native.values()) == 1
        expected = FORMULAS[name](*(x.to_torch() for x in inputs))
        assert_close(result.to_torch(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_few_rows_take_their_epilogue_along(gpu, dtype):
    def layer(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias) + x)

    inputs = [
        rt.randn(shape, dtype=dtype, device="cuda") / 8 for shape in ((3, 96), (96, 96), (96,))
    ]
    run = rt.trace(layer, *inputs)
    with rt.strict(), rt.profile() as profile:
        result = run(*inputs)
    assert dict(profile.native) == {"linear": 1}
    tolerance = (32 if dtype == torch.float32 else 2) * torch.finfo(dtype).eps
    expected = layer(*(x.to_torch() for x in inputs))
    assert_close(result.to_torch(), expected, rtol=tolerance, atol=tolerance)
