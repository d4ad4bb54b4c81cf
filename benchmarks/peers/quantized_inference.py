"""One model in int8: eager, captured and frozen, beside ONNX Runtime's and our own float32."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import remotetensor as rt
from benchmarks.peers import onnx_runtime
from benchmarks.peers.inference import HiddenState, Inference
from benchmarks.peers.turns import median_seconds_apart
from benchmarks.suite import Row, below_floor
from benchmarks.workloads import with_natural_inputs
from remotetensor.cli.display import format_seconds

GRAPH_FLOOR, EAGER_FLOOR, LEAST_COSINE = 1.0, 1.1, 0.999
PEER, FLOATS = "ONNX Runtime", "Eager float32"


@dataclass(frozen=True)
class Int8Inference(Inference):
    has_floors: bool = field(default=True, kw_only=True)

    def measure(self, seconds: float) -> Row:
        workload = with_natural_inputs(self.model, self.batch, self.length)
        model = HiddenState(workload.model, list(workload.inputs)).eval()
        inputs = tuple(workload.inputs.values())
        floats = self.exported(model, workload.inputs)
        if not (file := floats.with_suffix(".int8.onnx")).exists():
            onnx_runtime.quantize(floats, file)

        def ours(**options: Any) -> Callable[[], Any]:
            return partial(rt.accelerate(copy.deepcopy(model), **options), *inputs)

        quantized = {
            "Eager": ours(weights="int8"),
            "compile": ours(weights="int8", compile=True),
            "freeze": ours(weights="int8", compile=True, freeze=True),
        }
        runs = {PEER: onnx_runtime.session(file, workload.inputs), FLOATS: ours(), **quantized}
        with torch.inference_mode():
            expected = model(*inputs)
            for run in 2 * list(quantized.values()):
                run()
            cosines = {name: _mean_cosine(run(), expected) for name, run in runs.items()}
            times = median_seconds_apart(runs, seconds)

        ratios = {
            "Eager over float32": (times[FLOATS] / times["Eager"], EAGER_FLOOR),
            "compile over the peer": (times[PEER] / times["compile"], GRAPH_FLOOR),
            "freeze over the peer": (times[PEER] / times["freeze"], GRAPH_FLOOR),
        }
        cosine = min(cosines[name] for name in quantized)
        cells = {name: format_seconds(time) for name, time in times.items()}
        cells |= {name: f"{ratio:.2f}x" for name, (ratio, _) in ratios.items()}
        cells |= {"Peer's cosine": f"{cosines[PEER]:.5f}", "Our cosine": f"{cosine:.5f}"}
        flags = [below_floor(*pair) for pair in ratios.values() if self.has_floors]
        flags.append("" if cosine >= LEAST_COSINE else f"cosine under {LEAST_COSINE}")
        return Row(cells, ", ".join(dict.fromkeys(filter(None, flags))))


def _mean_cosine(hidden: Any, expected: torch.Tensor) -> float:
    return float(F.cosine_similarity(torch.as_tensor(hidden), expected, dim=-1).mean())
