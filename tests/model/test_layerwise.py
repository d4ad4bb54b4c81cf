"""Quantizing a checkpoint without ever holding its floats, and showing how far it is."""

import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import remotetensor as rt
from model.calibration.support import Language, same, tokens, values
from remotetensor.model import progress

MIB = 1 << 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("place", [{}, {"max_memory": 4000}, {"device": "npu", "max_memory": 4000}])
@pytest.mark.parametrize(
    "options",
    [{"weights": "int8"}, {"weights": "int4"}, {"weights": "int4", "calibration": tokens(4, 9)}],
)
def test_a_checkpoint_gives_what_the_loaded_model_does(tmp_path, dtype, place, options):
    loaded = Language().bfloat16()
    safetensors.torch.save_model(loaded, tmp_path / "model.safetensors")
    with torch.device("meta"):
        empty = Language().to(dtype)
    rt.accelerate(empty, checkpoint=tmp_path, offload_dir=tmp_path / "spill", **place, **options)
    assert same(values(empty), values(rt.accelerate(loaded.to(dtype), **options)))
    assert any(isinstance(x, rt.OffloadedWeight) for x in empty.parameters()) == bool(place)
    assert all(x.requires_grad for x in rt.restore(empty).parameters())


MEASURE = """
import json, re, sys, torch, safetensors.torch, remotetensor as rt
from torch import nn

class Short(nn.Sequential):
    def forward(self, ids):
        return super().forward(ids[:1])

def build(layers):
    with torch.device("meta"):
        return Short(nn.Embedding(99, 512), *(nn.Linear(512, 512) for _ in range(layers)))

def resident(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

def peak(layers, **options):
    model = build(layers)
    open("/proc/self/clear_refs", "w").write("5")
    idle = resident("VmRSS")
    rt.accelerate(model, checkpoint=sys.argv[1], **options)
    return resident("VmHWM") - idle

peak(2, weights="int4", max_memory="512KiB")  # Loads the code.
print(json.dumps([
    peak(96, weights="int8", max_memory="2MiB", offload_dir=sys.argv[1]), peak(96, weights="int4")
]))
"""


@pytest.mark.slow
def test_neither_the_floats_nor_what_will_stream_is_ever_whole_in_memory(tmp_path):
    state = {f"{at}.weight": torch.randn(512, 512) / 23 for at in range(1, 97)}
    state |= {f"{at}.bias": torch.zeros(512) for at in range(1, 97)}
    state["0.weight"] = torch.randn(99, 512)
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    command = [sys.executable, "-c", MEASURE, str(tmp_path)]
    streamed, resident = json.loads(subprocess.check_output(command, env=os.environ))
    # The floats take 97 MiB, int8 26 MiB and int4 15 MiB.
    assert streamed < 10 * MIB and resident < 26 * MIB


def test_quick_work_shows_nothing(capfd, monkeypatch):
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    monkeypatch.setattr(progress, "monotonic", lambda: 0)
    rt.accelerate(Language(), weights="int4")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_progress(capfd, monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.setenv(name, str(int(is_terminal)))
    clock = iter(range(0, 10**6, 20))
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    rt.accelerate(Language(), weights="int4")
    out, err = capfd.readouterr()
    assert not out and "calibrating" in err.lower() and "quantizing" in err.lower()
    assert ("\x1b" in err) == is_terminal
    assert err.count("\x1b[?25l") == err.count("\x1b[?25h")  # The cursor is back.
