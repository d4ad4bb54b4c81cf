"""Small models and comparisons, for tests that run torch and remotetensor side by side."""

import copy
import math
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn

import remotetensor as rt
from remotetensor.testing import agreement

remote = rt.RemoteTensor.from_torch


def plain(x):
    return x.to_torch() if isinstance(x, rt.RemoteTensor) else x


def randn(*shape, seed=0, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), **options)


def assert_close(actual, expected, **options):
    """Compares on plain tensors, so that our kernels are not their own judge."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(plain(actual), plain(expected), **options)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_close(list(actual.values()), list(expected.values()), **options)
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours, theirs, **options)
    else:
        assert actual == expected


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def relative_error(actual, expected):
    """Always finite, and of finite values, so that it means as much on either side of a `<`."""
    error = agreement.relative_error(plain(actual), plain(expected))
    assert math.isfinite(error) and plain(expected).isfinite().all() and plain(expected).any()
    return error


def significant_strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def with_reference(model):
    """An accelerated copy of a model, and the model itself as the reference."""
    return rt.accelerate(copy.deepcopy(model)), model


def mlp(seed=0):
    """Takes [N, 8]."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))


def convnet(seed=0):
    """Takes [N, 3, H, W]."""
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))


def tied(seed=0):
    """Takes indices below 10."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10, bias=False))
    model[1].weight = model[0].weight
    return model


def small_transformer(name):
    """A randomly initialized model of the transformers library, and keyword inputs for it."""
    hf = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    }
    torch.manual_seed(0)
    text = {"input_ids": torch.randint(50, (2, 7)), "attention_mask": torch.ones(2, 7).long()}
    text["attention_mask"][1, 5:] = 0
    image = {"pixel_values": torch.randn(2, 3, 32, 32)}
    if name == "bert":
        return hf.BertModel(hf.BertConfig(vocab_size=50, **sizes)).eval(), text
    if name == "llama":
        config = hf.LlamaConfig(
            vocab_size=50, num_key_value_heads=2, tie_word_embeddings=True, **sizes
        )
        return hf.LlamaForCausalLM(config).eval(), text
    if name == "vit":
        return hf.ViTModel(hf.ViTConfig(image_size=32, patch_size=8, **sizes)).eval(), image
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return hf.ResNetModel(config).eval(), image


def run_script(source, *arguments):
    """Runs code in a fresh interpreter, which must exit cleanly. Returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, f"exit status {result.returncode}\n{result.stderr}"
    return result.stdout
