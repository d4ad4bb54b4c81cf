"""Loads a Hugging Face model by name or folder."""

import os
import sys
from types import ModuleType
from typing import Any

import torch

import remotetensor as rt
from remotetensor.cli.display import some_of
from remotetensor.cli.usage import UsageError, first_line
from remotetensor.cli.workload import make_plain


def import_transformers() -> ModuleType:
    try:
        import transformers
        from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars
    except ImportError as error:
        raise UsageError(
            "Hugging Face models need the `hf` extra. "
            'In the remotetensor checkout, run: pip install ".[hf]"'
        ) from error
    transformers.logging.set_verbosity_error()
    # A download can take minutes. While a spinner has taken stderr over, its bar would be garbled.
    shows_downloads = sys.stderr.isatty() and sys.stderr is sys.__stderr__
    shows_downloads = shows_downloads and not are_progress_bars_disabled()
    transformers.logging.disable_progress_bar()
    if shows_downloads:
        enable_progress_bars()
    return transformers


def load_pretrained(name: str, dtype: torch.dtype, class_name: str | None = None) -> Any:
    """In plain torch, as transformers' `class_name`: by default the class that it was saved from.

    Another class may have layers that the checkpoint lacks.
    """
    if class_name is None:
        model, _ = open_whole(name, dtype=dtype)
    else:
        model_class = getattr(import_transformers(), class_name)
        model, _ = _open(name, model_class=model_class, dtype=dtype)
    make_plain(model)
    return model


def open_whole(name: str, *, needs_head: bool = False, **options: Any) -> tuple[Any, list[str]]:
    """`rt.from_pretrained`'s model, which has no random weight, and the keys that it left out.

    For a class that transformers lacks it gives the model without a head, unless that is needed.
    """
    model_class = None
    if unknown := _unknown_class(name):
        if needs_head:
            raise UsageError(
                f"{name!r} was saved from {unknown}, which is no model of transformers. In Python, "
                "give `model_class` or `trust_remote_code` to `rt.from_pretrained`."
            )
        model_class = import_transformers().AutoModel
    model, report = _open(name, model_class=model_class, ignore_mismatched_sizes=True, **options)
    problems = [
        f"{key} is {list(found)} and should be {list(wanted)}"
        for key, found, wanted in sorted(report["mismatched_keys"])
    ]
    problems += [f"{key} is missing" for key in sorted(report["missing_keys"])]
    if problems:
        raise UsageError(
            f"{name!r} does not have all the weights of its {type(model).__name__}, and the rest "
            f"would be random: {some_of(problems)}. Check that its config.json is of this model."
        )
    return model, sorted(report["unexpected_keys"])


def _open(name: str, **options: Any) -> tuple[Any, dict[str, Any]]:
    try:
        return rt.from_pretrained(name, output_loading_info=True, **options)  # type: ignore[no-any-return]
    except rt.BudgetError:
        raise
    except Exception as error:  # Readers of configs and weights share no error type.
        raise UsageError(
            f"cannot load the weights of {name!r} ({first_line(error)}). "
            "Check that they are complete and saved for PyTorch."
        ) from error


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf") and os.path.isfile(name)


def _unknown_class(name: str) -> str | None:
    """The one that its config names, if transformers has no such class."""
    _check_path(name)
    transformers = import_transformers()
    if is_gguf(name):
        return None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise UsageError(_explain_config_error(name, error)) from error
    saved = map(str, (config.architectures or [])[:1])
    return next((x for x in saved if not hasattr(transformers, x)), None)


def _check_path(name: str) -> None:
    advice = "Give a folder written by `save_pretrained`, a GGUF file or a Hugging Face name."
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise UsageError(f"the folder {name!r} has no config.json, so it is no model. {advice}")
    elif os.path.exists(name) and not is_gguf(name):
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
