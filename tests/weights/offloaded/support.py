import contextlib
import gc
import os
import resource
from pathlib import Path

import torch
from torch import nn

import remotetensor as rt

WIDTH = 64
LAYER = WIDTH * WIDTH * 4


def stack(layers=20, bias=True):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias) for _ in range(layers)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    return model


def tiny_llama(**settings):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 200}
    config = transformers.LlamaConfig(
        **sizes,
        num_attention_heads=4,
        initializer_range=0.2,
        **{"tie_word_embeddings": True} | settings,
    )
    return transformers.LlamaForCausalLM(config).eval()


def on_meta(build):
    with torch.device("meta"):
        return build()


def files_in(folder, process="self"):
    """Links to the unnamed files that a process has open in a folder."""
    found = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if link.readlink().parent == folder and link.stat().st_nlink == 0:
                found.append(link)
    return found


def disk_used(folder):
    """By our files, in whole layers."""
    gc.collect()
    return sum(512 * os.stat(link).st_blocks for link in files_in(folder)) // LAYER


@contextlib.contextmanager
def room_for(size):
    """As a disk that is full past this many bytes of a file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def offloaded(model):
    return [p for p in model.parameters() if isinstance(p, rt.OffloadedWeight)]


def allocated(device):
    gc.collect()
    return rt.memory_stats(device).allocated


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=1e-4, atol=1e-4)
