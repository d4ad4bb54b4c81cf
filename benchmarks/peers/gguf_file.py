"""Writes a transformers Llama as a file for llama.cpp, quantized by llama.cpp itself."""

import ctypes
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers.turns import import_peer
from remotetensor.cli.pretrained import load_pretrained


def exported(name: str, format: str, folder: Path) -> Path:
    """A pretrained model's file, which is written once."""
    file = folder / f"{Path(name).name}-{format}.gguf"
    if not file.exists():
        write_quantized(load_pretrained(name, torch.float32), format, file)
    return file


def write_quantized(model: Any, format: str, file: Path) -> float:
    """Returns how long the quantizer took, from a file of floats."""
    llama_cpp = import_peer("llama_cpp")
    file.parent.mkdir(parents=True, exist_ok=True)
    floats = file.with_suffix(".float32.gguf")
    write_floats(model, floats)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
    settings.nthread, start = torch.get_num_threads(), time.perf_counter()
    failed = llama_cpp.llama_model_quantize(bytes(floats), bytes(file), ctypes.byref(settings))
    seconds = time.perf_counter() - start
    floats.unlink()
    if failed:
        raise RuntimeError(f"llama.cpp could not quantize to {format}")
    return seconds


def write_floats(model: Any, file: Path) -> None:
    gguf, config = import_peer("gguf"), model.config
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")  # It is given tokens, not text.

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _interleaved(weight, config.head_dim)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleaved(weight: torch.Tensor, head_size: int) -> torch.Tensor:
    """llama.cpp rotates neighbouring features, where transformers pairs a head's two halves."""
    halves = weight.view(-1, 2, head_size // 2, weight.size(1))
    return halves.transpose(1, 2).reshape(weight.shape)
