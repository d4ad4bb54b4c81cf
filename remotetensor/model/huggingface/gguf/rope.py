"""A GGUF file's rotary embedding, as transformers' `rope_parameters`.

llama.cpp divides each frequency by an element of a tensor, and then scales the positions.
transformers reads neither from a file.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

TENSORS = _FREQS, _SHORT, _LONG = tuple(
    f"rope_{name}.weight" for name in ("freqs", "factors_short", "factors_long")
)
_YARN = {"scaling.yarn_beta_fast": "beta_fast", "scaling.yarn_beta_slow": "beta_slow"}
_YARN |= {"scaling.yarn_truncate": "truncate"}
# The values at which a setting that transformers has no word for does nothing.
_NEUTRAL = {
    "scaling.alpha": (0, 1),
    "scaling.yarn_ext_factor": (-1, 1),
    "scaling.yarn_log_multiplier": (0,),
}
# The band of wavelengths that Llama 3 blends. Only its factor differs among the models.
_LLAMA_3 = {"original_max_position_embeddings": 8192, "low_freq_factor": 1.0}
_LLAMA_3 |= {"high_freq_factor": 4.0}
_UNROTATED = 1e29  # Gemma 4 divides the frequencies that it does not use by 1e30.


def parameters(
    config: Any, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> dict[str, Any]:
    """`config` is transformers' reading of the file, and `settings` are its architecture's."""
    left = {key.removeprefix("rope."): x for key, x in settings.items() if key.startswith("rope.")}
    whole = {
        key: dict(x) if isinstance(x, dict) else x for key, x in config.rope_parameters.items()
    }
    # Where sliding windows have a rotation of their own, it is never scaled.
    full = whole.get("full_attention", whole)
    full["rope_theta"] = left.pop("freq_base", full["rope_theta"])
    sliding = whole.get("sliding_attention", {})
    if sliding or left.get("freq_base_swa") == full["rope_theta"]:
        base = left.pop("freq_base_swa", None)
        sliding |= {"rope_theta": base} if base else {}
    head = settings.get("attention.key_length") or config.hidden_size // config.num_attention_heads
    usual = int(head * full.get("partial_rotary_factor", 1))
    width = settings.get("rope.dimension_count", head if sliding else usual)
    if not sliding and width != usual:
        full["partial_rotary_factor"] = width / head
    for key in "dimension_count", "dimension_count_swa", "scaling.finetuned":
        left.pop(key, None)
    if "mrope_section" in full:
        left.pop("dimension_sections", None)
    divisors = {name: _divisors(name, x, width) for name, x in tensors.items()}
    full |= _scaling(left, divisors, full["rope_theta"], width, settings.get("context_length"))
    for key, value in left.items():
        if value not in _NEUTRAL.get(key, ()):
            raise _refusal(f"rope.{key} of {value!r}")
    return whole


def check_widths(skeleton: torch.nn.Module, settings: Mapping[str, Any]) -> None:
    """Most of transformers' models rotate the whole head, whatever their config says."""
    for name, frequencies in skeleton.named_buffers():
        key = "rope.dimension_count" + "_swa" * ("sliding_attention" in name)
        width = 2 * frequencies.numel()
        if name.endswith("inv_freq") and settings.get(key, width) != width:
            raise ValueError(
                f"its {key} is {settings[key]}, but {type(skeleton).__name__} rotates {width}"
            )


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"transformers cannot apply its {what}. To do without, give `rope_parameters` as an option"
    )


def _divisors(name: str, tensor: Tensor, width: int) -> Tensor:
    if tensor.shape != (width // 2,) or not ((tensor > 0) & tensor.isfinite()).all():
        raise ValueError(f"{name} does not hold {width // 2} positive numbers")
    return tensor.double()


def _scaling(
    left: dict[str, Any], divisors: dict[str, Tensor], base: float, width: int, context: Any
) -> dict[str, Any]:
    """It takes the settings that it applies out of `left`."""
    kind = left.pop("scaling.type", "linear")
    factor = left.pop("scaling.factor", left.pop("scale_linear", 0))
    factor = float(factor if factor and kind != "none" else 1)
    magnitude = float(left.pop("scaling.attn_factor", 1))
    trained = left.pop("scaling.original_context_length", context)
    original = {"original_max_position_embeddings": trained}
    if kind not in ("none", "linear", "yarn", "longrope") or factor < 0:
        raise _refusal(f"rope.scaling.type of {kind!r} by a factor of {factor}")
    if kind == "yarn":
        if divisors:
            raise _refusal(f"{min(divisors)} together with YaRN")
        magnitude *= left.pop("scaling.yarn_attn_factor", 1 + 0.1 * math.log(max(factor, 1)))
        more = {name: left.pop(key) for key, name in _YARN.items() if key in left}
        return (
            original | more | {"rope_type": kind, "factor": factor, "attention_factor": magnitude}
        )
    if (_SHORT in divisors) != (_LONG in divisors) or (kind == "longrope" and not divisors):
        raise ValueError(f"it lacks {_LONG if _SHORT in divisors else _SHORT}")
    every = divisors.get(_FREQS, torch.ones(width // 2, dtype=torch.float64, device="cpu"))
    names = (_FREQS, _FREQS) if _FREQS in divisors else (_SHORT, _LONG)
    short, long = (factor * divisors.get(name, every) for name in names)
    if magnitude == 1 and torch.equal(short, long) and (named := _named(short, base)) is not None:
        return named
    return original | {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "factor": context / trained,
        "attention_factor": magnitude,
    }


def _named(divisors: Tensor, base: float) -> dict[str, Any] | None:
    """The kind that has these, if any. "longrope" takes all, but chooses again in every call."""
    factor, count = float(divisors.max()), len(divisors)
    if (divisors == factor).all():
        return {} if factor == 1 else {"rope_type": "linear", "factor": factor}
    rotated = int((divisors < _UNROTATED).sum())
    if rotated < count and (divisors[:rotated] == 1).all():
        return {"rope_type": "proportional", "partial_rotary_factor": rotated / count}
    context, low, high = _LLAMA_3.values()
    frequencies = base ** (-torch.arange(count, dtype=torch.float64, device="cpu") / count)
    kept = ((frequencies * context / math.tau - low) / (high - low)).clamp(0, 1)
    if torch.allclose(divisors, 1 / (kept + (1 - kept) / factor), rtol=1e-5, atol=0):
        return _LLAMA_3 | {"rope_type": "llama3", "factor": factor}
    return None
