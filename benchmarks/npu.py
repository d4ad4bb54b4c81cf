"""Whole models on the simulated NPU: how faithful the run is, and what simulating costs."""

import argparse
import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import remotetensor as rt
from benchmarks.models import GPT2, RESNET, SMOLLM
from benchmarks.suite import Row, Section
from benchmarks.workloads import MINILM, agreeing_tokens, generation, pretrained
from remotetensor.cli.display import format_seconds
from remotetensor.cli.workload import Workload, run_side_by_side
from remotetensor.testing.agreement import plain_tensors, relative_error

MOST_SLOWDOWN = 3


def _scored_generation(name: str) -> Workload:
    workload = generation(name)
    model: Any = workload.model
    model.generation_config.update(output_logits=True, return_dict_in_generate=True)
    return replace(workload, error=_error_until_tokens_part)


def _error_until_tokens_part(actual: Any, expected: Any) -> float:
    """The worst step's error in log-probabilities, up to the first token that differs.

    Half precision can turn a near tie, after which the two sides score different texts.
    """
    steps = agreeing_tokens(actual.sequences.cpu(), expected.sequences) + 1
    ours, theirs = (
        [logits.log_softmax(-1) for logits in plain_tensors(side.logits[:steps])]
        for side in (actual, expected)
    )
    return relative_error(ours, theirs)


@dataclass(frozen=True)
class NpuBenchmark:
    name: str
    build: Callable[[], Workload]

    def measure(self, seconds: float) -> Row:
        workload = self.build()
        result = run_side_by_side(workload, seconds, "npu")
        slowdown = result.our_seconds / result.torch_seconds
        cells = {"Wall time over torch's": f"{slowdown:.2f}x", "Error": f"{result.error:.0e}"}

        ours = replace(workload, model=rt.accelerate(copy.deepcopy(workload.model), "npu"))
        for preset in rt.npu.PRESETS:
            with rt.npu.configure(preset), rt.profile() as profile:
                ours.run()
            share = profile.multiply_adds / (profile.multiply_adds + profile.host_multiply_adds)
            cells["Native multiply-adds"] = f"{share:.1%}"
            cells[f"Simulated: {preset}"] = format_seconds(profile.simulated_seconds)
        return Row(
            cells, f"over {MOST_SLOWDOWN}x" if slowdown > MOST_SLOWDOWN else "", result.agrees
        )


def sections(options: argparse.Namespace) -> list[Section]:
    benchmarks = [
        NpuBenchmark("all-MiniLM-L6-v2 1x16", partial(pretrained, MINILM, 1, 16)),
        NpuBenchmark("all-MiniLM-L6-v2 16x64", partial(pretrained, MINILM, 16, 64)),
        NpuBenchmark("resnet-50", partial(pretrained, RESNET)),
        NpuBenchmark("gpt2 1x128", partial(pretrained, GPT2, 1, 128)),
        NpuBenchmark("SmolLM2-135M 1x128", partial(pretrained, SMOLLM, 1, 128)),
        NpuBenchmark("gpt2 generate", partial(_scored_generation, GPT2)),
        NpuBenchmark("SmolLM2-135M generate", partial(_scored_generation, SMOLLM)),
    ]
    caption = (
        "float32 models with half-precision matmuls. Wall time is measured, and is the cost of "
        "simulating. The simulated times are for these calls one by one, not for a compiled graph, "
        "and no hardware has validated them."
    )
    return [Section("The simulated NPU", benchmarks, seconds=4, caption=caption)]
