"""Models larger than their budget: speed beside accelerate's disk_offload, traffic and memory."""

import argparse
import copy
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from timeit import Timer
from typing import Any

import torch
from torch import nn

import remotetensor as rt
from benchmarks.memory import in_new_process, resident_bytes
from benchmarks.models import SMOLLM
from benchmarks.suite import Row, Section, below_floor
from benchmarks.workloads import PROMPT, PROMPT_TOKENS
from remotetensor.backend.sizes import format_size
from remotetensor.cli.display import format_seconds
from remotetensor.cli.pretrained import import_transformers, load_pretrained
from remotetensor.cli.timing import median_seconds
from remotetensor.cli.workload import Inputs, Workload

BUDGET = 160 << 20
NEW_TOKENS = 16


def _generate(model: Any, inputs: Inputs) -> object:
    with torch.no_grad():
        options = {"do_sample": False, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return model.generate(**inputs, **options).tolist()


def _workload(model: nn.Module) -> Workload:
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer(PROMPT, return_tensors="pt", truncation=True, max_length=PROMPT_TOKENS)
    return Workload(model, dict(prompt), _generate)


def _disk_offloaded(model: nn.Module, folder: str) -> nn.Module:
    import accelerate

    offloaded: nn.Module = accelerate.disk_offload(model, folder, torch.device("cpu"))
    return offloaded


def _streamed_bytes(model: nn.Module) -> int:
    return sum(p.nbytes for p in model.parameters() if isinstance(p, rt.OffloadedWeight))


@dataclass(frozen=True)
class Speed:
    name: str = "SmolLM2-135M generate, cpu"

    def measure(self, seconds: float) -> Row:
        plain = _workload(load_pretrained(SMOLLM, torch.float32))
        with tempfile.TemporaryDirectory() as folder:
            peer = replace(plain, model=_disk_offloaded(copy.deepcopy(plain.model), folder))
            ours = replace(plain, model=copy.deepcopy(plain.model))
            rt.accelerate(ours.model, max_memory=BUDGET, offload_dir=folder)
            agrees = ours.run() == plain.run()
            times = median_seconds([Timer(side.run) for side in (plain, peer, ours)], seconds)
        cells = dict(
            zip(
                ("torch, in memory", "disk_offload", "Ours"),
                map(format_seconds, times),
                strict=True,
            )
        )
        speedup = times[1] / times[2]
        cells |= {"Over disk_offload": f"{speedup:.2f}x", "Tokens": "same" if agrees else "other"}
        return Row(cells, below_floor(speedup, 1.5), agrees)


def _run_alone(checkpoint: str, how: str) -> tuple[object, dict[str, str]]:
    transformers = import_transformers()
    rt.npu.configure(memory=BUDGET, precision="float32")
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    idle = resident_bytes("VmRSS")
    if "checkpoint" not in how:
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    with tempfile.TemporaryDirectory() as folder:
        source = checkpoint if "checkpoint" in how else None
        if how.startswith("npu"):
            rt.accelerate(model, "npu", checkpoint=source)
        elif how.startswith("cpu"):
            rt.accelerate(model, max_memory=BUDGET, offload_dir=folder, checkpoint=source)
        elif how == "disk_offload":
            _disk_offloaded(model, folder)
        with rt.profile() as profile:
            tokens = _workload(model).run()
        cells = {
            "Peak resident": format_size(resident_bytes("VmHWM")),
            "At the end": format_size(resident_bytes("VmRSS")),
            "Before loading": format_size(idle),
        }
    if streamed := _streamed_bytes(model):
        cells["Not resident"] = format_size(streamed)
    if profile.bytes_to_device:
        cells["Moved a pass"] = format_size(profile.bytes_to_device / NEW_TOKENS)
    return tokens, cells


@dataclass(frozen=True)
class Memory:
    name: str

    def measure(self, seconds: float) -> Row:
        plain = _workload(load_pretrained(SMOLLM, torch.float32))
        with tempfile.TemporaryDirectory() as folder:
            model: Any = plain.model
            model.save_pretrained(folder)
            tokens, cells = in_new_process(_run_alone, folder, self.name)
        agrees = tokens == plain.run()
        return Row(cells | {"Tokens": "same" if agrees else "other"}, agrees=agrees)


@dataclass(frozen=True)
class Scaling:
    name: str = "Linear layers of 4 MiB, a budget of 32 MiB"

    def measure(self, seconds: float) -> Row:
        multiples, x = (2, 5, 10, 20), torch.randn(8, 1024)
        models = [
            rt.accelerate(
                nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8 * multiple))),
                max_memory="32MiB",
            )
            for multiple in multiples
        ]
        with torch.no_grad():
            times = median_seconds([Timer(partial(model, x)) for model in models], seconds)
        return Row(
            {
                f"{multiple}x the budget": format_seconds(time)
                for multiple, time in zip(multiples, times, strict=True)
            }
        )


def sections(options: argparse.Namespace) -> list[Section]:
    setting = (
        f"SmolLM2-135M in float32 (513 MiB) adds {NEW_TOKENS} greedy tokens to a prompt of "
        f"{PROMPT_TOKENS}, in a budget or an NPU of 160 MiB. Files are in the system's page cache."
    )
    ways = [
        "torch",
        "disk_offload",
        "cpu, loaded first",
        "cpu, from the checkpoint",
        "npu, loaded first",
        "npu, from the checkpoint",
    ]
    return [
        Section("Offload speed", [Speed()], seconds=20, caption=setting),
        Section(
            "Offload memory",
            list(map(Memory, ways)),
            seconds=0,
            caption="The same, each way in a process of its own.",
        ),
        Section(
            "Offload scaling", [Scaling()], seconds=4, caption="One pass from disk to the CPU."
        ),
    ]
