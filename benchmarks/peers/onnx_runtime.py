"""Exports a model to ONNX, and quantizes and runs it with ONNX Runtime."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers.turns import import_peer
from remotetensor.cli.workload import Inputs


def export(model: torch.nn.Module, inputs: Inputs, file: Path) -> None:
    import_peer("onnx")
    file.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # The tracer's, about shapes that become constants.
        torch.onnx.export(
            model, tuple(inputs.values()), file, input_names=list(inputs), dynamo=False
        )


def quantize(floats: Path, file: Path) -> None:
    """Dynamic int8 on the matmuls. Without `reduce_range`, its sums saturate on AVX2."""
    quantization = import_peer("onnxruntime.quantization")
    quantization.quantize_dynamic(
        floats, file, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True
    )


def session(file: Path, inputs: Inputs) -> Callable[[], Any]:
    runtime = import_peer("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    opened = runtime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    feed = {given.name: inputs[given.name].numpy() for given in opened.get_inputs()}
    return lambda: opened.run(None, feed)[0]
