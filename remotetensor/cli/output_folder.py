"""Whether `quantize` may write to a folder. It is settled before the long work."""

import json
import os
from pathlib import Path

from remotetensor.cli.companions import LOADED_WITH_A_MODEL, Companions
from remotetensor.cli.display import some_of
from remotetensor.cli.pretrained import is_gguf
from remotetensor.cli.usage import UsageError
from remotetensor.model.huggingface.repository import HUB_OPTIONS, Repository
from remotetensor.model.huggingface.saved_weights import METHOD

_OF_A_MODEL = ("config.json", "generation_config.json", "model*.safetensors*")


def require_writable(out: Path) -> None:
    existing = next(
        path for path in (out.absolute(), *out.absolute().parents) if os.path.lexists(path)
    )
    if not existing.is_dir():
        raise UsageError(f"cannot write {str(out)!r}: {str(existing)!r} is not a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write {str(out)!r}: no permission to write in {str(existing)!r}.")


def require_harmless(out: Path, model: str, companions: Companions) -> None:
    """Only an earlier quantized model is replaced, and never if it is the source."""
    if not out.is_dir():
        return
    if _holds_source(out, model):
        raise UsageError(f"{str(out)!r} holds the model to be quantized. Name another folder.")
    held = {name for name in (*LOADED_WITH_A_MODEL, *companions.names) if (out / name).exists()}
    if _holds_quantized_model(out):
        # The rest of its tokenizer would load with the new one, and a subfolder is replaced whole.
        held |= {str(x.relative_to(out)) for name in held for x in (out / name).rglob("*")}
        in_the_way = {name for name in held if not (companions.folder / name).exists()}
    else:
        in_the_way = held | {file.name for pattern in _OF_A_MODEL for file in out.glob(pattern)}
    if in_the_way:
        raise UsageError(
            f"{str(out)!r} has files of another model ({some_of(sorted(in_the_way))}). "
            "Name another folder, or remove them."
        )


def _holds_source(out: Path, model: str) -> bool:
    """Or a file that the source links to."""
    if is_gguf(model):
        return False  # No file that is written has such a name.
    source = Repository(model, HUB_OPTIONS).require("config.json").parent
    homes = [source, *(file.resolve().parent for file in source.iterdir() if file.is_file())]
    return any(map(out.samefile, homes))


def _holds_quantized_model(out: Path) -> bool:
    try:
        config = json.loads((out / "config.json").read_text())
        return bool(config["quantization_config"]["quant_method"] == METHOD)
    except (OSError, ValueError, KeyError, TypeError):
        return False
