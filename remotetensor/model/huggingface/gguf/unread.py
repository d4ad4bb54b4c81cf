"""What a GGUF file says and transformers does not read. It is applied, or the file is refused."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from remotetensor.model.huggingface.gguf import rope

# Settings that change results: the config's name for each, and the values that do nothing.
_SETTINGS: dict[str, tuple[str | None, tuple[object, ...]]] = {
    "attention.causal": (None, (True,)),
    "attention.clamp_kqv": (None, (0,)),
    "attention.scale": (None, (0,)),
    "attention.shared_kv_layers": ("num_kv_shared_layers", (0,)),
    "attention.sliding_window": ("sliding_window", (0,)),
    "attention.temperature_scale": (None, (0,)),
    "attn_logit_softcapping": ("attn_logit_softcapping", (0,)),
    "embedding_scale": (None, (0, 1)),
    "expert_weights_scale": (None, (0, 1)),
    "final_logit_softcapping": ("final_logit_softcapping", (0,)),
    "logit_scale": (None, (0, 1)),
    "residual_scale": (None, (0, 1)),
    "ssm.dt_b_c_rms": (None, (False,)),
}
_EPSILONS = ("layer_norm_epsilon", "layer_norm_eps", "norm_eps")
# No file states the attention's scale, which differs in these, the 27B models. By their layers.
_LARGEST_GEMMAS = {("gemma2", 46), ("gemma3_text", 62)}
# Heads, the encoders of images and sound, and a table that T5 never reads.
_OTHER_PARTS = re.compile(r"(output|lm_head|cls|v|a|mm|mtp)\.|.*\.cross_attn_rel_b\.")
_LAYER = re.compile(r"(?:blk|(?:model\.)?layers)\.(\d+)\.(attn_[kv])?")


def config_changes(
    config: Any,
    settings: Mapping[str, Any],
    rope_tensors: Mapping[str, Tensor],
    options: Collection[str],
) -> dict[str, Any]:
    """`config` is transformers' reading of the file, and `settings` are its architecture's."""
    changes = _stated(config, settings) | _implied(config)
    if getattr(config, "rope_parameters", None) and "rope_parameters" not in options:
        changes["rope_parameters"] = found = rope.parameters(config, settings, rope_tensors)
        # Phi-3's config has it twice.
        if hasattr(config, name := "original_max_position_embeddings") and name in found:
            changes[name] = found[name]
    return changes


def _stated(config: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    changes = {}
    for key, (name, neutral) in _SETTINGS.items():
        if (value := settings.get(key)) is None or value in neutral:
            continue
        if name and hasattr(config, name):
            changes[name] = value
        elif name != "sliding_window" or value < settings["context_length"]:
            raise ValueError(f"{type(config).__name__} has no place for its {key} of {value!r}")
    if (epsilon := settings.get("attention.layer_norm_epsilon")) is not None:
        changes |= {name: epsilon for name in _EPSILONS if hasattr(config, name)}
    if pattern := settings.get("attention.sliding_window_pattern"):
        if not hasattr(config, "layer_types"):
            raise ValueError(f"{type(config).__name__} has no place for its sliding_window_pattern")
        if isinstance(pattern, int):  # The period of the layers that see everything.
            pattern = [(layer + 1) % pattern for layer in range(config.num_hidden_layers)]
        changes["layer_types"] = [f"{'sliding' if x else 'full'}_attention" for x in pattern]
    return changes


def _implied(config: Any) -> dict[str, Any]:
    """What llama.cpp takes for granted, where transformers' default is another."""
    if config.model_type in ("gemma2", "gemma3_text"):
        is_largest = (config.model_type, config.num_hidden_layers) in _LARGEST_GEMMAS
        shared = config.hidden_size // config.num_attention_heads
        return {"query_pre_attn_scalar": shared if is_largest else config.head_dim}
    if config.model_type == "t5":
        return {"feed_forward_proj": "gated-gelu"}
    return {}


def check_all_used(names: Collection[str], skeleton: Any) -> None:
    """Of the file's tensors, by the model's names where it has any."""
    config, used = skeleton.config, skeleton.state_dict()
    layers = config.num_hidden_layers
    own_caches = layers - getattr(config, "num_kv_shared_layers", 0)
    for name in names:
        if name in used or _OTHER_PARTS.match(name):
            continue
        if name.startswith("dec.") and not hasattr(skeleton, "decoder"):
            continue
        # Further layers draft tokens, and those that share a cache compute no keys or values.
        if (layer := _LAYER.match(name)) and int(layer[1]) >= (own_caches if layer[2] else layers):
            continue
        raise ValueError(
            f"{type(skeleton).__name__} has no place for its tensor {name}. If a setting makes "
            "one, such as `attention_bias`, give that as an option"
        )
