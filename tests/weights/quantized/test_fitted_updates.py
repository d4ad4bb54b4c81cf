"""Writes to weights that were fitted to their inputs, or that other tools have quantized."""

import copy
import warnings

import pytest
import torch
from common import assert_equal, randn, relative_error
from torch import nn

import remotetensor as rt
from remotetensor.weights.quantized.formats import FAMILIES, FORMATS

from .support import correlated_inputs, moments_of, random_blocks, weight_of

pytestmark = pytest.mark.filterwarnings("ignore:a quantized weight was given an update")

ROWS, COLS = 150, 200
each_fit = pytest.mark.parametrize(
    ("format", "kind"), [("int8", "squares"), ("int4", "squares"), ("int4", "products")]
)
each_other_format = pytest.mark.parametrize("name", [x for x in FORMATS if x not in FAMILIES])


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def holding(weight):
    layer = nn.Linear(weight.size(1), weight.size(0), bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def fitted(original, format, kind):
    moments = moments_of(correlated_inputs(300, original.size(1)), kind)
    return rt.accelerate(holding(rt.quantize(original, format, moments=moments)))


def values(layer):
    return layer.weight.to_torch().detach().clone()


OVERWRITES = {
    "load": lambda layer, x: layer.load_state_dict({"weight": x}),
    "copy_": lambda layer, x: layer.weight.copy_(x),
    "data =": lambda layer, x: setattr(layer.weight, "data", x.to(layer.weight.dtype)),
}
each_overwrite = pytest.mark.parametrize("how", OVERWRITES)


def assert_changes_nothing(layer, how, original):
    before, format = values(layer), layer.weight.format
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        OVERWRITES[how](layer, original)
    assert layer.weight.format == format
    assert_equal(values(layer), before)


@each_fit
@each_overwrite
@pytest.mark.parametrize("shape", [(ROWS, COLS), (5, 40)])
def test_its_original_leaves_it_as_it_was(format, kind, how, shape):
    assert_changes_nothing(fitted(randn(*shape), format, kind), how, randn(*shape))


@each_fit
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_so_does_its_original_in_16_bits(format, kind, dtype):
    original = randn(ROWS, COLS)
    assert_changes_nothing(fitted(original, format, kind), "load", original.to(dtype))
    assert_changes_nothing(fitted(original, format, kind).to(dtype), "load", original)
    assert_changes_nothing(fitted(original.to(dtype), format, kind), "copy_", original.to(dtype))


@each_fit
def test_it_knows_its_original_wherever_it_goes(format, kind, tmp_path):
    original = randn(ROWS, COLS)
    layer = fitted(original, format, kind)
    rt.save(layer, tmp_path / "layer")
    loaded = rt.load(nn.Linear(COLS, ROWS, bias=False), tmp_path / "layer")
    several = nn.Sequential(*(copy.deepcopy(layer) for _ in range(4)))
    streamed = rt.accelerate(several, max_memory=2 * layer.weight.packed.nbytes)[-1]
    assert isinstance(streamed.weight, rt.OffloadedWeight)
    for moved in (loaded, streamed, copy.deepcopy(layer), rt.accelerate(layer, "npu")):
        assert_changes_nothing(moved, "load", original)


@each_fit
@pytest.mark.parametrize("change", [1e-3, 0.02, 1])
def test_another_checkpoint_is_rounded(format, kind, change):
    layer = fitted(randn(ROWS, COLS), format, kind)
    other = randn(ROWS, COLS) + change * randn(ROWS, COLS, seed=5)
    layer.load_state_dict({"weight": other})
    assert layer.weight.format == format
    assert relative_error(values(layer), other) < (0.007 if format == "int8" else 0.1)


def test_a_checkpoint_near_its_original_is_rounded_if_all_inputs_count_alike():
    original = randn(500, 512)
    layer = rt.accelerate(holding(rt.quantize(original, "int4", moments=torch.ones(512))))
    layer.load_state_dict({"weight": original + 1e-3 * randn(500, 512, seed=5)})
    assert layer.weight.format == "int4"


@each_fit
def test_an_edit_to_the_original_is_not_taken_for_the_original(format, kind):
    edited = randn(ROWS, COLS)
    layer, col = fitted(edited, format, kind), edited[77, :32].argmax()
    edited[77, col] = 9  # Its nearest code stays the same.
    layer.load_state_dict({"weight": edited})
    assert float(values(layer)[77, col]) == pytest.approx(9, abs=0.5)


@each_fit
def test_its_original_undoes_a_write_that_kept_the_format(format, kind):
    original = randn(ROWS, COLS)
    layer, (low, high) = fitted(original, format, kind), original[77, :32].argsort()[[0, -1]]
    layer.weight[77, low] = values(layer)[77, high]
    assert layer.weight.format == format
    layer.load_state_dict({"weight": original})
    assert float(values(layer)[77, low]) == pytest.approx(float(original[77, low]), abs=0.5)


@each_fit
@each_overwrite
@pytest.mark.parametrize("steps", [0.002, 0.1, 0.25])
@pytest.mark.parametrize("shape", ["normal", "signs", "uniform"])
def test_an_update_is_kept(format, kind, how, steps, shape):
    layer, noise = fitted(randn(ROWS, COLS), format, kind), randn(ROWS, COLS, seed=5)
    noise = {"normal": noise, "signs": noise.sign(), "uniform": (noise / 2**0.5).erf()}[shape]
    change = noise * steps * layer.weight.blocks().scales.float().mean()
    expected = values(layer) + change
    OVERWRITES[how](layer, expected)
    assert (values(layer) - expected).norm() <= 0.06 * change.norm()


def imported(name):
    blocks = random_blocks(FORMATS[name], ROWS, COLS)
    return rt.accelerate(holding(weight_of(blocks))), blocks


@each_other_format
def test_other_formats_stay_while_their_codes_serve(name):
    layer, blocks = imported(name)
    expected = blocks._replace(codes=blocks.codes.flip(0)).values(torch.float32)
    layer.weight.mul_(1)
    layer.load_state_dict(layer.state_dict())
    layer.weight.copy_(expected)
    assert layer.weight.block_format == name
    assert_equal(values(layer), expected)


@each_other_format
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w[3, 5:6].fill_(7),
        lambda w: w[3].zero_(),
        lambda w: w[3, :32].copy_(randn(32)),
        lambda w: w[16:].copy_(randn(ROWS - 16, COLS)),
        lambda w: w.add_(1e-4),
    ],
)
def test_other_formats_keep_every_element_that_is_not_written(name, write):
    layer, _ = imported(name)
    before, expected = values(layer), values(layer)
    write(layer.weight), write(expected)
    untouched = expected == before
    assert_equal(values(layer)[untouched], before[untouched])
    assert (values(layer) - expected).norm() <= 0.06 * (expected - before).norm()


@each_other_format
def test_a_new_weight_takes_our_format_unless_it_shares_blocks_with_the_old(name):
    (layer, _), new = imported(name), randn(ROWS, COLS, seed=5)
    family = layer.weight.format
    new[:1], new[1] = values(layer)[:1], 3
    layer.load_state_dict({"weight": new})
    assert layer.weight.format == family
    assert_equal(values(layer)[:1], new[:1])
    assert relative_error(values(layer)[1:], rt.quantize(new[1:], family).to_torch()) < 1e-6
    layer.load_state_dict({"weight": randn(ROWS, COLS, seed=6)})
    assert layer.weight.block_format == family


@each_other_format
def test_the_floats_that_another_tool_rounded_leave_its_blocks(name):
    layer, blocks = imported(name)
    steps = blocks.scales.float().repeat_interleave(32, 1)[:, :COLS]
    original = values(layer) + steps * (randn(ROWS, COLS, seed=5) / 2**0.5).erf() / 2
    assert_changes_nothing(layer, "load", original)
