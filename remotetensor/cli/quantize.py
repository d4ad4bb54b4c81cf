"""Write a Hugging Face model to a folder with quantized weights, and report its size and error."""

import argparse
import gc
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import remotetensor as rt
from remotetensor.backend.sizes import parse_size
from remotetensor.cli import companions, output_folder, quality, texts
from remotetensor.cli.display import make_console, print_facts, some_of
from remotetensor.cli.pretrained import open_whole
from remotetensor.cli.usage import UsageError, first_line
from remotetensor.cli.workload import dtype_of, stored_formats, weight_bytes
from remotetensor.cli.workload_options import DTYPES
from remotetensor.testing.checks.case import dtype_name
from remotetensor.weights.quantized.formats import FAMILIES

_STEPS = ["Opening", "Quantizing", "Writing", "Measuring the error"]
_Loaded = tuple[Any, list[str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a Hugging Face name or folder, or a GGUF file"
    )
    parser.add_argument("out", metavar="OUT", help="the folder to write, for rt.from_pretrained")
    parser.add_argument("--weights", choices=FAMILIES, default="int8", help="(default: int8)")
    parser.add_argument(
        "--calibration", metavar="FILE", help="UTF-8 text to fit the rounding to, for a text model"
    )
    parser.add_argument(
        "--dtype", choices=DTYPES, help="the type of activations (default: the checkpoint's)"
    )
    parser.add_argument(
        "--max-memory", metavar="SIZE", help="stream the quantized weights past this, such as 2GiB"
    )


def run(options: argparse.Namespace) -> int:
    try:
        budget = options.max_memory and parse_size(options.max_memory, "--max-memory")
    except ValueError as error:
        raise UsageError(str(error)) from error
    text = None if options.calibration is None else texts.read(options.calibration)
    out, dtype = Path(options.out), getattr(torch, options.dtype) if options.dtype else "auto"
    output_folder.require_writable(out)

    def load(**more: Any) -> _Loaded:
        return open_whole(options.model, needs_head=True, dtype=dtype, **more)

    _announce("Opening")
    least, (original, left_out) = _within_least_budget(load)
    facts = {"Model": f"{options.model} ({type(original).__name__})"}
    with tempfile.TemporaryDirectory() as folder:
        extras = companions.gather(options.model, Path(folder, "companions"))
        output_folder.require_harmless(out, options.model, extras)
        examples = None if text is None else texts.calibration(original, extras.tokenizer, text)
        before, stored = weight_bytes(original), stored_formats(original)
        before_as = ", ".join(stored) or dtype_name(dtype_of(original))
        del original
        gc.collect()

        _announce("Quantizing")
        try:
            model, _ = load(weights=options.weights, calibration=examples, max_memory=budget)
        except rt.BudgetError as error:
            raise UsageError(f"{first_line(error)}. Raise --max-memory.") from error
        if not stored_formats(model):
            raise UsageError(f"{options.model!r} has no linear layer or embedding to quantize.")

        _announce("Writing")
        try:
            rt.save_pretrained(model, out, extras)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot write {options.out!r}: {first_line(error)}.") from error

    after = weight_bytes(model)
    facts |= {
        "Folder": f"{out}, with {some_of(extras.names) or 'no tokenizer or processor'}",
        "Weights": _shares(model),
        "Size": f"{after / 1e6:.1f} MB, from {before / 1e6:.1f} MB as {before_as} "
        f"({before / after:.2f}x smaller)",
    }
    if examples:
        count = sum(example["input_ids"].numel() for example in examples)
        facts["Calibration"] = f"{count} tokens of {options.calibration}"
    if left_out:
        facts["Left out"] = f"{some_of(left_out)}: its class does not use them"

    _announce("Measuring the error")
    print_facts(facts | quality.compare(model, load(max_memory=least)[0], extras.tokenizer))
    return 0


def _within_least_budget(load: Callable[..., _Loaded]) -> tuple[int, _Loaded]:
    """That budget, and the model. What it needs is known only once it has been built."""
    budget = 1
    while True:
        try:
            return budget, load(max_memory=budget)
        except rt.BudgetError as error:
            if error.needed <= budget:
                raise UsageError(f"too little memory is free: {first_line(error)}.") from error
            budget = error.needed


def _announce(step: str) -> None:
    """Within a step that takes long, the library shows a bar."""
    make_console(stderr=True).print(f"[{_STEPS.index(step) + 1}/{len(_STEPS)}] {step}")


def _shares(model: torch.nn.Module) -> str:
    counts: dict[str, int] = {}
    for weight in model.parameters():
        kind = getattr(weight, "format", None) or dtype_name(weight.dtype)
        counts[kind] = counts.get(kind, 0) + weight.numel()
    ranked, total = sorted(counts.items(), key=lambda item: -item[1]), sum(counts.values())
    return ", ".join(f"{count / total:.1%} {kind}" for kind, count in ranked)
