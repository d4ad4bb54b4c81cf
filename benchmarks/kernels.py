"""Single kernels at the shapes of real models, each against the limit that binds it."""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

import remotetensor as rt
from benchmarks import ceilings
from benchmarks.flops import count_flops
from benchmarks.statements import Operands, evaluate, fallback_row, measure_statement
from benchmarks.suite import Row, Section, below_floor, timing_cells
from remotetensor.testing.agreement import plain_tensors

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Kernel:
    name: str
    statement: str
    # A shape stands for normally distributed values.
    operands: dict[str, Shape | Callable[[], torch.Tensor]]
    dtype: torch.dtype = torch.float32
    cold: str | None = None  # The operand that comes from memory on every call.
    needed_flops: float = 1.0  # The share of the counted FLOPs that no mask discards.
    bytes_read: int | None = None  # By default, all of every operand.

    def measure(self, seconds: float) -> Row:
        tensors = {
            name: source() if callable(source) else torch.randn(source).to(self.dtype)
            for name, source in self.operands.items()
        }
        try:
            result = measure_statement(
                self.statement, self._with_copies(tensors, ceilings.cold_bytes()), seconds
            )
        except rt.FallbackError as error:
            return fallback_row(error)
        fastest, limit = self._ceiling(tensors)
        cells = timing_cells(result.torch_seconds, result.our_seconds) | {
            "Ceiling": limit,
            "torch's share": f"{fastest / result.torch_seconds:.0%}",
            "Our share": f"{fastest / result.our_seconds:.0%}",
            "Error": f"{result.error:.0e}",
        }
        speedup = result.torch_seconds / result.our_seconds
        return Row(cells, below_floor(speedup, 1.0), result.agrees)

    def _with_copies(self, tensors: dict[str, torch.Tensor], nbytes: int) -> Operands:
        return {
            name: [x] * math.ceil(nbytes / x.nbytes) if name == self.cold else x
            for name, x in tensors.items()
        }

    def _ceiling(self, tensors: dict[str, torch.Tensor]) -> tuple[float, str]:
        """The least time that arithmetic and memory allow, and which of them sets it."""
        # Counting runs the kernel, which torch does far sooner in float32 than in a half type.
        widened = {name: x.float() if x.dtype == self.dtype else x for name, x in tensors.items()}
        operands = self._with_copies(widened, nbytes=1)
        flops = self.needed_flops * count_flops(lambda: evaluate(self.statement, operands))
        if self.cold:
            memory_seconds = tensors[self.cold].nbytes / ceilings.read_rate(ceilings.cold_bytes())
        else:
            nbytes = self.bytes_read or sum(x.nbytes for x in tensors.values())
            nbytes += sum(x.nbytes for x in plain_tensors(evaluate(self.statement, operands)))
            memory_seconds = nbytes / ceilings.read_rate(nbytes)
        return max((flops / ceilings.fma_rate(), "FMA"), (memory_seconds, "bandwidth"))


def _linear_layers(inputs: int = 768, outputs: int = 1536) -> Iterator[Kernel]:
    orientations = {
        f"[{outputs}, {inputs}]": ("F.linear(x, next(w), b)", (outputs, inputs)),
        f"[{inputs}, {outputs}]": ("torch.addmm(b, x, next(w))", (inputs, outputs)),
    }
    for dtype in ("float32", "bfloat16", "float16"):
        for layout, (statement, weight) in orientations.items():
            for rows in (1, 4, 16, 128, 1024):
                yield Kernel(
                    f"{dtype} {rows}x{inputs}, weight {layout}",
                    statement,
                    {"x": (rows, inputs), "w": weight, "b": (outputs,)},
                    getattr(torch, dtype),
                    cold="w",
                )


