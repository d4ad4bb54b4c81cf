"""The options that choose a model, its inputs and its device."""

import argparse

import torch

from remotetensor import backend
from remotetensor._torch.tensors import tree_leaves
from remotetensor.cli import builtin_model, user_model
from remotetensor.cli.display import make_console
from remotetensor.cli.example_inputs import DEFAULT_LENGTH, example_inputs
from remotetensor.cli.pretrained import open_whole
from remotetensor.cli.usage import UsageError, first_line, positive_int
from remotetensor.cli.workload import Workload, stored_formats
from remotetensor.weights.quantized.formats import FAMILIES

DTYPES = ["float32", "bfloat16", "float16"]
_MOST_SHAPES = 4


def add_arguments(parser: argparse.ArgumentParser, default_device: str) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a Hugging Face name or folder, or FILE.py:FUNCTION, which returns a model and its "
        "inputs (default: a built-in encoder that needs no download)",
    )
    parser.add_argument("--batch", type=positive_int, help="inputs per call (default: 1)")
    parser.add_argument(
        "--length",
        type=positive_int,
        help=f"tokens or audio frames per input (default: {DEFAULT_LENGTH}, or the model's limit)",
    )
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        help="the type of weights and activations (default: float32, or your function's own)",
    )
    parser.add_argument(
        "--weights", choices=FAMILIES, help="quantize the accelerated model's weights"
    )
    parser.add_argument(
        "--device",
        default=default_device,
        help=f"a device that `info` lists (default: {default_device})",
    )


def chosen_device(options: argparse.Namespace) -> backend.Device:
    try:
        return backend.get_device(options.device)
    except ValueError as error:
        raise UsageError(str(error)) from error


def load_workload(options: argparse.Namespace) -> Workload:
    """Also runs it once in plain torch, so that a failure there is not taken for one of ours."""
    torch.manual_seed(0)
    dtype, batch = getattr(torch, options.dtype or "float32"), options.batch or 1
    if options.model is not None and user_model.names_a_function(options.model):
        if options.batch or options.length:
            raise UsageError(
                f"--batch and --length are for made-up inputs, and {options.model} gives its own."
            )
        return user_model.user_workload(options.model, dtype if options.dtype else None)
    try:
        with make_console(stderr=True).status("Loading the model"):
            if options.model is None:
                length = options.length or DEFAULT_LENGTH
                workload = builtin_model.builtin_workload(batch, length, dtype)
            else:
                model, _ = open_whole(options.model, dtype=dtype)
                workload = Workload.of(model, example_inputs(model, batch, options.length))
            workload.run()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"plain torch cannot run this model on made-up inputs ({first_line(error)}). Try "
            "another --batch, --length or --dtype, or give your own inputs with FILE.py:FUNCTION."
        ) from error
    return workload


def describe(options: argparse.Namespace, workload: Workload) -> dict[str, str]:
    shapes = (f"{name} {_shapes(x)}" for name, x in workload.inputs.items())
    named = f"{options.model} ({type(workload.model).__name__})"
    facts = {
        "Model": builtin_model.DESCRIPTION if options.model is None else named,
        "Inputs": ", ".join(shapes) or "none",
    }
    if workload.quantized is not None:
        formats = ", ".join(stored_formats(workload.quantized))
        facts["Weights"] = f"already quantized ({formats}); torch runs their dequantized floats"
    return facts


def _shapes(value: object) -> str:
    def shape(x: object) -> str:
        if isinstance(x, torch.Tensor):
            return "x".join(map(str, x.shape)) or "scalar"
        return repr(x) if isinstance(x, int | float | None) else type(x).__name__

    shapes = list(map(shape, tree_leaves(value)))
    shown = [*shapes[:_MOST_SHAPES], "..."] if len(shapes) > _MOST_SHAPES else shapes
    return shown[0] if len(shown) == 1 else f"({' '.join(shown)})"
