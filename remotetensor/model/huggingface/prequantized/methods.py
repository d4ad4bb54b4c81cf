"""Finds out whether, and how, a checkpoint was quantized, and gives the state dict of its model."""

import copy
import json
from pathlib import Path
from typing import Any

from torch import Tensor

from remotetensor.model.huggingface import classes
from remotetensor.model.huggingface.prequantized import awq, compressed, gptq
from remotetensor.model.huggingface.prequantized.layers import Checkpoint
from remotetensor.model.huggingface.prequantized.settings import (
    Settings,
    one_of,
    setting,
    unsupported,
)
from remotetensor.model.huggingface.repository import Repository

METHODS = {"gptq": gptq.convert, "awq": awq.convert, "compressed-tensors": compressed.convert}
"""By `quant_method`."""

_CONFIG_KEYS = ("quantization_config", "compression_config")
_OLDER_KEYS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}


def read(
    repository: Repository,
    model_class: type,
    config: Any,
    settings: Settings,
    variant: str | None,
    safe: bool | None,
) -> tuple[dict[str, Tensor], bool]:
    """The tensors of any checkpoint, and whether it was quantized. `settings` are its config's.

    The config then no longer says so, since transformers is to see ordinary weights.
    """
    try:
        tensors = repository.tensors(config, variant, safe)
    except FileNotFoundError:
        beside = _settings_beside(repository)
        if not (name := _file_of_auto_gptq(repository, beside | settings, safe)):
            raise
        (named := copy.copy(config)).transformers_weights = name
        tensors = repository.tensors(named, variant, safe)
    older = getattr(config, "compression_config", None)
    if not settings and isinstance(older, dict) and {"config_groups", "sparsity_config"} & {*older}:
        settings = older | {"quant_method": "compressed-tensors"}
    packed = [key for key in tensors if key.endswith((".qweight", ".weight_packed"))]
    if not (settings or packed):
        return tensors, False
    skeleton = classes.skeleton(model_class, config)
    if not (settings := settings or _settings_beside(repository)):
        if packed[0] in skeleton.state_dict():
            return tensors, False
        raise unsupported(f"it has {packed[0]}, but no quantization config says how to read that")
    checkpoint = Checkpoint(tensors, skeleton)
    METHODS[one_of(settings, "quant_method", METHODS)](checkpoint, settings)
    for holder in (config, config.get_text_config(decoder=True)):
        for key in _CONFIG_KEYS:
            vars(holder).pop(key, None)
    return checkpoint.tensors, True


def _settings_beside(repository: Repository) -> Settings:
    """AutoGPTQ and AutoAWQ had files of their own before the model's config held them."""
    for file_name, method in {"quantize_config.json": "gptq", "quant_config.json": "awq"}.items():
        if path := repository.find(file_name):
            try:
                found = json.loads(path.read_bytes())
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{path} is damaged: {error}") from None
            method = setting(found, "quant_method", str, setting(found, "method", str, method))
            return {_OLDER_KEYS.get(k, k): x for k, x in found.items()} | {"quant_method": method}
    return {}


def _file_of_auto_gptq(repository: Repository, settings: Settings, safe: bool | None) -> str | None:
    if settings.get("quant_method") != "gptq":
        return None
    usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size', -1)}g"
    stems = Path(setting(settings, "model_file_base_name", str, usual)).name, usual
    suffixes = [".safetensors"] * (safe is not False) + [".bin"] * (not safe)
    names = (stem + x + index for stem in stems for x in suffixes for index in ("", ".index.json"))
    return next(filter(repository.find, dict.fromkeys(names)), None)
