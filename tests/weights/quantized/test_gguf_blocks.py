"""ggml's blocks, as llama.cpp's quantizer wrote them and at random, against the gguf package."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from common import assert_equal, randn, relative_error

import remotetensor as rt
from remotetensor.weights.quantized import gguf_blocks
from remotetensor.weights.quantized.gguf_blocks import QUANTIZED_KINDS, weight_from_blocks
from remotetensor.weights.quantized.packing import by_block
from weights.quantized.support import assert_near

gguf = pytest.importorskip("gguf")

EVERY_TYPE = Path(__file__).parents[2] / "fixtures" / "llama-every-type.gguf"
ROUNDED = {"Q2_K", "Q6_K", "IQ1_M", "IQ2_XS", "IQ2_S", "NVFP4"}


def values_of(kind, data):
    return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]))


def random_blocks(kind, *leading, is_damaged=False):
    """512 columns of any bytes that give weights of a sane size. One block may give NaN."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    count, generator = torch.Size(leading).numel() * 512 // weights, torch.Generator()
    data = torch.randint(256, (3 * count + 500, size), generator=generator, dtype=torch.uint8)
    largest = values_of(kind, data).abs().amax(1)
    blocks = data[largest < 1e20][:count]
    if is_damaged:
        blocks[-1] = data[~largest.isfinite()][0]
    return blocks.view(*leading, -1)


def assert_holds(kind, data):
    weight, expected = weight_from_blocks(kind, data, torch.float32, kind), values_of(kind, data)
    assert weight.format == ("int4" if kind in ("Q4_0", "Q4_1", "Q4_K") else "int8")
    if kind in ROUNDED:
        error, size = (by_block(x).abs().amax(2) for x in (weight.to_torch() - expected, expected))
        assert (error <= size / (32 if kind == "Q6_K" else 200)).all()
        assert relative_error(weight.to_torch(), expected) < 6e-3
    else:
        assert_equal(weight.to_torch(), expected)
    return weight


@pytest.mark.parametrize("kind", [kind for kind in QUANTIZED_KINDS if kind != "NVFP4"])
def test_what_llama_cpp_wrote(kind):
    tensor = next(x for x in gguf.GGUFReader(EVERY_TYPE).tensors if x.tensor_type.name == kind)
    weight = assert_holds(kind, torch.tensor(tensor.data))
    x = randn(3, weight.size(1))
    with rt.strict():
        actual = F.linear(x, weight)
    assert_near(actual, F.linear(x, weight.to_torch()))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", QUANTIZED_KINDS)
def test_any_bytes(kind):
    data = random_blocks(kind, 21)
    data[3] = 0
    assert_holds(kind, data)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_stack_is_read_in_chunks(monkeypatch):
    monkeypatch.setattr(gguf_blocks, "_CHUNK_BYTES", 1)
    assert assert_holds("Q4_K", random_blocks("Q4_K", 3, 37)).shape == (3, 37, 512)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", [kind for kind in QUANTIZED_KINDS if kind != "NVFP4"])
def test_a_scale_that_is_not_finite_is_refused(kind):
    data = random_blocks(kind, 21, is_damaged=True)
    with pytest.raises(ValueError, match=r"the tensor.*NaN"):
        weight_from_blocks(kind, data, torch.float32, "the tensor")
