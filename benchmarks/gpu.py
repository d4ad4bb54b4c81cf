"""Time the CUDA kernels and a BERT-sized model beside torch, on the current GPU."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from timeit import Timer
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import remotetensor as rt
from benchmarks.running import add_run_options, run_sections
from benchmarks.suite import Row, Section, below_floor, calls_cell, timing_cells
from remotetensor import backend
from remotetensor.cli.pretrained import import_transformers
from remotetensor.cli.timing import median_seconds
from remotetensor.cli.usage import Parser, UsageError, exit_status
from remotetensor.cli.workload import Workload, run_side_by_side
from remotetensor.testing.agreement import plain_tensors, relative_error
from remotetensor.testing.checks.case import dtype_name

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Even in a half type, an operand is several times the size of any L2 cache.
ELEMENTS = 1 << 27
CALLS_PER_GRAPH = 10
BANDWIDTH_FLOOR = 0.85

Shape = tuple[int, ...]


def replayer(call: Callable[[], object]) -> Timer:
    """Times the GPU alone: a graph of calls has no launch gaps, and waits once."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_GRAPH):
            call()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return Timer(replay)


def seconds_per_call(calls: list[Callable[[], object]], seconds: float) -> list[float]:
    return [each / CALLS_PER_GRAPH for each in median_seconds(list(map(replayer, calls)), seconds)]


@cache
def copy_bandwidth() -> float:
    """Bytes read and written per second."""
    source = torch.rand(2 * ELEMENTS, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / seconds_per_call([partial(target.copy_, source)], 0.5)[0]


@dataclass(frozen=True)
class KernelBenchmark:
    name: str
    function: Callable[..., Any]
    shapes: list[Shape]
    dtype: torch.dtype
    weights: str | None = None  # Quantizes our side's last operand.

    def measure(self, seconds: float) -> Row:
        plain = [torch.randn(shape, dtype=self.dtype, device="cuda") for shape in self.shapes]
        ours: list[Tensor] = list(map(rt.RemoteTensor.from_torch, plain))
        stored = list(ours)
        if self.weights:
            ours[-1] = quantized = rt.quantize(plain[-1], self.weights)
            plain[-1], stored[-1] = quantized.to_torch(), quantized.packed
        with rt.strict():
            result = self.function(*ours)
        # In a half type torch's cumsum rounds at every step, and ends several percent off.
        error = relative_error(result, self.function(*(x.float() for x in plain)))
        moved = sum(x.nbytes for x in plain_tensors([stored, result]))
        calls: list[Callable[[], object]] = [partial(self.function, *x) for x in (plain, ours)]
        torch_seconds, our_seconds = seconds_per_call(calls, seconds)
        share = moved / our_seconds / copy_bandwidth()
        shortfalls = [
            below_floor(torch_seconds / our_seconds, 1),
            f"under {BANDWIDTH_FLOOR:.0%}" if share < BANDWIDTH_FLOOR else "",
        ]
        return Row(
            timing_cells(torch_seconds, our_seconds) | {"Of copy bandwidth": f"{share:.0%}"},
            ", ".join(filter(None, shortfalls)),
            error < max(1e-4, 4 * torch.finfo(self.dtype).eps),
        )


def kernel_benchmarks(dtype: torch.dtype) -> Iterator[KernelBenchmark]:
    kernel = partial(KernelBenchmark, dtype=dtype)
    square = (ELEMENTS // 8192, 8192)
    for name in ("relu", "gelu", "silu", "sigmoid", "tanh", "exp", "sin", "sum"):
        yield kernel(name, getattr(F, name, None) or getattr(torch, name), [square])
    for name in ("add", "mul", "lt"):
        yield kernel(name, getattr(torch, name), [square, square])
    yield kernel("add a row", torch.add, [square, square[1:]])
    yield kernel("mul by a column", torch.mul, [square, (square[0], 1)])
    for name in ("sum", "amax", "argmax", "var", "cumsum"):
        for dim, lines in enumerate(("columns", "rows")):
            yield kernel(f"{name} of {lines}", partial(getattr(torch, name), dim=dim), [square])
    for length in (128, 768, 4096, 65536):
        rows = (ELEMENTS // length, length)
        yield kernel(f"softmax {length}", partial(F.softmax, dim=1), [rows])
        yield kernel(
            f"layer_norm {length}",
            lambda x, w, b: F.layer_norm(x, w.shape, w, b),
            [rows, rows[1:], rows[1:]],
        )
        yield kernel(f"rms_norm {length}", lambda x, w: F.rms_norm(x, w.shape, w), [rows, rows[1:]])
    for count in (1, 4):
        for weights in (None, "int8", "int4") if dtype == torch.bfloat16 else (None,):
            name = f"linear of {count} x {square[1]} {weights or ''}".strip()
            yield kernel(
                name, F.linear, [(count, square[1]), (2 * square[0], square[1])], weights=weights
            )


@dataclass(frozen=True)
class BertBenchmark:
    name: str
    batch: int
    dtype: torch.dtype

    def measure(self, seconds: float) -> Row:
        transformers = import_transformers()
        config = transformers.BertConfig()
        with torch.device("cuda"):
            model = transformers.BertModel(config).to(self.dtype).eval()
            inputs = {"input_ids": torch.randint(config.vocab_size, (self.batch, 128))}
        result = run_side_by_side(Workload(model, inputs), seconds, "cuda")
        cells = timing_cells(result.torch_seconds, result.our_seconds) | {
            "Error": f"{result.error:.0e}",
            **calls_cell(result.native, result.fallback),
        }
        floor = 0.95 if self.batch > 1 else None
        return Row(cells, below_floor(result.speedup, floor), result.agrees)


def sections() -> list[Section]:
    names = {dtype: dtype_name(dtype) for dtype in DTYPES}
    models = [
        BertBenchmark(f"{batch}x128 {names[dtype]}", batch, dtype)
        for dtype in DTYPES
        for batch in (32, 1)
    ]
    caption = "Replayed from a CUDA graph. Bandwidth counts each operand and result once."
    return [
        Section("BERT-base, random weights, eager", models, seconds=2),
        *(
            Section(f"Kernels in {names[d]}", list(kernel_benchmarks(d)), 0.15, caption)
            for d in DTYPES
        ),
    ]


def describe_bandwidth() -> dict[str, str]:
    return {"Copy bandwidth": f"{copy_bandwidth() / 1e9:.0f} GB/s, read plus written"}


def main() -> int:
    parser = Parser(prog="python -m benchmarks.gpu", description=__doc__)
    add_run_options(parser)
    options = parser.parse_args()
    if reason := backend.cuda.Cuda.available().reason:
        raise UsageError(f"these benchmarks need a GPU, but {reason}")
    return run_sections(sections(), describe_bandwidth, options)


if __name__ == "__main__":
    sys.exit(exit_status(main))
