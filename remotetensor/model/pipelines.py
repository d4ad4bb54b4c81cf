"""What `accelerate`'s arguments mean for a pipeline of transformers or diffusers."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from remotetensor._torch.modes import enable_torch_function
from remotetensor.model import checkpoints
from remotetensor.model.calibration.copier import Copier
from remotetensor.model.calibration.examples import Example, parameters_of, positional_names
from remotetensor.model.calibration.sandbox import seeded
from remotetensor.model.components import Components, components_of
from remotetensor.model.transaction import Transaction

_TRANSFORMERS = "transformers.pipelines.base.Pipeline"
_TEXT_GENERATION = "transformers.pipelines.text_generation.TextGenerationPipeline"
_DIFFUSION = "diffusers.pipelines.pipeline_utils.DiffusionPipeline"
_MODULAR = "diffusers.modular_pipelines.modular_pipeline.ModularPipeline"
_ONE_CALL = (str, bytes, tuple, Mapping, Tensor, numpy.ndarray)


def _is_a(value: object, *class_names: str) -> bool:
    """Without importing anything: whoever has an instance has done that."""
    places = (name.rpartition(".") for name in class_names)
    return any(isinstance(value, getattr(sys.modules.get(at), x, ())) for at, _, x in places)


def as_module(target: object) -> nn.Module:
    """A model itself, or the models of a pipeline by the attributes that hold them."""
    if isinstance(target, nn.Module):
        return target
    if not _is_a(target, _TRANSFORMERS, _DIFFUSION, _MODULAR):
        raise TypeError(
            "expected a transformers or diffusers pipeline, or a torch.nn.Module, "
            f"not {type(target).__name__}"
        )
    models = {name: x for name, x in vars(target).items() if isinstance(x, nn.Module)}
    if not models:
        raise ValueError(f"this {type(target).__name__} holds no torch model")
    return Components(models)


def follow_model(target: Any) -> None:
    """transformers' pipelines note the device for their inputs once. diffusers' ask each time."""
    if _is_a(target, _TRANSFORMERS):
        target.device = target.model.device


def fill(
    transaction: Transaction, checkpoint: str | os.PathLike[str] | None, folder: Path | None
) -> None:
    """As `checkpoints.fill`. diffusers saves each component in a folder of its name."""
    components = components_of(transaction.model)
    empty = {name: x for name, x in components.items() if any(p.is_meta for p in x.parameters())}
    for name, component in empty.items() or components.items():
        path = None if checkpoint is None else _own_folder(Path(checkpoint), name)
        checkpoints.fill(transaction.on(component), path, folder and _own_folder(folder, name))


def _own_folder(path: Path, name: str) -> Path:
    return path / name if (path / name).is_dir() else path


def collect(transaction: Transaction, pipeline: Any, calibration: Any) -> list[Example]:
    """Each example is a call of the pipeline: its input, its arguments or its keyword arguments."""
    is_one = isinstance(calibration, _ONE_CALL) or not isinstance(calibration, Iterable)
    caller = _Caller(pipeline)

    def examples() -> Iterator[Example]:
        for item in [calibration] if is_one else calibration:
            # A generator may fill the same tensor or array again.
            yield _example(pipeline, caller, Copier(torch.clone).copy(item))

    with enable_torch_function():
        found = seeded(transaction, lambda: list(examples()))
    if not found:
        raise ValueError("`calibration` has no examples")
    return found


def _example(pipeline: Any, caller: nn.Module, item: Any) -> Example:
    if isinstance(item, tuple):
        return Example(caller, item, {})
    if not isinstance(item, Mapping):
        return Example(caller, (item,), {})
    if _is_a(pipeline, _TRANSFORMERS):
        is_tokenized = all(isinstance(value, Tensor) for value in item.values())
        if is_tokenized and item.keys() & parameters_of(pipeline.model).keys():
            return Example(pipeline.model, (), dict(item))
        if not item.keys() & set(positional_names(caller)):  # Such as a text with its pair.
            return Example(caller, (item,), {})
    return Example(caller, (), dict(item))


class _Caller(nn.Module):
    """Calls a copy of a pipeline on the same models, which leaves its scheduler as it was."""

    def __init__(self, pipeline: Any) -> None:
        super().__init__()
        self.forward = pipeline.__call__  # Only for its signature.
        self._pipeline = pipeline

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        copied = Copier(torch.clone, as_module(self._pipeline).modules()).copy(self._pipeline)
        follow_model(copied)  # The pass is on the host.
        if _is_a(copied, _DIFFUSION, _MODULAR):
            copied.set_progress_bar_config(disable=True)
        if _is_a(copied, _TEXT_GENERATION):
            kwargs.setdefault("max_new_tokens", 1)  # A text is read far faster than one is written.
        return copied(*args, **kwargs)
