"""`rt.testing.compare`, and its measure of error."""

import math

import pytest
import torch
import torch.nn.functional as F
from backend.npu.support import small_network
from torch import nn

import remotetensor as rt
from remotetensor.testing.agreement import relative_error


@pytest.mark.parametrize(("device", "floor", "limit"), [("cpu", 0, 1e-5), ("npu", 1e-5, 5e-3)])
def test_a_sound_model_is_ok(device, floor, limit):
    report = rt.testing.compare(small_network(), torch.randn(16, 8), device=device)
    assert report.ok
    assert report.first_divergence is None
    assert floor <= report.output_error < limit
    assert [(step.module, step.op) for step in report.steps] == [
        ("0", "linear"),
        ("1", "gelu"),
        ("2", "layer_norm"),
        ("3", "linear"),
        ("", "output"),
    ]


def test_an_overflow_is_named_even_if_the_output_hides_it():
    model = nn.Sequential(small_network(), nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    nn.init.constant_(model[1][0].bias, 1e5)
    report = rt.testing.compare(model, torch.randn(2, 8), device="npu")
    assert not report.ok
    assert report.first_divergence == ("1.0", "linear", math.inf)
    assert report.output_error == 0
    assert "linear in 1.0: not finite" in str(report)


def test_cancellation_is_found_with_its_size():
    class Centered(nn.Linear):
        def forward(self, x):
            return super().forward(x) - self.bias

    model = Centered(8, 8)
    nn.init.constant_(model.bias, 1000)
    x = torch.randn(64, 8)
    divergence = rt.testing.compare(model, x=x, device="npu").first_divergence
    assert (divergence.module, divergence.op) == ("", "sub")
    assert 0.1 < divergence.error < 0.5
    assert rt.testing.compare(model, x, device="npu", tolerance=0.5).ok


@pytest.mark.parametrize("accelerated", [False, True])
def test_nothing_of_the_callers_is_touched(accelerated):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    if accelerated:
        rt.accelerate(model, "npu:1")
    x = torch.randn(4, 8)

    def snapshot():
        tensors = [x, torch.get_rng_state(), *model.state_dict(keep_vars=True).values()]
        return [(type(t), t.tolist()) for t in tensors], rt.memory_stats("npu").allocated

    before = snapshot()
    assert rt.testing.compare(model, x, device="npu").ok
    assert snapshot() == before


def test_uninitialized_memory_is_no_divergence():
    class Scratch(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            buffer = torch.empty_like(y).view(-1)
            buffer[:4] = y[0]
            return F.relu(buffer[:4])

    assert rt.testing.compare(Scratch(4, 4), torch.randn(500, 4), device="npu").ok


def test_quantized_weights_are_compared_with_the_floats():
    model, x = nn.Sequential(nn.Linear(256, 256)), torch.randn(4, 256)
    reports = [rt.testing.compare(model, x, weights=width) for width in ("int8", "int4")]
    assert all(report.ok for report in reports)
    assert 1e-3 < reports[0].output_error < reports[1].output_error / 4


def test_compare_takes_a_model_that_fills_most_of_the_device(room):
    with room(200_000):
        model = rt.accelerate(nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))), "npu")
        assert rt.testing.compare(model, torch.randn(64)).ok


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([3.0, 4.5, -math.inf], [3.0, 4.0, -math.inf], 0.1),
        ([0.0, math.nan], [0.0, math.nan], 0),
        ([1.0, math.nan], [1.0, 2.0], math.inf),
        ([1.0, 2.0], [1.0, math.inf], math.inf),
        ([3 + 4.5j], [3 + 4j], 0.1),
        ([1.0], [0.0], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
        ([100_001], [100_000], math.inf),
    ],
)
def test_relative_error_is_that_of_the_worst_tensor(actual, expected, error):
    def nested(values):
        return {"large": torch.full((4,), 1e6), "rest": (None, [torch.tensor(values)])}

    assert relative_error(nested(actual), nested(expected)) == pytest.approx(error)


def test_integers_may_count_by_the_share_that_differs():
    ours, theirs = torch.tensor([1, 2, 3, 9]), torch.tensor([1, 2, 3, 4])
    assert relative_error(ours, theirs, exact_integers=False) == 0.25


def test_the_default_tolerance_follows_the_formats_and_not_the_modules_names():
    model = nn.Sequential()
    model.add_module("int4", nn.Linear(64, 64))
    assert rt.testing.compare(model, torch.randn(64), weights={"int4": "int8"}).tolerance == 0.1
