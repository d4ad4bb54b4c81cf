"""A graph's results have torch's values, memory and device, where a shortcut would change them."""

import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from common import assert_close, plain, randn, remote, small_transformer
from torch import nn

import remotetensor as rt
from graph.support import CLOSE, assert_like_torch, built, in_every_way, native_calls


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@in_every_way()
def test_a_size_is_not_read_as_data(make):
    def function(x):
        return (
            x.new(x.shape).fill_(1),
            x.new(x.size()[1:]).zero_(),
            x.new(2, 5).zero_(),
            x.new((2, 5)),
        )

    assert_like_torch(make(function, x := randn(3, 4)), function, x)


def test_a_size_can_be_an_argument_and_a_result():
    function = lambda x, size: (x.new(size).zero_(), x.shape)  # noqa: E731
    x, size = randn(3, 4), torch.Size([2, 5])
    made, shape = rt.trace(function, x, size)(x, size)
    assert (made.shape, shape, type(shape)) == (size, x.shape, torch.Size)


MEMORY = torch.arange(60.0)
TAIL, COLUMNS, PARAMETER = MEMORY[7:], MEMORY.view(6, 10)[1:, ::3], nn.Parameter(MEMORY[5:25])
ADDRESSING = {
    "an offset": lambda x: TAIL.as_strided((2, 3), (1, 9), 2) + x,
    "gaps": lambda x: torch.as_strided(COLUMNS, (2, 3), (10, 1)) + x,
    "a view": lambda x: PARAMETER[4:].as_strided((2, 3), (20, 2), 1) * x,
    "a copy": lambda x: torch.as_strided_copy(TAIL[1:], (2, 3), (1, 2), 3) - x,
    "a result": lambda x: (COLUMNS.as_strided((2, 3), (3, 1), 4), x + 1),
    "an input": lambda x: x.as_strided((2, 2), (1, 2), 1) + 1,
}


@in_every_way("dynamic")
@pytest.mark.parametrize("name", ADDRESSING)
def test_as_strided_reads_the_storage_that_torch_reads(make, name):
    function = ADDRESSING[name]
    run = make(function, x := randn(4, 3)[2:])
    assert_close(run(x), function(x))


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", ADDRESSING)
def test_as_strided_reads_it_on_any_device_and_call_by_call(name, freeze, device):
    function, x = ADDRESSING[name], randn(4, 6)[2:, ::2]
    for make in (rt.trace, built):
        run = make(function, x, freeze=freeze, device=device)
        assert_close(run(x), function(x))
        with torch.enable_grad():
            assert_close(run(x.detach().requires_grad_()), function(x))


@in_every_way()
def test_a_view_has_its_base(make):
    function = lambda x: (x * 2)[1:]._base  # noqa: E731
    assert_close(make(function, x := randn(3, 4))(x), x * 2)


MADE = {
    "from_numpy": lambda: torch.from_numpy(numpy.zeros(2)),
    "a view": lambda: torch.from_numpy(numpy.zeros(4))[2:],
    "as_tensor": lambda: torch.as_tensor(numpy.zeros(2)),
    "asarray": lambda: torch.asarray(numpy.zeros(2)),
    "frombuffer": lambda: torch.frombuffer(bytearray(8), dtype=torch.float32),
    "Tensor": lambda: torch.Tensor([0, 0]),
    "Parameter": lambda: nn.Parameter(torch.Tensor([0, 0]), requires_grad=False),
    "zeros": lambda: torch.zeros(2),
}


@in_every_way("dynamic")
@pytest.mark.parametrize("name", MADE)
def test_a_tensor_that_the_function_makes_is_new_in_each_call(make, name):
    run = make(lambda x: (x + 1, MADE[name]()), x := torch.ones(2))
    first = run(x)[1].add_(5)
    assert (run(x)[1].tolist(), first.tolist()) == ([0, 0], [5, 5])


def test_a_tensor_on_memory_that_is_kept_still_shares_it():
    array, buffer = numpy.zeros(2), torch.zeros(2)
    function = lambda x: (torch.from_numpy(array), torch.as_tensor(array), buffer[:])  # noqa: E731
    for result in rt.trace(function, buffer + 1)(buffer + 1):
        result += 1
    assert (array.tolist(), buffer.tolist()) == ([2, 2], [1, 1])


def test_a_call_that_needs_a_gradient_does_not_expose_a_frozen_weight():
    weight, x = nn.Parameter(torch.ones(2, 2)), torch.ones(2, requires_grad=True)
    run = rt.trace(lambda x: (x @ weight, weight[0]), x, freeze=True)
    with torch.enable_grad():
        run(x)[1].zero_()
        assert run(x)[0].tolist() == [2, 2]


def device_of(x):
    return getattr(x, "remote_device", "cpu")


