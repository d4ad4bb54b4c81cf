import math

import pytest
import torch
import torch.nn.functional as F

import remotetensor as rt
from remotetensor.cli import main
from remotetensor.testing.checks import CASES, training

from .support import on_npu

PRODUCTS = {
    "linear": (F.linear, [(5, 40), (7, 40), (7,)]),
    "matmul": (torch.matmul, [(3, 1, 9, 40), (2, 40, 17)]),
    "mv": (torch.mv, [(9, 40), (40,)]),
    "dot": (torch.dot, [(40,), (40,)]),
    "outer": (torch.outer, [(9,), (4,)]),
    "addr": (torch.addr, [(9, 4), (9,), (4,)]),
    "addmm": (torch.addmm, [(4,), (9, 40), (40, 4)]),
    "conv1d": (F.conv1d, [(2, 3, 20), (12, 3, 3), (12,)]),
    "conv2d": (lambda x, w: F.conv2d(x, w, padding=1, groups=4), [(1, 4, 8, 8), (4, 1, 3, 3)]),
    "attention": (F.scaled_dot_product_attention, [(1, 2, 9, 16)] * 3),
}


def run_natively(function, *operands):
    remote = [on_npu(x) for x in operands]
    with rt.strict():
        return function(*remote).cpu()


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_round_operands_and_results(name):
    function, shapes = PRODUCTS[name]
    operands = [torch.randn(shape) for shape in shapes]
    result = run_natively(function, *operands)
    assert result.dtype == torch.float32
    assert torch.equal(result, result.half().float())
    # Rounding the exact sums can differ in the last place, and only rarely.
    expected = function(*(x.half().double() for x in operands)).half().float()
    assert (result == expected).float().mean() > 0.97
    torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", PRODUCTS)
def test_float32_precision_rounds_nothing(name):
    function, shapes = PRODUCTS[name]
    operands = [torch.randn(shape) for shape in shapes]
    with rt.npu.configure(precision="float32"):
        torch.testing.assert_close(run_natively(function, *operands), function(*operands))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_operands_and_results_overflow(dtype):
    def product(a, b):
        return run_natively(torch.mm, *(torch.tensor([[x]], dtype=dtype) for x in (a, b))).item()

    assert product(256, 128) == 32768
    assert product(256, -256) == -math.inf
    assert product(70000, 1e-3) == math.inf
    assert product(1e-9, 60000) == 0


def test_sums_accumulate_in_float32():
    terms = torch.tensor([60000.0] * 4 + [-60000.0] * 4 + [1.0] * 4096)
    assert run_natively(torch.dot, terms, torch.ones_like(terms)) == 4096


def test_an_attention_mask_keeps_its_dtype():
    query, key, value = torch.randn(3, 1, 2, 6, 8).half().float()
    mask = torch.zeros(6, 6)
    mask[0] = torch.finfo(torch.float32).min  # In half it would hide the row, and give zeros.
    result = run_natively(F.scaled_dot_product_attention, query, key, value, mask)
    expected = F.scaled_dot_product_attention(query, key, value, mask)
    torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3)


def test_other_operations_keep_their_dtype():
    x = torch.tensor([1e30, 1 + 2**-20, 1e-30])
    assert torch.equal(run_natively(lambda x: (x * 2).relu().cumsum(0), x), (x * 2).cumsum(0))


@pytest.mark.parametrize(
    ("call", "name", "reason"),
    [
        (lambda x: x.double(), "double", "the device has no float64"),
        (lambda x: torch.cat([x, x]), "cat", "the device does not join tensors"),
        (lambda x: F.embedding(torch.tensor([1]), x), "embedding", "does not look up indices"),
        (lambda x: x.flip(0), "flip", "no native kernel"),
    ],
)
def test_the_rest_falls_back(call, name, reason):
    x = torch.randn(3, 4)
    with rt.strict(), pytest.raises(rt.FallbackError, match=f"{name}.*{reason}"):
        call(on_npu(x))
    assert torch.equal(call(on_npu(x)).cpu(), call(x))


def test_every_listed_kernel_agrees_with_torch(capsys):
    assert main(["check", "--device", "npu"]) == 0
    on_host = rt.npu.OPERATIONS_ON_HOST | training.OPERATIONS
    operations = len({case.operation for case in CASES} - on_host)
    assert f" {operations} " in capsys.readouterr().out.replace("\n", " ")


@pytest.mark.parametrize("operation", sorted(rt.npu.OPERATIONS_ON_HOST))
def test_the_operations_left_to_the_host_do_fall_back(operation):
    case = next(case for case in CASES if case.operation == operation)
    assert "would fall back" in case.failure(torch.float32, "npu")


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantized_weights_run_natively_and_move_fewer_bytes(weights):
    def run(device, weights):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(64, 512), torch.nn.Linear(512, 512))
        rt.accelerate(model, device, weights=weights)
        with rt.profile() as profile, torch.no_grad():
            return model(torch.arange(64)), profile

    (result, profile), (expected, _) = run("npu", weights), run("cpu", weights)
    assert result.remote_device == "npu:0"
    assert profile.native == {"embedding": 1, "linear": 1}
    torch.testing.assert_close(result.cpu(), expected.cpu(), rtol=5e-3, atol=5e-3)
    ours, floats = profile.operations["linear"], run("npu", None)[1].operations["linear"]
    assert floats.dma_bytes - ours.dma_bytes > 2.9 * 512 * 512
    assert ours.simulated_seconds < floats.simulated_seconds
