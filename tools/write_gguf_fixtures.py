"""Writes the tests' GGUF files with llama.cpp's `llama-quantize`, which has to be on the PATH.

python -m tools.write_gguf_fixtures
"""

import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy
import torch
import transformers

from benchmarks.peers.gguf_file import write_floats
from remotetensor.weights.quantized.gguf_blocks import QUANTIZED_KINDS

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"

# These have 256 columns, as most types need. The other layers have 32.
WIDE_LAYERS = ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up")
# llama-quantize cannot write it.
KINDS = [kind for kind in QUANTIZED_KINDS if kind != "NVFP4"]


def llama(layers: int, is_tied: bool) -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=40,
        hidden_size=256,
        intermediate_size=32,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        tie_word_embeddings=is_tied,
        initializer_range=0.05,
    )
    return transformers.LlamaForCausalLM(config)


def write_importances(floats: Path, file: Path) -> None:
    """The types of one and two bits cannot be made without them."""
    writer = gguf.GGUFWriter(file, "imatrix")
    writer.add_array("imatrix.datasets", ["ones"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for tensor in gguf.GGUFReader(floats).tensors:
        cols = int(tensor.shape[0])
        writer.add_tensor(f"{tensor.name}.in_sum2", numpy.ones((1, cols), numpy.float32))
        writer.add_tensor(f"{tensor.name}.counts", numpy.ones((1, 1), numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(folder: str, name: str, mixture: str, *options: str) -> None:
    command = ["llama-quantize", *options, "floats.gguf", str(FIXTURES / name), mixture, "1"]
    subprocess.run(command, cwd=folder, check=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        floats = Path(folder, "floats.gguf")
        write_floats(llama(2, is_tied=True), floats)
        quantize(folder, "llama-Q4_K_M.gguf", "Q4_K_M")

        layers = -(-len(KINDS) // len(WIDE_LAYERS))
        write_floats(llama(layers, is_tied=False), floats)
        write_importances(floats, Path(folder, "ones.gguf"))
        options = ["--imatrix", "ones.gguf", "--output-tensor-type", "f16"]
        names = (f"blk.{layer}.{name}" for layer in range(layers) for name in WIDE_LAYERS)
        for name, kind in zip(names, KINDS, strict=False):
            options += ["--tensor-type", f"{name}={kind}"]
        quantize(folder, "llama-every-type.gguf", "Q4_0", *options)


if __name__ == "__main__":
    main()
