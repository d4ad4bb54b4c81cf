"""Pretrained models agree with torch, and their matmuls run on our kernels."""

import pytest
import torch
from common import assert_equal, randn, relative_error

import remotetensor as rt

pytestmark = pytest.mark.pretrained

MATMULS = {"linear", "addmm", "matmul", "bmm", "conv1d", "conv2d", "scaled_dot_product_attention"}

TOKENS = torch.randint(1000, 2000, (2, 12), generator=torch.Generator().manual_seed(0))
TEXT = {
    "input_ids": TOKENS,
    "attention_mask": (torch.arange(12) < torch.tensor([[12], [9]])).long(),
}
IMAGE = {"pixel_values": randn(1, 3, 224, 224)}
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", TEXT),
    "google-bert/bert-base-uncased": ("AutoModel", TEXT),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", IMAGE),
    "microsoft/resnet-50": ("AutoModelForImageClassification", IMAGE),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", TEXT),
    "openai-community/gpt2": ("AutoModelForCausalLM", TEXT),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", TEXT | {"decoder_input_ids": TOKENS[:, :4]}),
    "openai/whisper-tiny": (
        "AutoModelForSpeechSeq2Seq",
        {"input_features": randn(1, 80, 3000), "decoder_input_ids": TOKENS[:1, :4]},
    ),
}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def before_and_after_accelerate(model, run):
    with torch.no_grad():
        expected = run()
        rt.accelerate(model)
        with rt.profile() as profile:
            result = run()
    assert MATMULS & set(profile.native)
    assert not MATMULS & set(profile.fallback), str(profile)
    return expected, result


@pytest.mark.parametrize("name", MODELS)
def test_a_model_agrees_with_torch(transformers, name):
    loader, inputs = MODELS[name]
    model = getattr(transformers, loader).from_pretrained(name, dtype=torch.float32)
    expected, result = before_and_after_accelerate(model, lambda: model(**inputs)[0])
    assert relative_error(result, expected) < 1e-4


def test_greedy_generation_gives_the_same_tokens(transformers):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("Gravity is", return_tensors="pt")
    expected, result = before_and_after_accelerate(
        model,
        lambda: model.generate(**prompt, min_new_tokens=24, max_new_tokens=24, do_sample=False),
    )
    assert_equal(result, expected)
