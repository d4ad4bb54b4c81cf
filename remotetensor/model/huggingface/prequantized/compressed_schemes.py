"""What the config of compressed-tensors says about each layer, and about the rest of the model."""

import re
import warnings
from typing import Any, NamedTuple

from remotetensor.model.huggingface.prequantized.layers import Layer
from remotetensor.model.huggingface.prequantized.settings import (
    Settings,
    group_size_in,
    one_of,
    setting,
    unsupported,
)

_FORMATS = ("pack-quantized", "int-quantized", "naive-quantized", "dense", "mixed-precision")


class Scheme(NamedTuple):
    bits: int
    strategy: str
    group_size: int
    is_symmetric: bool
    is_reordered: bool

    @staticmethod
    def of(weights: Settings) -> "Scheme":
        one_of(weights, "type", ["int"], "int")
        if weights.get("dynamic"):
            raise unsupported("its weights are `dynamic`, which is not supported")
        size = group_size_in(weights, -1)
        usual = "group" if size > 0 else "channel" if weights.get("group_size") else "tensor"
        strategy = one_of(weights, "strategy", ("tensor", "channel", "group"), usual)
        return Scheme(
            one_of(weights, "num_bits", range(1, 9), 8),
            strategy,
            group_size_in(weights) if strategy == "group" else -1,
            setting(weights, "symmetric", bool, True),
            weights.get("actorder") in (True, "group", "dynamic"),
        )


class Schemes:
    def __init__(self, settings: Settings) -> None:
        one_of(settings, "format", _FORMATS, "dense")
        _check_sparsity(setting(settings, "sparsity_config", dict, {}))
        if settings.get("moe_sparsity_config"):
            raise unsupported("its `moe_sparsity_config` prunes experts, which is not supported")
        _check_transforms(setting(settings, "transform_config", dict, {}))
        self._targets: dict[str, Scheme] = {}
        rounded = {"kv_cache_scheme": settings.get("kv_cache_scheme")}
        for group in setting(settings, "config_groups", dict, {}).values():
            if weights := setting(group, "weights", dict, None):
                targets = map(str, setting(group, "targets", list))
                self._targets |= dict.fromkeys(targets, Scheme.of(weights))
            one_of(group, "format", _FORMATS, "dense")
            for key in ("input_activations", "output_activations"):
                _check_rounding(key, group.get(key))
                rounded[key] = rounded.get(key) or group.get(key)
        _check_rounding("kv_cache_scheme", rounded["kv_cache_scheme"])
        self.rounded = [key for key, args in rounded.items() if args]

    def of(self, layer: Layer) -> Scheme:
        """A name comes before a pattern, and a pattern before a class."""
        if len(schemes := set(self._targets.values())) == 1:
            return schemes.pop()
        targets = sorted(self._targets, key=lambda x: (x.startswith("re:"), x))
        classes = [x.__name__ for x in type(layer.module).__mro__] if layer.module else ["Linear"]
        named = (x for x in targets if _matches(x, layer.name) or _matches(x, layer.renamed))
        if target := next(named, None) or next((x for x in targets if x in classes), None):
            return self._targets[target]
        raise layer.error("none of the `config_groups` has it among its targets")

    def warn_of_rounding(self) -> None:
        if self.rounded:
            warnings.warn(
                f"this checkpoint also asks for rounding ({', '.join(self.rounded)}), which "
                "remotetensor does in its own, finer way or not at all. The weights are exact, but "
                "the results differ from those of compressed-tensors by that rounding",
                stacklevel=2,
            )


def _matches(target: str, name: str) -> bool:
    try:
        return bool(re.match(target[3:], name)) if target.startswith("re:") else target == name
    except re.error as error:
        raise unsupported(f"its target {target!r} is not a regular expression: {error}") from None


def _check_rounding(key: str, args: Any) -> None:
    """Rounding to 8 bits stands in for not rounding. A model may have been fitted to fewer."""
    if args and (bits := setting(args, "num_bits", int, 8)) < 8:
        raise unsupported(f"its `{key}` has {bits} bits, and fewer than 8 are not supported")


def _check_sparsity(sparsity: Settings) -> None:
    """A dense layout stores the zeros like any other weight."""
    if (format := setting(sparsity, "format", str, "dense")) != "dense":
        raise unsupported(f"its `sparsity_config` has the format {format!r}, and not 'dense'")


def _check_transforms(transforms: Settings) -> None:
    """Those of the weights are already in their values. Others would have to run in each call."""
    for group in setting(transforms, "config_groups", dict, {}).values():
        for transform in setting(group, "apply", list, []):
            place = setting(transform, "location", str)
            if place not in ("weight_input", "weight_output"):
                raise unsupported(
                    f"its `transform_config` transforms the {place!r} in each call, which is not "
                    "supported"
                )
