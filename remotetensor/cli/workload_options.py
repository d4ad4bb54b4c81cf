"""The options that choose a model, its inputs and its device."""

import argparse

import torch

from remotetensor import backend
from remotetensor.cli import builtin_model
from remotetensor.cli.display import make_console
from remotetensor.cli.example_inputs import DEFAULT_LENGTH, example_inputs
from remotetensor.cli.pretrained import load_pretrained
from remotetensor.cli.usage import UsageError, first_line, positive_int
from remotetensor.cli.workload import Workload
from remotetensor.weights.quantized.formats import FAMILIES


def add_arguments(parser: argparse.ArgumentParser, default_device: str) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a Hugging Face name or folder (default: a built-in encoder that needs no download)",
    )
    parser.add_argument(
        "--batch", type=positive_int, default=1, help="inputs per call (default: 1)"
    )
    parser.add_argument(
        "--length",
        type=positive_int,
        help=f"tokens or audio frames per input (default: {DEFAULT_LENGTH}, or the model's limit)",
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="the type of weights and activations (default: float32)",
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
    dtype = getattr(torch, options.dtype)
    try:
        with make_console(stderr=True).status("Loading the model"):
            if options.model is None:
                length = options.length or DEFAULT_LENGTH
                workload = builtin_model.builtin_workload(options.batch, length, dtype)
            else:
                model = load_pretrained(options.model, dtype)
                workload = Workload(model, example_inputs(model, options.batch, options.length))
            workload.run()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"plain torch cannot run this model on made-up inputs ({first_line(error)}). Try "
            "another --batch, --length or --dtype, or call `rt.accelerate` with inputs of your own."
        ) from error
    return workload


def describe(options: argparse.Namespace, workload: Workload) -> dict[str, str]:
    shapes = (f"{name} {'x'.join(map(str, x.shape))}" for name, x in workload.inputs.items())
    named = f"{options.model} ({type(workload.model).__name__})"
    return {
        "Model": builtin_model.DESCRIPTION if options.model is None else named,
        "Inputs": ", ".join(shapes),
    }
