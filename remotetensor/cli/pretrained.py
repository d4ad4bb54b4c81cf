"""Loads a Hugging Face model by name or folder."""

import itertools
import os
from types import ModuleType
from typing import Any

import torch

from remotetensor.cli.usage import UsageError, first_line


def import_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise UsageError(
            "Hugging Face models need the `hf` extra. "
            'In the remotetensor checkout, run: pip install ".[hf]"'
        ) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def load_pretrained(name: str, dtype: torch.dtype, class_name: str | None = None) -> Any:
    """The model as transformers' `class_name`, by default the class that it was saved from."""
    _check_path(name)
    transformers = import_transformers()
    # Readers of configs and weights share no error type, hence the broad handlers.
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise UsageError(_explain_config_error(name, error)) from error
    class_name = class_name or (config.architectures or ["AutoModel"])[0]
    try:
        model = getattr(transformers, class_name, transformers.AutoModel).from_pretrained(
            name, dtype=dtype, trust_remote_code=False
        )
    except Exception as error:
        raise UsageError(
            f"cannot load the weights of {name!r} ({first_line(error)}). "
            "Check that they are complete and saved for PyTorch."
        ) from error
    # Weights mapped from a file can be misaligned, which would slow torch and flatter us.
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.clone()
    return model.eval()


def _check_path(name: str) -> None:
    advice = "Give a folder written by `save_pretrained`, or a Hugging Face name."
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise UsageError(f"the folder {name!r} has no config.json, so it is no model. {advice}")
    elif os.path.exists(name):
        raise UsageError(f"{name!r} is a file. {advice}")


def _explain_config_error(name: str, error: Exception) -> str:
    if isinstance(error, OSError) and not os.path.isdir(name):
        return (
            f"cannot find the model {name!r}, as a folder or on the Hugging Face Hub. Check the "
            "spelling (such as google-bert/bert-base-uncased) and the connection; for a private "
            "or gated model, run `hf auth login`."
        )
    return (
        f"transformers cannot use the config.json of {name!r} ({first_line(error)}). "
        "Give a model of a type that the installed transformers has built in."
    )