def _convolution(name: str, x: Shape, outputs: int, size: int, **settings: int) -> Kernel:
    dimensions = len(x) - 2
    weight = (outputs, x[1] // settings.get("groups", 1), *[size] * dimensions)
    arguments = "".join(f", {key}={value}" for key, value in settings.items())
    statement = f"F.conv{dimensions}d(x, w, b{arguments})"
    return Kernel(
        f"{name}, {_label(x)} to {outputs}", statement, {"x": x, "w": weight, "b": (outputs,)}
    )


def _attention(name: str, query: Shape, key: Shape, *, causal: bool = False) -> Kernel:
    grouped = query[1] != key[1]
    return Kernel(
        f"{name}, {_label(query)} on {_label(key)}",
        f"F.scaled_dot_product_attention(q, k, v, is_causal={causal}, enable_gqa={grouped})",
        {"q": query, "k": key, "v": key},
        needed_flops=0.5 if causal else 1.0,
    )


def _unary(name: str, statement: str, x: Shape) -> Kernel:
    return Kernel(f"{name} {_label(x)}", statement, {"x": x})


def _label(shape: Shape) -> str:
    return "x".join(map(str, shape))


BATCHED_MATMULS = [
    Kernel("12 of 128x64 by its transpose", "a @ b.mT", {"a": (12, 128, 64), "b": (12, 128, 64)}),
    Kernel("12 of 128x128 by 128x64", "a @ b", {"a": (12, 128, 128), "b": (12, 128, 64)}),
    Kernel("192 of 64x64 by 64x32", "a @ b", {"a": (192, 64, 64), "b": (192, 64, 32)}),
    Kernel("4 of 512x512 by 512x512", "a @ b", {"a": (4, 512, 512), "b": (4, 512, 512)}),
]

CONVOLUTIONS = [
    _convolution("3x3", (1, 64, 56, 56), 64, 3, padding=1),
    _convolution("3x3", (1, 256, 14, 14), 256, 3, padding=1),
    _convolution("3x3", (1, 512, 7, 7), 512, 3, padding=1),
    _convolution("1x1", (1, 64, 56, 56), 256, 1),
    _convolution("1x1", (1, 2048, 7, 7), 512, 1),
    _convolution("3x3 stride 2", (1, 128, 56, 56), 128, 3, stride=2, padding=1),
    _convolution("1x1 stride 2", (1, 512, 28, 28), 1024, 1, stride=2),
    _convolution("7x7 stem", (1, 3, 224, 224), 64, 7, stride=2, padding=3),
    _convolution("16x16 patches", (1, 3, 224, 224), 768, 16, stride=16),
    _convolution("3x3 depthwise", (1, 144, 56, 56), 144, 3, padding=1, groups=144),
    _convolution("3x3 depthwise stride 2", (1, 96, 112, 112), 96, 3, stride=2, groups=96),
    _convolution("7x7 depthwise", (1, 384, 14, 14), 384, 7, padding=3, groups=384),
    _convolution("3x3 in 32 groups", (1, 256, 28, 28), 256, 3, padding=1, groups=32),
    _convolution("conv1d 3", (1, 80, 3000), 384, 3, padding=1),
    _convolution("conv1d 3 stride 2", (1, 512, 1600), 512, 3, stride=2),
]

ATTENTION = [
    _attention("encoder", (1, 12, 128, 64), (1, 12, 128, 64)),
    _attention("encoder", (16, 12, 64, 32), (16, 12, 64, 32)),
    _attention("encoder", (1, 6, 1500, 64), (1, 6, 1500, 64)),
    _attention("causal", (1, 12, 512, 64), (1, 12, 512, 64), causal=True),
    _attention("single query", (1, 9, 1, 64), (1, 3, 80, 64)),
    _attention("single query", (1, 12, 1, 64), (1, 12, 1024, 64)),
]

NORMS = [
    Kernel(
        "layer_norm 1024x768",
        "F.layer_norm(x, (768,), w, b)",
        {"x": (1024, 768), "w": (768,), "b": (768,)},
    ),
    Kernel("rms_norm 1024x768", "F.rms_norm(x, (768,), w)", {"x": (1024, 768), "w": (768,)}),
    Kernel(
        "batch_norm 1x256x56x56",
        "F.batch_norm(x, mean, variance, w, b)",
        {"x": (1, 256, 56, 56), "mean": (256,), "w": (256,), "b": (256,)}
        | {"variance": lambda: torch.rand(256) + 0.5},
    ),
    _unary("softmax", "x.softmax(-1)", (12, 128, 128)),
    _unary("log_softmax", "x.log_softmax(-1)", (16, 49152)),
]

ACTIVATIONS = [
    *(_unary(name, f"F.{name}(x)", (128, 3072)) for name in ("relu", "gelu", "silu", "sigmoid")),
    _unary("gelu (tanh)", "F.gelu(x, approximate='tanh')", (128, 3072)),
]

POOLING_AND_EMBEDDING = [
    _unary("max_pool2d 3x3 stride 2", "F.max_pool2d(x, 3, 2, 1)", (1, 64, 112, 112)),
    _unary("avg_pool2d 2x2", "F.avg_pool2d(x, 2)", (1, 256, 56, 56)),
    _unary("adaptive_avg_pool2d to 1x1", "F.adaptive_avg_pool2d(x, 1)", (1, 2048, 7, 7)),
    Kernel(
        "embedding 1024 of 30522x768",
        "F.embedding(ids, table)",
        {"ids": lambda: torch.randint(30522, (1024,)), "table": (30522, 768)},
        bytes_read=1024 * 768 * 4,
    ),
]


def sections(options: argparse.Namespace) -> list[Section]:
    cold = (
        "Weights are cold: each call takes the next of more copies than the caches hold. "
        "The FMA ceiling is float32's in every row, so half-precision instructions can exceed it."
    )
    warm = (
        "From here on operands are warm. The bandwidth ceiling is the time to read a buffer as "
        "large as the operands and the result."
    )
    return [
        Section("Linear", list(_linear_layers()), seconds=1, caption=cold),
        Section("Batched matmul", BATCHED_MATMULS, seconds=1, caption=warm),
        Section("Convolution", CONVOLUTIONS, seconds=1),
        Section("Attention", ATTENTION, seconds=1),
        Section("Norms and softmax", NORMS, seconds=0.5),
        Section("Activations", ACTIVATIONS, seconds=0.5),
        Section("Pooling and embedding", POOLING_AND_EMBEDDING, seconds=0.5),
    ]
