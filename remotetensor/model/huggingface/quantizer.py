"""Lets transformers' own `from_pretrained` open a folder of `rt.save_pretrained`.

Importing this module registers it. transformers maps the codes without touching them, and is given
a deferred tensor in place of each.
"""

import re
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    ConversionOps,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    apply_renamings,
    rename_source_key,
)
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from remotetensor._torch.modules import TRANSFORMERS_CONVERSIONS, TRANSFORMERS_IGNORED_KEYS
from remotetensor.model.huggingface.placing import device_in, place
from remotetensor.model.huggingface.saved_weights import METHOD, REFUSAL, SavedWeights


@register_quantization_config(METHOD)
class RemoteTensorConfig(QuantizationConfigMixin):
    def __init__(self, dtype: str | None = None, **_: Any) -> None:
        self.quant_method, self.dtype = METHOD, dtype  # type: ignore[assignment]


@register_quantizer(METHOD)
class RemoteTensorQuantizer(HfQuantizer):
    requires_calibration = True  # It only opens models. `rt.accelerate` quantizes them.
    is_trainable = True
    _saved: SavedWeights | None = None
    """None under `rt.from_pretrained`, which gives deferred tensors and fills the model itself."""

    def is_serializable(self) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> None:
        self._device = device_in(device_map)

    def update_attn_implementation(self, config: Any) -> Any:
        """The only hook that is given the config before its files are looked for."""
        if getattr(config, "transformers_weights", None) == REFUSAL:
            del config.transformers_weights
        return config

    def update_weight_conversions(self, conversions: list[Any], model: Any) -> list[Any]:
        """The weights were saved as the model holds them, so at most their names have changed."""
        renaming = _renaming(model, [x for x in conversions if isinstance(x, WeightRenaming)])
        return [renaming, _codes_converter(self._saved, self._keys)] if self._saved else [renaming]

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if not (files := options.get("checkpoint_files")):
            return
        sharding = getattr(model.config, "distributed_config", None)
        if any(getattr(sharding, size, 1) > 1 for size in ("tp_size", "fsdp_size")):
            raise ValueError(
                "to shard a folder of quantized weights, open it with rt.from_pretrained"
            )
        self._saved = saved = SavedWeights(Path(files[0]))
        self._keys = saved.keys_in(model)
        tied = [name for name, key in self._keys.items() if key in saved.index.ties]
        parts = [r"\.(scales|offsets|zeros|order)$"]
        ignored = (_exactly(tied), parts + _exactly(saved.index.transient))
        for attribute, patterns in zip(TRANSFORMERS_IGNORED_KEYS, ignored, strict=True):
            setattr(model, attribute, {*(getattr(model, attribute) or ()), *patterns})

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        """The result is an ordinary accelerated model, whose `save_pretrained` writes floats."""
        self.remove_quantization_config(model)
        # Floats are saved in the layout of the Hub's checkpoints, which other programs expect,
        # unless they would not open again.
        setattr(model, TRANSFORMERS_CONVERSIONS, None if _reads_its_hub_names(model) else [])
        if self._saved:
            self._saved.fill(model, self._keys, self.quantization_config.dtype)  # type: ignore[attr-defined]
            place(model, {"device": self._device})
        return model


def _renaming(model: Any, renamings: list[WeightRenaming]) -> WeightRenaming:
    """Some of transformers' patterns also match the names that they make, so those are spared."""
    prefix = f"{model.base_model_prefix}."
    current = {name.removeprefix(prefix) for name in model.state_dict()}

    class Outdated(WeightRenaming):
        def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
            is_current = source_key.removeprefix(prefix) in current
            return source_key if is_current else apply_renamings(source_key, renamings), None

    return Outdated("outdated", "current")


def _reads_its_hub_names(model: Any) -> bool:
    """Whether transformers undoes the renaming that it saves with. For ShieldGemma 2's language
    model it adds a prefix too, and then leaves every weight random."""
    renamings = [x for x in get_model_conversion_mapping(model) if isinstance(x, WeightRenaming)]
    usual = get_model_conversion_mapping(model, add_legacy=False)
    kept = (x for x in usual if isinstance(x, WeightRenaming) and not isinstance(x, PrefixChange))
    backwards: list[Any] = [x.reverse_transform() for x in kept][::-1]
    state = model.state_dict()
    renamed = {apply_renamings(name, backwards) for name in state} - state.keys()
    read = (rename_source_key(x, renamings, [], model.base_model_prefix, state) for x in renamed)
    return all(name in state for name, _ in read)


def _codes_converter(saved: SavedWeights, keys: dict[str, str]) -> WeightConverter:
    """transformers copies it for each weight, so its classes hold what it knows."""
    names = {*saved.index.quantized, *(name for name in keys if saved.is_quantized(keys[name]))}

    class Defer(ConversionOps):
        def convert(self, found: dict[str, Any], *_: Any, **context: Any) -> dict[str, Any]:  # type: ignore[override]
            """Codes that fit no weight are left for transformers to report."""
            name = context["full_layer_name"]
            return {name: saved.tensors[keys[name]] if name in keys else found["codes"]}

    class Codes(WeightConverter):
        def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
            return source_key, "codes" if source_key in names else None

    return Codes("codes", "codes", [Defer()])


def _exactly(names: list[str]) -> list[str]:
    return [rf"(^|\.){re.escape(name)}$" for name in names]
