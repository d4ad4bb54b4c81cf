"""One float32 model in torch, ONNX Runtime, OpenVINO, and captured with and without `freeze`."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import remotetensor as rt
from benchmarks.peers import onnx_runtime
from benchmarks.peers.turns import import_peer, median_seconds_apart
from benchmarks.suite import Row, below_floor
from benchmarks.workloads import pretrained
from remotetensor.cli.display import format_seconds
from remotetensor.cli.workload import Inputs
from remotetensor.testing.agreement import relative_error

FLOORS = {"compile": 1.0, "freeze": 1.15}
TOLERANCE = 2e-4


class HiddenState(torch.nn.Module):
    """Every runtime gets this same model, with positional inputs and one output."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


@dataclass(frozen=True)
class Inference:
    name: str
    model: str
    batch: int = 1
    length: int | None = None
    exports: Path = field(kw_only=True)

    def exported(self, model: torch.nn.Module, inputs: Inputs) -> Path:
        size = f"-{self.batch}x{self.length}" if self.length else ""
        file = self.exports / f"{Path(self.model).name}{size}.onnx"
        if not file.exists():
            onnx_runtime.export(model, inputs, file)
        return file

    def measure(self, seconds: float) -> Row:
        workload = pretrained(self.model, self.batch, self.length)
        model = HiddenState(workload.model, list(workload.inputs)).eval()
        inputs = tuple(workload.inputs.values())
        file = self.exported(model, workload.inputs)

        captured = rt.accelerate(copy.deepcopy(model), compile=True)
        frozen = rt.accelerate(copy.deepcopy(model), compile=True, freeze=True)
        runs: dict[str, Callable[[], Any]] = {
            "torch": lambda: model(*inputs),
            "ONNX Runtime": onnx_runtime.session(file, workload.inputs),
            "OpenVINO": _openvino(file, workload.inputs),
            "compile": functools.partial(captured, *inputs),
            "freeze": functools.partial(frozen, *inputs),
        }
        with torch.inference_mode():
            expected = model(*inputs)
            for _ in range(2):
                captured(*inputs), frozen(*inputs)
            errors = {
                name: relative_error(torch.as_tensor(run()), expected) for name, run in runs.items()
            }
            times = median_seconds_apart(runs, seconds)
        peer = min(times["ONNX Runtime"], times["OpenVINO"])
        cells = {name: format_seconds(time) for name, time in times.items()}
        cells |= {f"{way} over the faster peer": f"{peer / times[way]:.2f}x" for way in FLOORS}
        cells["Error"] = f"{max(errors[way] for way in FLOORS):.0e}"
        missed = (below_floor(peer / times[way], floor) for way, floor in FLOORS.items())
        return Row(cells, ", ".join(filter(None, missed)), max(errors.values()) < TOLERANCE)


def _openvino(file: Path, inputs: Inputs) -> Callable[[], Any]:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    compiled = import_peer("openvino").Core().compile_model(file, "CPU", settings)
    request = compiled.create_infer_request()
    feed = {given.any_name: inputs[given.any_name].numpy() for given in compiled.inputs}
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]
