import pytest
import torch
from common import relative_error

import remotetensor as rt
from remotetensor.cli.example_inputs import example_inputs
from remotetensor.cli.pretrained import load_pretrained

pytestmark = pytest.mark.pretrained

GPT2 = "openai-community/gpt2"


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "microsoft/resnet-50",
        GPT2,
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_a_model_runs_natively_and_closely(name):
    model = load_pretrained(name, torch.float32)
    inputs = example_inputs(model, 1, 32)
    with torch.inference_mode():
        expected = model(**inputs)[0]
    rt.accelerate(model, "npu")
    with torch.inference_mode(), rt.profile() as profile:
        result = model(**inputs)[0]
    assert result.remote_device == "npu:0"
    assert 0 < relative_error(result, expected) < 2e-2
    assert profile.multiply_adds > 19 * profile.host_multiply_adds
    assert profile.multiply_adds > 10**8


def test_gpt2_generates_under_device_mode():
    model = load_pretrained(GPT2, torch.float32)
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]])
    expected = model.generate(prompt, max_new_tokens=8, do_sample=False)
    with rt.npu.device_mode(), rt.profile() as profile:
        tokens = model.to("npu").generate(prompt.to("npu"), max_new_tokens=8, do_sample=False)
        assert tokens.device.type == model.device.type == "npu"
        assert tokens.tolist() == expected.tolist()
    assert profile.native["addmm"] == 8 * 48
