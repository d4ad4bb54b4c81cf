"""Registers our quantizer with transformers, once the program imports that part of it."""

import importlib

from remotetensor.model.imports import when_imported

_REGISTRY = "transformers.quantizers.auto"
_QUANTIZER = f"{__package__}.quantizer"


def register() -> None:
    importlib.import_module(_QUANTIZER)


def register_when_imported() -> None:
    when_imported(_REGISTRY, register)
