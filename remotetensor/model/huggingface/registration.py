"""Registers our quantizer with transformers, once the program imports that part of it."""

import contextlib
import importlib

from remotetensor.model.imports import when_imported

_REGISTRY = "transformers.quantizers.auto"
_QUANTIZER = f"{__package__}.quantizer"


def register() -> None:
    try:
        importlib.import_module(_QUANTIZER)
    except ImportError as error:
        raise ImportError(
            f"this needs a recent transformers: `pip install --upgrade transformers` ({error})"
        ) from error


def register_when_imported() -> None:
    when_imported(_REGISTRY, _register_if_possible)


def _register_if_possible() -> None:
    """A transformers that does not suit us still has to work. `rt.from_pretrained` says why."""
    with contextlib.suppress(Exception):
        register()
