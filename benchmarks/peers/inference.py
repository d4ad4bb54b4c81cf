"""One float32 model in torch, ONNX Runtime, OpenVINO, and captured with and without `freeze`."""

import copy
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import remotetensor as rt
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

    def measure(self, seconds: float) -> Row:
        workload = pretrained(self.model, self.batch, self.length)
        model = HiddenState(workload.model, list(workload.inputs)).eval()
        inputs = tuple(workload.inputs.values())
        file = self.exports / f"{self.name.replace(' ', '-')}.onnx"
        if not file.exists():
            _export(model, workload.inputs, file)

        captured = rt.accelerate(copy.deepcopy(model), compile=True)
        frozen = rt.accelerate(copy.deepcopy(model), compile=True, freeze=True)
        runs: dict[str, Callable[[], Any]] = {
            "torch": lambda: model(*inputs),
            "ONNX Runtime": _onnx_runtime(file, workload.inputs),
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


def _export(model: torch.nn.Module, inputs: Inputs, file: Path) -> None:
    import_peer("onnx")
    file.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # The tracer's, about shapes that become constants.
        torch.onnx.export(
            model, tuple(inputs.values()), file, input_names=list(inputs), dynamo=False
        )


def _onnx_runtime(file: Path, inputs: Inputs) -> Callable[[], Any]:
    runtime = import_peer("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    feed = {given.name: inputs[given.name].numpy() for given in session.get_inputs()}
    return lambda: session.run(None, feed)[0]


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
