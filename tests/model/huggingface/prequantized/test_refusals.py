"""An unknown variant or a damaged checkpoint raises an error that names the cause."""

import pytest
import torch

from model.huggingface.prequantized.support import (
    DOWN,
    changed,
    group,
    load,
    mapped,
    setting,
    weights,
    without,
)

transformers = pytest.importorskip("transformers")


def first(value):
    return lambda x: x.flatten().index_fill(0, torch.tensor(0), value).view_as(x)


def adding(key, tensor):
    return {"tensors": lambda held: held.update({key: tensor})}


ONLINE = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}
REFUSED = {
    "gptq-3-bit": [
        ("'marlin'", setting(checkpoint_format="marlin")),
        ("'bitblas'", setting(format="bitblas")),
        ("Marlin's layout", setting(is_marlin_format=True)),
        ("gptq and gptq_v2", setting(format="gptq", checkpoint_format="gptq_v2")),
        ("`rotation`", setting(rotation="hadamard")),
        ("`activation`", setting(activation="w4a_nvfp4")),
        ("`adapter`", setting(adapter={"rank": 8})),
        ("`bits` is 5", setting(bits=5)),
        ("`bits` is '3'", setting(bits="3")),
        ("no `bits`", setting(bits=None)),
        ("`group_size` is 0", setting(group_size=0)),
        ("`dynamic` is", setting(dynamic=[1])),
        ("qweight has the shape .* with 4 bits", setting(bits=4)),
        ("qzeros has the shape .* groups of 64", setting(group_size=2**70)),
        ("GPTQModel before", setting(meta={"quantizer": ["gptqmodel:5.8.0"]})),
        ("no quantization config", {"config": lambda x: x.pop("quantization_config")}),
        (f"{DOWN}: its qzeros is missing", without(f"{DOWN}.qzeros")),
        (f"{DOWN}: its qweight is missing", without(f"{DOWN}.qweight")),
        (f"lacks {DOWN}.weight", without((f"{DOWN}.qweight", f"{DOWN}.qzeros"))),
        ("qweight is torch.float32", mapped("qweight", torch.Tensor.float)),
        ("qweight cannot have the shape", mapped("qweight", torch.flatten)),
        ("qweight cannot have the shape", mapped("qweight", lambda x: x.new_empty(0, 2**40))),
        ("scales has the shape", mapped("scales", torch.t)),
        (f"{DOWN}: its scales are not finite", mapped(f"{DOWN}.scales", first(torch.nan))),
        ("scales are not finite", mapped(f"{DOWN}.scales", first(torch.inf))),
        ("so large", mapped(f"{DOWN}.scales", lambda x: first(1e38)(x.float()))),
        (f"{DOWN}: its g_idx", mapped(f"{DOWN}.g_idx", first(2))),
        ("g_idx", mapped(f"{DOWN}.g_idx", first(-1))),
        ("g_idx", mapped(f"{DOWN}.g_idx", torch.zeros_like)),
        (r"weight is \(64, 63\), and the model", mapped(f"{DOWN}.g_idx", lambda x: x[1:])),
        ("and the model's is", {"config": lambda x: x.update(intermediate_size=2**40)}),
        ("has a bias", mapped(f"{DOWN}.bias", first(1))),
        ("float weight as well", adding(f"{DOWN}.weight", torch.zeros(64, 64))),
    ],
    "gptq-conv1d": [
        ("g_idx is missing", without("g_idx")),
        ("in the format gptq, not in gptq_v2", setting(checkpoint_format="gptq_v2")),
        ("in the format gptq_v2, not in gptq", mapped("qzeros", lambda x: x + 0x11111111)),
    ],
    "awq-experts": [
        ("'exllama'", setting(version="exllama")),
        ("'marlin'", setting(version="Marlin")),
        ("'gemv_fast'", setting(version="gemv_fast")),
        ("'llm-awq'", setting(backend="llm-awq")),
        ("`bits` is 8", setting(bits=8)),
        ("qzeros has the shape", setting(version="gemv")),
        ("groups of 64", setting(group_size=64)),
        ("scales are not finite", mapped("experts.1.w3.scales", first(torch.nan))),
        ("experts.1.w3: its scales is missing", without("1.w3.scales")),
    ],
    "awq-gemv": [("qzeros has the shape", setting(group_size=64))],
    "awq-scaled-activation": [
        ("scales are 0", mapped("act.scales", first(0))),
        ("95 scales", mapped("act.scales", lambda x: x[1:])),
    ],
    "compressed-g-idx": [
        ("'nvfp4-pack-quantized'", setting(format="nvfp4-pack-quantized")),
        ("'marlin-24'", setting(format="marlin-24")),
        ("'float-quantized'", group(format="float-quantized")),
        ("`type` is 'float'", weights(type="float")),
        ("'block'", weights(strategy="block")),
        ("`num_bits` is 16", weights(num_bits=16)),
        ("'sparse-24-bitmask'", setting(sparsity_config={"format": "sparse-24-bitmask"})),
        ("prunes experts", setting(moe_sparsity_config={"method": "novice"})),
        ("transforms the 'input'", setting(transform_config=ONLINE)),
        ("`input_activations` has 4 bits", group(input_activations={"num_bits": 4})),
        ("`kv_cache_scheme` has 4 bits", setting(kv_cache_scheme={"num_bits": 4})),
        ("none of the `config_groups`", setting(config_groups={})),
        ("in place of an object", setting(config_groups={"group_0": ["Linear"]})),
        ("weight_packed has the shape", weights(num_bits=8)),
        ("weight_scale has the shape", weights(group_size=16)),
        ("weight_packed has the shape", mapped("weight_shape", lambda x: x * 2**40)),
        ("weight_shape is not", mapped("weight_shape", torch.neg)),
        ("weight_zero_point is missing", without("weight_zero_point")),
        ("weight_g_idx is missing", without("weight_g_idx")),
        ("weight_g_idx has the shape", mapped("weight_g_idx", lambda x: x[1:])),
        ("g_idx does not put", mapped("weight_g_idx", lambda x: x * 0 - 1)),
    ],
    "compressed-mixed": [("not a regular expression", group(targets=["re:("]))],
    "compressed-w8a8": [
        (f"{DOWN}: its weight_scale is missing", without(f"{DOWN}.weight_scale")),
        ("do not fit in 4 bits", weights(num_bits=4)),
        ("float8", mapped(f"{DOWN}.weight", lambda x: x.to(torch.float8_e4m3fn))),
    ],
    "compressed-dense": [("weight is not finite", mapped(f"{DOWN}.weight", first(torch.nan)))],
}


@pytest.mark.parametrize(
    ("name", "cause", "change"),
    [pytest.param(name, *x, id=f"{name}: {x[0]}") for name in REFUSED for x in REFUSED[name]],
)
def test_refused(name, cause, change, tmp_path):
    with pytest.raises(ValueError, match=cause):
        load(changed(name, tmp_path, **change))


@pytest.mark.parametrize("file", ["quantize_config.json", "gptq_model-4bit-64g.safetensors"])
def test_a_file_that_was_cut_short(file, tmp_path):
    path = changed("gptq-older-layout", tmp_path) / file
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=file):
        load(path.parent)


def test_another_head_does_not_excuse_a_missing_layer(tmp_path):
    folder = changed("gptq-3-bit", tmp_path, **without((f"{DOWN}.qweight", f"{DOWN}.qzeros")))
    with pytest.raises(ValueError, match=r"lacks layers\.0\.mlp\.down_proj"):
        load(folder, model_class=transformers.AutoModel)
