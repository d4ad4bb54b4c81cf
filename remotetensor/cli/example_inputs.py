"""Random inputs for a transformers model, from its config alone: no tokenizer or processor."""

import inspect
from typing import Any

import torch

from remotetensor.cli.usage import UsageError
from remotetensor.cli.workload import Inputs

DEFAULT_LENGTH = 128
DEFAULT_IMAGE_SIZE = 224
DEFAULT_SAMPLES_PER_FRAME = 320  # 20 ms at 16 kHz


def example_inputs(model: Any, batch: int, length: int | None = None) -> Inputs:
    """`length` counts tokens or audio frames. Images and fixed audio windows keep their size."""
    config, main_input = model.config, model.main_input_name
    accepted = inspect.signature(model.forward).parameters
    inputs: Inputs = {}

    if main_input == "input_ids" or _pairs_text_with_images(config):
        inputs["input_ids"] = _tokens(getattr(config, "text_config", config), batch, length)
        if "attention_mask" in accepted:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if main_input == "pixel_values" or _pairs_text_with_images(config):
        inputs["pixel_values"] = _pixels(getattr(config, "vision_config", config), batch)
    if main_input in ("input_features", "input_values"):
        inputs[main_input] = _audio(getattr(config, "encoder", config), batch, length)
    if not inputs:
        raise UsageError(
            f"cannot make up the input {main_input!r} of {type(model).__name__}. Give a text, "
            "image or audio model, or this one with inputs of your own as FILE.py:FUNCTION."
        )
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = _tokens(getattr(config, "decoder", config), batch, length)
    return {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def _pairs_text_with_images(config: Any) -> bool:
    """True of CLIP's kind. A model that splices images into its text also runs on text alone."""
    has_both = hasattr(config, "text_config") and hasattr(config, "vision_config")
    return has_both and _setting(config, "image_token_id", "image_token_index") is None


def token_limit(config: Any) -> int | None:
    limit = _setting(config, "max_target_positions", "max_position_embeddings")
    return limit if limit is not None and limit > 0 else None


def _tokens(config: Any, batch: int, length: int | None) -> torch.Tensor:
    if limit := token_limit(config):
        if length is not None and length > limit:
            raise UsageError(f"this model takes at most {limit} tokens. Lower --length.")
        length = length or min(DEFAULT_LENGTH, limit)
    return torch.randint(config.vocab_size, (batch, length or DEFAULT_LENGTH))


def _pixels(config: Any, batch: int) -> torch.Tensor:
    size = _setting(config, "image_size") or DEFAULT_IMAGE_SIZE
    height, width = (size, size) if isinstance(size, int) else size
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    return torch.randn(batch, *frames, _setting(config, "num_channels") or 3, height, width)


def _audio(config: Any, batch: int, length: int | None) -> torch.Tensor:
    frames = length or DEFAULT_LENGTH
    if mel_bins := _setting(config, "num_mel_bins"):
        # Whisper's kind takes a fixed window, which its stem halves.
        if positions := _setting(config, "max_source_positions"):
            return torch.randn(batch, mel_bins, 2 * positions)
        return torch.randn(batch, _setting(config, "max_length") or frames, mel_bins)
    if features := _setting(config, "input_feat_per_channel", "feature_projection_input_dim"):
        return torch.randn(batch, frames, features)
    samples = frames * (_setting(config, "inputs_to_logits_ratio") or DEFAULT_SAMPLES_PER_FRAME)
    channels = [config.audio_channels] if hasattr(config, "audio_channels") else []
    return torch.randn(batch, *channels, samples)


def _setting(config: Any, *names: str) -> Any:
    """The first of `names` that the config sets, or None."""
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if value is not None), None)
