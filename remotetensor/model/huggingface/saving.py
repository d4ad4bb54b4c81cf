"""Writes a transformers model to a folder, with its quantized weights as they are."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from torch import nn

from remotetensor.core.interrupts import uninterrupted
from remotetensor.model import file_format, saving
from remotetensor.model.huggingface import classes
from remotetensor.model.huggingface.saved_weights import ADAPTER_CONFIG, FILE_NAME, METHOD, REFUSAL
from remotetensor.model.parameters import slots

_CONFIG = "config.json"
# An earlier model's, as transformers removes them.
_STALE = ("model.safetensors.index.json", "model-?????-of-?????.safetensors")


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str], *companions: Any) -> None:
    """Writes a folder that `rt.from_pretrained` opens bit for bit, and so does transformers once
    remotetensor is imported. `companions`, such as a tokenizer, are saved there too.

    If this fails, the folder is as it was. Its files of other names are kept.

    The model is built again from its config, so one whose layers no longer match that is refused,
    as is a folder that holds an adapter.
    """
    _require_loadable(model)
    target = Path(folder).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"cannot save to {folder}: it is a file, so name a folder")
    if (target / ADAPTER_CONFIG).exists():
        raise FileExistsError(
            f"cannot save to {folder}: the adapter there would be loaded on top of this model"
        )
    # An existing folder may be a mount point or the working directory, so it cannot be replaced.
    home = target if target.exists() else target.parent
    home.mkdir(parents=True, exist_ok=True)
    draft = home / f".{uuid.uuid4().hex}.draft"
    try:
        draft.mkdir()
        for companion in companions:
            companion.save_pretrained(draft)
        _write_configs(model, draft)
        saving.save(model, draft / FILE_NAME)
        if home == target:
            uninterrupted(lambda: _move_into(draft, target))
        else:
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _require_loadable(model: nn.Module) -> None:
    """Loading builds the model from its config, so the two have to agree."""
    import transformers

    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"rt.save_pretrained takes a transformers model, not a {type(model).__name__}. "
            "Merge a PEFT model's adapters first, and use rt.save for other modules"
        )
    held, built = (
        {slot.name: tuple(slot.tensor.shape) for slot in slots(each) if slot.is_persistent}
        for each in (model, classes.skeleton(type(model), model.config))
    )
    problems = [
        f"{name} is {held.get(name, 'absent')} in the model, and {built.get(name, 'absent')} by "
        "the config"
        for name in held | built
        if held.get(name) != built.get(name)
    ]
    file_format.require_match("the folder could not be opened again: its config", problems)


def _write_configs(model: Any, folder: Path) -> None:
    model.save_pretrained(folder, state_dict={}, save_original_format=False)
    config = json.loads((folder / _CONFIG).read_text())
    config["quantization_config"] = {"quant_method": METHOD, "dtype": config["dtype"]}
    config["transformers_weights"] = REFUSAL
    (folder / _CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _move_into(draft: Path, target: Path) -> None:
    """The config leaves first and arrives last, so a killed process leaves no mix that opens."""
    new = sorted((file.name for file in draft.iterdir()), key=lambda name: name == _CONFIG)
    old = [*reversed(new), *(file.name for pattern in _STALE for file in target.glob(pattern))]
    (aside := draft / ".replaced").mkdir()
    moves = [(target / name, aside / name) for name in old if os.path.lexists(target / name)]
    moves += [(draft / name, target / name) for name in new]
    for done, (source, destination) in enumerate(moves):
        try:
            source.rename(destination)
        except OSError:
            for source, destination in reversed(moves[:done]):
                destination.rename(source)
            raise
