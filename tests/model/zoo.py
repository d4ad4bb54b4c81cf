"""Tiny random models of the transformers library, each with inputs of any size."""

import copy
import dataclasses
import warnings
from collections.abc import Callable

import pytest
import torch

VOCABULARY = 64
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "pad_token_id": 1,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
SLIDING = GROUPED | {"sliding_window": 4}
EXPERTS = GROUPED | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
BART = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_start_token_id": 2}
BART |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
T5 = {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 1, "decoder_start_token_id": 2}
PATCHES = {"image_size": 16, "patch_size": 4}
TOWERS = {"text_config": SMALL, "vision_config": SMALL | PATCHES}
WAVES = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3)}
WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}


def _mask(batch, length, padded):
    lengths = length - padded * (1 + torch.arange(batch))
    return (torch.arange(length) < lengths[:, None]).long()


def _ids(batch, length):
    return torch.randint(4, VOCABULARY - 1, (batch, length))


def text(batch, length, padded):
    return {"input_ids": _ids(batch, length), "attention_mask": _mask(batch, length, padded)}


def translation(batch, length, padded):
    return text(batch, length, padded) | {"decoder_input_ids": _ids(batch, length // 2 + 3)}


def images(batch, length, padded):
    return {"pixel_values": torch.randn(batch, 3, 8 * length, 8 * length + 16)}


def fixed_images(batch, length, padded):
    return {"pixel_values": torch.randn(batch, 3, 16, 16)}


def captions(batch, length, padded):
    return text(batch, length, padded) | fixed_images(batch, length, padded)


def prompts_with_images(batch, length, padded):
    inputs = captions(batch, length + 16, padded)
    inputs["input_ids"][:, :16] = VOCABULARY - 1
    return inputs


def waves(batch, length, padded):
    return {"input_values": torch.randn(batch, 40 * length)}


def spectrograms(batch, length, padded):
    return {"input_values": torch.randn(batch, 16, 8)}


def speech(batch, length, padded):
    return {"input_features": torch.randn(batch, 8, 24), "decoder_input_ids": _ids(batch, length)}


@dataclasses.dataclass
class Architecture:
    inputs: Callable
    settings: dict = dataclasses.field(default_factory=dict)
    loader: str = "AutoModel"


def _encoder(**settings):
    return Architecture(text, SMALL | settings)


def decoder(**settings):
    return Architecture(text, SMALL | settings, "AutoModelForCausalLM")


def _translator(**settings):
    return Architecture(translation, SMALL | settings, "AutoModelForSeq2SeqLM")


def _convnet(**settings):
    return Architecture(images, settings)


ARCHITECTURES = {
    "bert": _encoder(),
    "roberta": _encoder(),
    "distilbert": _encoder(hidden_dim=48),
    "albert": _encoder(embedding_size=16),
    "electra": _encoder(embedding_size=16),
    "mpnet": _encoder(),
    "deberta-v2": _encoder(
        relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]
    ),
    "modernbert": _encoder(num_hidden_layers=2, local_attention=4, cls_token_id=2, sep_token_id=3),
    "roformer": _encoder(),
    "convbert": _encoder(embedding_size=32),
    "gpt2": decoder(),
    "gpt_neox": decoder(),
    "gptj": decoder(rotary_dim=4),
    "opt": decoder(ffn_dim=48, word_embed_proj_dim=32),
    "bloom": decoder(),
    "falcon": decoder(),
    "llama": decoder(**GROUPED),
    "mistral": decoder(**SLIDING),
    "qwen2": decoder(**GROUPED),
    "qwen3": decoder(**GROUPED),
    "gemma2": decoder(**SLIDING, num_hidden_layers=2),
    "gemma3_text": decoder(**SLIDING),
    "phi": decoder(),
    "phi3": decoder(),
    "olmo2": decoder(),
    "mixtral": decoder(**EXPERTS, num_local_experts=4),
    "qwen3_moe": decoder(**EXPERTS, num_experts=4),
    "mamba": decoder(state_size=4),
    "t5": _translator(**T5),
    "bart": _translator(**BART),
    "marian": _translator(**BART, decoder_vocab_size=VOCABULARY),
    "m2m_100": _translator(**BART),
    "vit": Architecture(fixed_images, SMALL | PATCHES),
    "beit": Architecture(fixed_images, SMALL | PATCHES | {"use_relative_position_bias": True}),
    "dinov2": Architecture(images, SMALL | {"image_size": 16, "patch_size": 8}),
    "swin": _convnet(embed_dim=8, depths=[2], num_heads=[2], window_size=2),
    "segformer": _convnet(
        num_encoder_blocks=1,
        depths=[1],
        sr_ratios=[2],
        hidden_sizes=[16],
        patch_sizes=[7],
        strides=[4],
        num_attention_heads=[2],
        mlp_ratios=[2],
    ),
    "resnet": _convnet(embedding_size=8, hidden_sizes=[32, 32], depths=[1, 1]),
    "convnext": _convnet(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "regnet": _convnet(embedding_size=8, hidden_sizes=[16], depths=[1], groups_width=8),
    "poolformer": _convnet(num_encoder_blocks=1, depths=[1], hidden_sizes=[16]),
    "wav2vec2": Architecture(waves, SMALL | WAVES),
    "hubert": Architecture(waves, SMALL | WAVES),
    "audio-spectrogram-transformer": Architecture(
        spectrograms, SMALL | {"patch_size": 4, "max_length": 16, "num_mel_bins": 8}
    ),
    "whisper": Architecture(
        speech,
        SMALL | BART | {"num_mel_bins": 8, "max_source_positions": 12},
        "AutoModelForSpeechSeq2Seq",
    ),
    "clip": Architecture(captions, TOWERS),
    "siglip": Architecture(captions, TOWERS),
    "llava": Architecture(
        prompts_with_images,
        TOWERS | {"image_token_index": VOCABULARY - 1, "vision_feature_layer": -1},
    ),
}


def build(name, architecture=None, changes=None):
    transformers = pytest.importorskip("transformers")
    architecture = architecture or ARCHITECTURES[name]
    settings = copy.deepcopy(architecture.settings | (changes or {}))
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some use TorchScript, which is deprecated.
        config = transformers.AutoConfig.for_model(name, **settings)
        model = getattr(transformers, architecture.loader).from_config(config)
    with torch.no_grad():
        for weight in model.parameters():  # As initialized, attention is all but uniform.
            weight += torch.randn_like(weight) * 0.1
    return model.eval()
