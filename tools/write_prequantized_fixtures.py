"""Writes tests/fixtures/prequantized: tiny checkpoints, quantized by each format's own tool.

    PYTHONPATH=FOLDER python tools/write_prequantized_fixtures.py TOOL

The tools want other versions of torch and transformers, so each goes in a folder, with
`pip install --no-deps --target FOLDER`:

    auto-gptq            auto-gptq==0.7.1
    gptqmodel            gptqmodel==7.7.0 pypcre logbar device-smi tokenicer defuser
    autoawq              autoawq==0.2.9
    compressed-tensors   compressed-tensors==0.21.0 loguru
    older-compressed     compressed-tensors==0.12.2 frozendict loguru, which still writes g_idx

This calls their quantizers and packers on each layer, and not their whole pipelines, which need
more than a small machine has. It spells out the configs of AutoGPTQ and AutoAWQ itself.
Beside a checkpoint, expected.json has the tool's version, the CRC-32 of each weight as the tool
dequantizes it, and the logits that those weights give in float32.
"""

import argparse
import copy
import importlib.metadata
import importlib.util
import json
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures" / "prequantized"
TOKENS = [3, 30, 7, 19, 0, 12]
SIZES = {"vocab_size": 32, "num_hidden_layers": 1, "bos_token_id": 1, "eos_token_id": 2}
SIZES |= {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 16}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"intermediate_size": 64, "num_key_value_heads": 2},
    "qwen2": {"intermediate_size": 96, "num_key_value_heads": 2},
    "mixtral": {"intermediate_size": 64, "num_key_value_heads": 2, "num_local_experts": 3},
    "gpt2": {"n_inner": 64},
    "gpt_neox": {"intermediate_size": 96},
}


class Fixture:
    """A model, and the layers of its checkpoint, in which each expert has its own."""

    def __init__(self, kind: str, dtype: torch.dtype = torch.float16, tied: bool = True) -> None:
        torch.manual_seed(0)
        settings = SIZES | MODELS[kind] | {"tie_word_embeddings": tied}
        config = transformers.AutoConfig.for_model(kind, **settings)
        self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        for name, parameter in self.model.named_parameters():
            if parameter.dim() > 1 or name.endswith("bias"):
                parameter.normal_(std=0.12)
        self.layers = copy.deepcopy(self.model)
        if kind == "mixtral":
            self._split_experts(self.layers.model.layers[0])
        self.dequantized: dict[str, Tensor] = {}

    @staticmethod
    def _split_experts(layer: Any) -> None:
        def linear(weight: Tensor) -> nn.Linear:
            module = nn.Linear(weight.size(1), weight.size(0), bias=False)
            module.weight = nn.Parameter(weight.clone())
            return module

        stacks = layer.mlp.experts
        experts = (
            nn.ModuleDict({"w1": linear(gate), "w3": linear(up), "w2": linear(down)})
            for both, down in zip(stacks.gate_up_proj, stacks.down_proj, strict=True)
            for gate, up in [both.chunk(2)]
        )
        layer.block_sparse_moe = nn.ModuleDict(
            {"gate": layer.mlp.gate, "experts": nn.ModuleList(experts)}
        )
        del layer.mlp

    def linears(self, *skipped: str) -> Iterator[tuple[str, Any]]:
        for name, module in list(self.layers.named_modules()):
            is_tied = module is self.layers.get_output_embeddings() and self.is_tied
            if isinstance(module, nn.Linear | Conv1D) and not (is_tied or name.endswith(skipped)):
                yield name, module

    @property
    def is_tied(self) -> bool:
        return bool(self.model.config.tie_word_embeddings)

    def replace(self, name: str, packed: nn.Module, values: Tensor) -> None:
        """`values` is [outputs, inputs]."""
        is_transposed = isinstance(self.layers.get_submodule(name), Conv1D | nn.Embedding)
        self.dequantized[f"{name}.weight"] = values.T if is_transposed else values
        self.layers.set_submodule(name, packed)

    def _reference(self, tensors: dict[str, Tensor]) -> Any:
        floats = {key: x.float() for key, x in (tensors | self.dequantized).items()}
        config = copy.deepcopy(self.model.config)
        kind = type(self.model)
        return kind.from_pretrained(None, config=config, state_dict=floats, dtype=torch.float32)

    def write(self, name: str, tool: str, settings: dict[str, Any], beside: bool = False) -> Any:
        """`beside` puts the settings and the weights where AutoGPTQ's `save_quantized` once did."""
        folder = FIXTURES / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        tensors = {key: x.contiguous().clone() for key, x in self.layers.state_dict().items()}
        if self.is_tied:
            for key in self.model.all_tied_weights_keys:
                del tensors[key]
        base = settings["model_file_base_name"] if beside else "model"
        save_file(tensors, folder / f"{base}.safetensors", {"format": "pt"})
        config = self.model.config.to_diff_dict() | {"architectures": [type(self.model).__name__]}
        reference = self._reference(tensors)
        for module, activation in self.layers.named_modules():
            if type(activation).__name__ == "ScaledActivation":
                reference.set_submodule(module, activation.float())
        logits = reference(torch.tensor([TOKENS])).logits[0, -1]
        expected = {
            "tool": f"{tool} {importlib.metadata.version(tool)}",
            "checksums": {key: checksum(x) for key, x in self.dequantized.items()},
            "tokens": TOKENS,
            "logits": [round(x, 5) for x in logits.tolist()],
        }
        files = {"config": config, "quantize_config": settings, "expected": expected}
        if not beside:
            config["quantization_config"] = files.pop("quantize_config")
        for stem, contents in files.items():
            (folder / f"{stem}.json").write_text(json.dumps(contents) + "\n")