MOVES = {
    "to": lambda x: [(x + 1).to("cpu"), x * 2],
    "cpu": lambda x: [(x + 1).cpu()],
    "with a dtype": lambda x: [x.exp().to(device="cpu", dtype=torch.float16)],
    "like": lambda x: [torch.ones_like(x, device="cpu"), torch.ones(2, device="cpu")],
    "and on": lambda x: [(x + 1).to("cpu") @ torch.full((4, 4), 1 / 3), x.cpu()[0]],
    "torch's device": lambda x: [(x + 1).to(x.device)],
}


@in_every_way("built", "dynamic")
@pytest.mark.parametrize("name", MOVES)
def test_a_result_that_is_moved_to_the_cpu_is_there(make, name):
    function, x = MOVES[name], remote(randn(3, 4), "npu")
    results, expected = make(function, x)(x), function(x)
    assert list(map(device_of, results)) == list(map(device_of, expected))
    assert_close(results, expected)


@pytest.mark.parametrize("make", [rt.trace, built])
@pytest.mark.parametrize("move", [torch.Tensor.cpu, lambda x: x.to("cpu"), lambda x: x.to_torch()])
def test_a_graph_that_ends_with_a_move_is_still_fused(make, move):
    x = remote(randn(3, 4), "npu")
    run = make(lambda x: move((x + 1).relu()), x, device="npu")
    with rt.profile() as profile:
        result = run(x)
    assert (device_of(result), profile.native["fused"]) == ("cpu", 1)
    assert profile.bytes_to_host == result.nbytes
    assert_close(result, (plain(x) + 1).relu())


@in_every_way("dynamic")
def test_views_of_an_npus_weight_can_be_recorded(make):
    weight = remote(randn(1, 4), "npu")

    def function(x):
        return x + weight.expand(1, -1) + weight.view(1, 4) + weight.data + weight.T.reshape(4)

    assert_close(make(function, x := randn(1, 4))(x), function(x))


def test_bert_is_traced_on_the_npu_at_batch_one():
    model, inputs = small_transformer("bert")
    ids = inputs["input_ids"][:1]
    rt.accelerate(model, "npu")
    assert_close(rt.trace(model, ids)(ids)[0], model(ids)[0], rtol=1e-2, atol=1e-2)


FLOAT32 = torch.finfo(torch.float32)


@pytest.mark.usefixtures("on_each_instruction_set")
@pytest.mark.parametrize("outlier", [math.nan, math.inf, -math.inf, FLOAT32.min, 1e15, -99999])
@pytest.mark.parametrize(("channels", "size"), [(16, 22), (64, 7)], ids=["4x4", "2x2"])
def test_an_outlier_stays_in_its_windows_under_winograds_method(channels, size, outlier):
    filters, bias = randn(32, channels, 3, 3, seed=1) / 20, randn(32)
    function = lambda x, y: F.leaky_relu(F.conv2d(x, filters, bias, padding=1) + y.exp())  # noqa: E731
    x, y = randn(1, channels, size, size), randn(1, 32, size, size, seed=2)
    run = rt.trace(function, x, y, freeze=True)
    # One in each corner of a square leaves clean windows only in its middle.
    for spots in (
        [(0, 0)],
        [(-1, 4)],
        [(-1, -1)],
        [(3, 3), (3, 6), (6, 3), (6, 6)],
        [(1, 2), (4, 0)],
    ):
        image = x.clone()
        for row, col in spots:
            image[0, 5, row, col] = outlier
        expected = function(image, y)
        assert_close(run(image, y), expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    assert "packed_conv2d" in str(run)


@pytest.mark.parametrize("tap", [math.inf, 1e20])
def test_an_outlier_among_the_weights_does_not_spread(tap):
    filters = randn(16, 16, 3, 3) / 12
    filters[3, 2, 1, 1] = tap
    function = lambda x: F.conv2d(x, filters)  # noqa: E731
    x = randn(1, 16, 18, 18)
    x[0, 2, ::2] = 0 if math.isfinite(tap) else 1
    assert_close(rt.trace(function, x, freeze=True)(x), function(x), rtol=1e-3, atol=1e-4)


@in_every_way("dynamic")
@pytest.mark.parametrize("taps", [1, 3])
def test_a_batch_norm_with_an_infinite_scale(make, taps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 16, taps), nn.BatchNorm2d(16), nn.ReLU()).eval()
    model[1].running_mean.normal_()
    model[1].weight[:4], model[1].weight[4:8], model[1].weight[8] = math.inf, -math.inf, 1e37
    x = randn(2, 16, 14, 14)
    run = make(model, x)
    actual, expected = plain(run(x)), model(x)
    actual[:, 8], expected[:, 8] = actual[:, 8] / 1e37, expected[:, 8] / 1e37
    assert_close(actual, expected, **CLOSE)
    assert native_calls(run, x)["conv2d"] == 1
