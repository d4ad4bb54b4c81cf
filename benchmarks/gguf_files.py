"""llama.cpp's files on our kernels, beside our own formats and transformers' loader."""

import argparse
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from timeit import Timer

import torch
import torch.nn.functional as F

import remotetensor as rt
from benchmarks.models import SMOLLM
from benchmarks.peers.gguf_file import exported
from benchmarks.peers.ours import continuation
from benchmarks.quantization import MATMUL_TOLERANCE, cold_copies, linear_timer
from benchmarks.suite import Row, Section
from benchmarks.workloads import NEW_TOKENS, PROMPT_TOKENS, story_tokens
from remotetensor.backend import host
from remotetensor.cli.display import format_seconds
from remotetensor.cli.pretrained import import_transformers
from remotetensor.cli.timing import median_seconds
from remotetensor.cli.workload import weight_bytes
from remotetensor.testing.agreement import relative_error
from remotetensor.weights.quantized import packing
from remotetensor.weights.quantized.formats import FORMATS

READ_TOKENS = 512
LOGITS_TOLERANCE = 5e-2  # Rounding the activations accounts for about 1.3e-2.


@dataclass(frozen=True)
class Loading:
    name: str  # llama.cpp's, of the mixture of types.
    exports: Path

    def measure(self, seconds: float) -> Row:
        file = exported(SMOLLM, self.name, self.exports)
        loaders = import_transformers().AutoModelForCausalLM.from_pretrained, rt.from_pretrained
        loads = [partial(load, file.parent, gguf_file=file.name) for load in loaders]
        prompt = story_tokens(SMOLLM, 64)
        expanded, model = (load() for load in loads)
        with torch.inference_mode():
            error = relative_error(model(prompt).logits, expanded(prompt).logits)
        theirs, own = median_seconds([Timer(load) for load in loads], seconds)
        cells = {
            "transformers": format_seconds(theirs),
            "Ours": format_seconds(own),
            "Speed-up": f"{theirs / own:.2f}x",
            "Weights": " against ".join(f"{weight_bytes(x) >> 20} MiB" for x in (model, expanded)),
            "Error of the logits": f"{error:.1%}",
        }
        return Row(cells, "", error < LOGITS_TOLERANCE)


@dataclass(frozen=True)
class Generation:
    mixture: str
    weights: str
    exports: Path

    @property
    def name(self) -> str:
        return f"{self.mixture} beside {self.weights}"

    def measure(self, seconds: float) -> Row:
        models = [
            rt.from_pretrained(exported(SMOLLM, self.mixture, self.exports), compile=True),
            rt.from_pretrained(SMOLLM, dtype=torch.float32, weights=self.weights, compile=True),
        ]
        cells = {"Weights": " against ".join(f"{weight_bytes(x) >> 20} MiB" for x in models)}
        for title, length, new, counted in (
            ("Prompt", READ_TOKENS, 1, READ_TOKENS),
            ("Decoding", PROMPT_TOKENS, NEW_TOKENS, NEW_TOKENS),
        ):
            runs = [partial(continuation, x, story_tokens(SMOLLM, length), new) for x in models]
            for run in 2 * runs:  # A step that is called only once is not captured.
                run()
            stored, own = median_seconds([Timer(run) for run in runs], seconds / 2)
            cells[title] = f"{counted / stored:.0f} against {counted / own:.0f}"
            cells[f"{title} ratio"] = f"{own / stored:.2f}x"
        is_captured = all(rt.explain(model).replays for model in models)
        return Row(cells, "" if is_captured else "not captured")


@dataclass(frozen=True)
class Matmul:
    name: str  # ggml's type.
    format: str  # Ours, which holds it.

    def measure(self, seconds: float) -> Row:
        format, shape = FORMATS[self.format], (4096, 4096)
        own = rt.quantize(torch.randn(shape), format.family)
        _, codes, scales, offsets = own.blocks()
        if format.offsets != "none" and (offsets is None or format.offsets == "zero_points"):
            offsets = torch.full_like(scales, 8 * (format.bits == 4))
        offsets = None if offsets is None else offsets.to(format.factors)
        packed = packing.pack(packing.Blocks(format, codes, scales.to(format.factors), offsets))
        stored = rt.QuantizedWeight.of_packed(packed, format.name, shape, own.dtype, False, host())
        copies, errors = [cold_copies(stored), cold_copies(own)], []
        cells = {"Beside": format.family, "Size": f"{packed.nbytes / own.packed.nbytes:.2f}x"}
        for title, rows in (("1 row", 1), ("128 rows", 128)):
            x = torch.randn(rows, shape[1])
            with rt.strict():
                errors.append(relative_error(F.linear(x, stored), F.linear(x, stored.to_torch())))
            taken, usual = median_seconds([linear_timer(x, each) for each in copies], seconds / 2)
            cells[title] = f"{usual / taken:.2f}x"
        return Row(cells, "", max(errors) < MATMUL_TOLERANCE)


def sections(options: argparse.Namespace) -> list[Section]:
    pairs = [("Q4_0", "int4"), ("Q4_K_M", "int8"), ("Q8_0", "int8")]
    formats = {"Q4_0": "int4_f16_zero", "Q4_1": "int4_f16", "Q4_K": "int4_f32"}
    formats |= {"Q5_K": "int8_f32", "Q8_0": "int8_f16"}
    return [
        Section(
            "Loading SmolLM2-135M from GGUF",
            [Loading(mixture, options.exports) for mixture, _ in pairs],
            seconds=10,
            caption="The files hold no vocabulary, which only transformers would read.",
        ),
        Section(
            "Generating from GGUF",
            [Generation(*pair, options.exports) for pair in pairs],
            seconds=16,
            caption=f"Tokens a second of SmolLM2-135M after compile=True, reading {READ_TOKENS} "
            f"and adding {NEW_TOKENS}. Its 576 columns are no whole Q4_K blocks, so its Q4_K_M is "
            "mostly Q5_0, which runs as int8.",
        ),
        Section(
            "GGUF types in a 4096x4096 matmul",
            [Matmul(*item) for item in formats.items()],
            seconds=3,
            caption="Speed over that of our own format of as many bits, on weights from memory.",
        ),
    ]