def checksum(values: Tensor) -> int:
    """Adding 0 makes a negative zero positive."""
    return zlib.crc32((values.float() + 0).contiguous().numpy().tobytes())


def import_only_submodules(package: str) -> None:
    """Its `__init__` imports models that today's transformers no longer has."""
    spec: Any = importlib.util.find_spec(package)
    sys.modules[package] = importlib.util.module_from_spec(spec)


def features(layer: Any) -> tuple[int, ...]:
    """Inputs and outputs."""
    return tuple(layer.weight.shape if isinstance(layer, Conv1D) else layer.weight.T.shape)


def inputs_of(name: str, layer: Any) -> Tensor:
    """An expert's gate and up projections see the same ones, as they do in a model."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.replace("w3", "w1").encode()))
    inputs = torch.randn(257, features(layer)[0], generator=generator)
    return (inputs[1:] * inputs[0].exp()).unsqueeze(0)


def auto_gptq() -> None:
    import_only_submodules("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    def write(name: str, kind: str, bits: int, group: int, ordered: bool, sym: bool) -> None:
        fixture = Fixture(kind)
        for module, layer in fixture.linears():
            gptq = GPTQ(layer)
            gptq.quantizer.configure(bits, perchannel=True, sym=sym, mse=False)
            gptq.add_batch(inputs_of(module, layer), None)
            with mock.patch("torch.cuda.synchronize"):
                scales, zeros, g_idx = gptq.fasterquant(group_size=group, actorder=ordered)
            # Its models give every layer a bias, which is 0 where the float layer had none.
            packed = QuantLinear(bits, group, *features(layer), bias=True)
            packed.pack(layer, scales, zeros, g_idx)
            bias, packed.bias = packed.bias, None
            fixture.replace(module, packed, packed(torch.eye(packed.infeatures).half()).T)
            packed.bias = bias
        settings = {"bits": bits, "group_size": group, "desc_act": ordered, "sym": sym}
        if beside := kind == "qwen2":
            more = {"model_file_base_name": f"gptq_model-{bits}bit-{group}g"}
        else:
            more = {"quant_method": "gptq"}
        fixture.write(f"gptq-{name}", "auto-gptq", settings | more, beside)

    write("older-layout", "qwen2", 4, 64, ordered=True, sym=False)
    write("conv1d", "gpt2", 4, 32, ordered=True, sym=True)
    write("experts", "mixtral", 4, 32, ordered=True, sym=True)
    write("3-bit", "llama", 3, 32, ordered=False, sym=False)
    write("8-bit-rows", "llama", 8, -1, ordered=True, sym=True)


def gptqmodel() -> None:
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear, TorchQuantEmbeddings
    from gptqmodel.quantization.gptq import GPTQ
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def write(name: str, tied: bool, **options: Any) -> None:
        fixture = Fixture("llama", tied=tied)
        config = QuantizeConfig(lm_head=not tied, offload_to_disk=False, **options)
        layers, table = dict(fixture.linears()), fixture.layers.model.embed_tokens
        if not tied:  # It quantizes a table as the layer that takes one-hot inputs.
            layers["model.embed_tokens"] = nn.Linear(len(table.weight), table.embedding_dim, False)
            layers["model.embed_tokens"].weight = nn.Parameter(table.weight.T)
        for module, layer in layers.items():
            is_table = module.endswith("embed_tokens")
            if (overrides := config.dynamic_get(module)) is False:
                continue
            layer.weight[2::7].abs_()  # Their zero point is 0, from which version 1 subtracts 1.
            own = QuantizeConfig(offload_to_disk=False, **options | (overrides or {}))
            gptq = GPTQ(layer, own)
            gptq.quantizer.configure(perchannel=True)
            gptq.add_batch(inputs_of(module, layer), None)
            weight, scales, zeros, g_idx, *_ = gptq.quantize()
            layer.weight.copy_(weight)
            shape = dict(zip(("in_features", "out_features"), features(layer), strict=True))
            fields = {x: getattr(own, x) for x in ("bits", "group_size", "sym", "desc_act")}
            kind = TorchQuantEmbeddings if is_table else TorchLinear
            packed = kind(**fields, **shape, bias=False, pack_dtype=own.pack_dtype)
            packed.pack_original(table if is_table else layer, scales, zeros, g_idx)
            fixture.replace(module, packed, packed.dequantize_weight().T)
            if config.format == "gptq":
                convert_gptq_v2_to_v1_format_module(packed, config)
        settings = config.to_dict()
        settings["meta"] = {"quantizer": [f"gptqmodel:{importlib.metadata.version('gptqmodel')}"]}
        fixture.write(f"gptqmodel-{name}", "gptqmodel", settings)

    dynamic = {
        r"-:.*\.k_proj": {},
        r"+:.*\.v_proj": {"bits": 8, "group_size": 64},
        r".*\.gate_proj": {"bits": 2},
        r".*\.up_proj": {"bits": 3},
        r".*\.down_proj": {"group_size": 16},
    }
    write("dynamic", False, group_size=32, sym=False, desc_act=True, dynamic=dynamic)
    write("v2", True, group_size=32, sym=False, format="gptq_v2", pack_dtype=torch.int16)


def autoawq() -> None:
    import_only_submodules("awq")
    sys.modules["datasets"] = mock.Mock()
    from awq.quantize.quantizer import AwqQuantizer
    from awq.quantize.scale import apply_scale
    from awq.utils.packing_utils import dequantize_gemm

    def write(name: str, kind: str, version: str, group: int, *skipped: str) -> None:
        fixture = Fixture(kind)
        if kind == "gpt_neox":
            scales = (torch.rand(96) + 0.5).half()
            apply_scale(fixture.layers.gpt_neox.layers[0].mlp, [("act", ["dense_4h_to_h"], scales)])
        quantizer = AwqQuantizer.__new__(AwqQuantizer)
        vars(quantizer).update(w_bit=4, group_size=group, zero_point=True, version=version)
        for module, layer in fixture.linears(*skipped):
            quantizer._apply_quant(fixture.layers, {module: layer})
            packed = fixture.layers.get_submodule(module)
            # Only a GPU dequantizes GEMV, but the quantizer leaves its values in the float layer.
            values = layer.weight
            if version == "gemm":
                values = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group).T
            fixture.replace(module, packed, values)
        settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
        settings |= {"version": version, "modules_to_not_convert": list(skipped) or None}
        fixture.write(f"awq-{name}", "autoawq", settings)

    write("experts", "mixtral", "gemm", 32, "gate", "k_proj")
    write("scaled-activation", "gpt_neox", "gemm", 32)
    write("gemv", "llama", "gemv", 32)


def write_compressed(name: str, fixture: Fixture, groups: list[Any], **options: Any) -> None:
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams

    named = {f"group_{index}": group for index, group in enumerate(groups)}
    ignored = ["lm_head"] if fixture.is_tied else []
    config = ct.QuantizationConfig(config_groups=named, ignore=ignored, **options)
    ct.apply_quantization_config(fixture.layers, config)
    for module, layer in fixture.layers.named_modules():
        for key, parameter in layer.named_parameters(recurse=False):
            if key in ("input_scale", "k_scale", "v_scale"):
                parameter.fill_(0.05)
        if (args := getattr(getattr(layer, "quantization_scheme", None), "weights", None)) is None:
            continue
        weight, order = layer.weight, {}
        if hasattr(layer, "weight_g_idx"):
            layer.weight_g_idx.copy_(torch.randperm(weight.size(1)) // args.group_size)
            weight, order = weight[:, layer.weight_g_idx.argsort()], {"g_idx": layer.weight_g_idx}
        shape = layer.weight_scale.shape
        scale, zero = calculate_qparams(*weight.reshape(*shape, -1).aminmax(dim=-1), args)
        layer.weight_scale.copy_(scale)
        layer.weight_zero_point.copy_(zero)
        layer.quantization_status = ct.QuantizationStatus.FROZEN
        factors = layer.weight_scale, layer.weight_zero_point
        values = ct.fake_quantize(layer.weight, *factors, args, **order)
        fixture.dequantized[f"{module}.weight"] = values
    compressor = ModelCompressor.from_pretrained_model(
        fixture.layers, quantization_format=options.get("format")
    )
    if options.get("format") != "dense":
        compressor.compress_model(fixture.layers)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text("{}")
        compressor.update_config(folder)
        settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    fixture.write(f"compressed-{name}", "compressed-tensors", settings)


def scheme(target: str, bits: int, inputs: Any = None, **weights: Any) -> dict[str, Any]:
    weights |= {"num_bits": bits}
    return {"targets": [target], "weights": weights, "input_activations": inputs}


def compressed_tensors() -> None:
    mixed = [
        scheme("Linear", 4, group_size=32, symmetric=False),
        scheme("Embedding", 8, strategy="channel"),
        scheme("re:.*[qk]_proj", 8, strategy="channel", symmetric=False),
        scheme("model.layers.0.self_attn.k_proj", 4, strategy="tensor", symmetric=False),
        scheme("re:.*v_proj", 6, group_size=32),
        scheme("re:.*up_proj", 3, group_size=16, symmetric=False),
    ]
    write_compressed("mixed", Fixture("llama", torch.bfloat16, tied=False), mixed)
    experts = [scheme("Linear", 4, group_size=32)]
    write_compressed("experts", Fixture("mixtral", torch.bfloat16), experts)
    w8a8 = [scheme("Linear", 8, {"num_bits": 8, "strategy": "tensor"}, strategy="channel")]
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    write_compressed("w8a8", Fixture("llama"), w8a8, kv_cache_scheme=cache)
    dense = [scheme("Linear", 4, group_size=32, symmetric=False)]
    write_compressed("dense", Fixture("llama", torch.bfloat16), dense, format="dense")


def older_compressed() -> None:
    ordered = [scheme("Linear", 4, group_size=32, actorder="group", symmetric=False)]
    write_compressed("g-idx", Fixture("llama"), ordered)


if __name__ == "__main__":
    writers = [auto_gptq, gptqmodel, autoawq, compressed_tensors, older_compressed]
    tools = {writer.__name__.replace("_", "-"): writer for writer in writers}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tool", choices=tools)
    with torch.no_grad():
        tools[parser.parse_args().tool]()
