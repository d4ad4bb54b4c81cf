"""Checkpoints that GPTQ's, AWQ's and compressed-tensors' own tools wrote run as they are."""

import json
import zlib

import pytest
import torch
from common import assert_equal, relative_error
from safetensors.torch import load_file
from weights.quantized.test_experts import on_packed_bytes

import remotetensor as rt
from model.huggingface.prequantized.support import (
    DOWN,
    FIXTURES,
    NAMES,
    changed,
    expected,
    load,
    logits,
    mapped,
    setting,
    weights,
    without,
)
from remotetensor.model.huggingface.prequantized.groups import unpack

transformers = pytest.importorskip("transformers")

# Their groups are of 16 columns, or run down a table, or an activation's scales are folded in.
HELD_AS_FLOATS = {
    ("gptqmodel-dynamic", "model.embed_tokens.weight"),
    ("gptqmodel-dynamic", f"{DOWN}.weight"),
    ("compressed-mixed", "model.layers.0.mlp.up_proj.weight"),
    ("awq-scaled-activation", "gpt_neox.layers.0.mlp.dense_4h_to_h.weight"),
}


def assert_gives_the_tools_logits(model, name):
    error = relative_error(logits(model, name), torch.tensor(expected(name)["logits"]))
    assert error < tolerance(name)


def assert_runs_on_packed_bytes(model, name):
    with on_packed_bytes() as profile:
        assert_gives_the_tools_logits(model, name)
    assert sum(profile.native[x] for x in ("linear", "addmm")) >= 5
    assert "dequantize" not in profile.native
    assert not {"linear", "addmm", "grouped_mm"} & set(profile.reasons)


def tolerance(name):
    """The tools round each weight to the dtype of its scale, and in float32 we do not."""
    config = json.loads((FIXTURES / name / "config.json").read_text())
    return 1e-2 if config["dtype"] == "bfloat16" else 1.5e-3


def weight_for(model, key):
    """The parameter that holds a checkpoint's weight, and that weight's values."""
    if ".experts." not in key:
        weight = model.get_parameter(key.replace("block_sparse_moe", "mlp"))
        return weight, weight.detach().to_torch()
    *_, expert, part, _ = key.split(".")
    stacks = model.model.layers[0].mlp.experts
    stack = stacks.down_proj if part == "w2" else stacks.gate_up_proj
    values = stack.detach().to_torch()[int(expert)]
    return stack, values if part == "w2" else values.chunk(2)[part == "w3"]


@pytest.mark.parametrize("name", NAMES)
def test_weights_are_the_tools_own_bit_for_bit(name):
    model, report = load(name, dtype="auto", output_loading_info=True)
    assert not any(report.values())
    assert not hasattr(model.config, "quantization_config")
    for key, checksum in expected(name)["checksums"].items():
        weight, values = weight_for(model, key)
        is_float = (name, key) in HELD_AS_FLOATS
        assert isinstance(weight, rt.QuantizedWeight) != is_float, key
        if not (is_float and name == "awq-scaled-activation"):
            assert zlib.crc32((values.float() + 0).contiguous().numpy().tobytes()) == checksum, key


@pytest.mark.parametrize("name", NAMES)
def test_runs_natively_and_round_trips(name, tmp_path):
    model = load(name)
    assert_runs_on_packed_bytes(model, name)
    rt.save_pretrained(model, tmp_path / "saved")
    again = rt.from_pretrained(tmp_path / "saved")
    assert_equal(logits(again, name), logits(model, name))
    for old, new in zip(model.parameters(), again.parameters(), strict=True):
        assert getattr(old, "block_format", None) == getattr(new, "block_format", None)


@pytest.mark.parametrize(
    ("name", "key", "format"),
    [
        ("gptq-3-bit", DOWN, "int4_f16_zero"),
        ("gptq-8-bit-rows", DOWN, "int8_f16"),
        ("gptqmodel-dynamic", "model.layers.0.self_attn.v_proj", "int8_f32_zero"),
        ("compressed-experts", "model.layers.0.self_attn.v_proj", "int4"),
        ("compressed-mixed", "model.embed_tokens", "int8"),
    ],
)
def test_takes_the_smallest_format(name, key, format):
    assert load(name).get_submodule(key).weight.block_format == format


@pytest.mark.parametrize("name", ["gptq-older-layout", "gptq-conv1d", "awq-experts"])
def test_captured(name):
    model = load(name, compile=True)
    for _ in range(4):
        assert_gives_the_tools_logits(model, name)
    report = rt.explain(model)
    assert report.replays and not report.reasons


@pytest.mark.parametrize("name", ["gptq-experts", "gptq-conv1d", "compressed-g-idx"])
def test_streamed(name):
    model = load(name, max_memory="22KiB")
    streamed = [x for x in model.parameters() if type(x).__name__ == "OffloadedWeight"]
    assert "int4" in {x.format for x in streamed}
    assert_runs_on_packed_bytes(model, name)


def test_asking_for_a_format_does_not_round_them_again():
    plain, asked = load("gptqmodel-v2"), load("gptqmodel-v2", weights="int4")
    assert isinstance(asked.model.embed_tokens.weight, rt.QuantizedWeight)
    assert_equal(*(x.get_submodule(DOWN).weight.to_torch() for x in (asked, plain)))


def test_transformers_saves_and_opens_its_floats(tmp_path):
    load("gptq-experts").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_gives_the_tools_logits(model, "gptq-experts")


@pytest.mark.parametrize("name", ["gptq-conv1d", "gptqmodel-dynamic"])
@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForSequenceClassification"])
def test_another_head(name, auto):
    whole, other = load(name), load(name, model_class=getattr(transformers, auto))
    assert_equal(other.base_model.state_dict(), whole.base_model.state_dict())


def as_older_awq(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMV"}
    (folder / "quant_config.json").write_text(json.dumps(settings))


def test_the_older_file_of_autoawq(tmp_path):
    as_older_awq(folder := changed("awq-gemv", tmp_path))
    assert_gives_the_tools_logits(load(folder), "awq-gemv")


def test_a_file_left_beside_a_float_model_is_ignored(tmp_path):
    folder = changed("gptq-older-layout", tmp_path)
    model = load(folder)
    model.model.norm.weight.data.mul_(2)
    model.save_pretrained(folder)
    assert_equal(load(folder).state_dict(), model.state_dict())


def unpack_zero_points(tensors):
    for key in [key for key in tensors if key.endswith("zero_point")]:
        rows = len(tensors[key.replace("zero_point", "scale")])
        tensors[key] = unpack(tensors[key].T, 4, rows).T.to(torch.int8) - 8


def rename(old, new):
    def change(held):
        for key in [key for key in held if old in key]:
            held[key.replace(old, new)] = held.pop(key)

    return change


OFFLINE = {"config_groups": {"R1": {"apply": [{"location": "weight_input"}]}}}
OLD_GPTQMODEL = {"meta": {"quantizer": ["optimum:1.24.0", "gptqmodel:2.2.0"]}}
SAME = {
    "no g_idx": ("gptq-3-bit", without("g_idx")),
    "a group wider than a row": ("gptq-8-bit-rows", setting(group_size=2**70)),
    "no prefix": ("gptq-conv1d", {"tensors": rename("transformer.", "")}),
    "float32 scales": ("gptq-3-bit", mapped("scales", torch.Tensor.float)),
    "an older GPTQModel": ("gptq-conv1d", setting(**OLD_GPTQMODEL)),
    "a head that is said to be tied": (
        "gptqmodel-dynamic",
        {"config": lambda x: x.update(tie_word_embeddings=True)},
    ),
    "a preference for a kernel": ("awq-experts", setting(backend="marlin")),
    "zero points that are not packed": ("compressed-g-idx", {"tensors": unpack_zero_points}),
    "no strategy": ("compressed-g-idx", weights(strategy=None)),
    "dense sparsity": ("compressed-g-idx", setting(sparsity_config={"format": "dense"})),
    "fused transforms": ("compressed-g-idx", setting(transform_config=OFFLINE)),
    "compression_config": (
        "compressed-w8a8",
        {"config": rename("quantization_config", "compression_config")},
    ),
}


@pytest.mark.parametrize("case", SAME)
def test_other_ways_to_write_the_same(case, tmp_path):
    name, change = SAME[case]
    assert_equal(load(changed(name, tmp_path, **change)).state_dict(), load(name).state_dict())


def test_symmetric_zero_points_that_an_older_gptqmodel_shifted_wrongly(tmp_path):
    """It subtracted the model's ones, of 4 bits, from a layer of 8."""
    settings = setting(bits=4, dynamic={".*": {"bits": 8}}, **OLD_GPTQMODEL)
    shifted = mapped("qzeros", lambda x: x + 0x01010101 - 0x11111111)
    folder = changed("gptq-8-bit-rows", tmp_path, **settings, **shifted)
    assert_equal(load(folder).state_dict(), load("gptq-8-bit-rows").state_dict())


def test_a_zero_point_of_0_wraps_within_its_field(tmp_path):
    """Only GPTQModel's borrows from the next."""
    key = "transformer.h.0.mlp.c_fc"
    zeros = mapped(f"{key}.qzeros", lambda x: x | 15)
    old, new = (
        load(x).get_submodule(key).weight.to_torch()
        for x in ("gptq-conv1d", changed("gptq-conv1d", tmp_path, **zeros))
    )
    held = load_file(FIXTURES / "gptq-conv1d" / "model.safetensors")
    old[:, ::8] += 8 * held[f"{key}.scales"][held[f"{key}.g_idx"]][:, ::8]
    assert_equal(new, old)


def test_activation_scales_of_one_leave_the_weight_quantized(tmp_path):
    name = "awq-scaled-activation"
    model = load(changed(name, tmp_path, **mapped("act.scales", torch.ones_like)))
    key = "gpt_neox.layers.0.mlp.dense_4h_to_h.weight"
    scales = load_file(FIXTURES / name / "model.safetensors")["gpt_neox.layers.0.mlp.act.scales"]
    assert model.get_parameter(key).format == "int4"
    assert_equal(model.state_dict()[key] / scales, load(name).state_dict()[key])


def test_floats_that_were_decompressed_are_not_rounded_again(tmp_path):
    folder = changed("compressed-dense", tmp_path, **setting(quantization_status="decompressed"))
    key = f"{DOWN}.weight"
    held = load_file(folder / "model.safetensors")[key]
    assert_equal(load(folder).state_dict()[key], held.float())


def test_rounding_that_is_left_out_is_named():
    with pytest.warns(UserWarning, match="kv_cache_scheme, input_activations"):
        rt.from_pretrained(FIXTURES / "compressed-w8a8")


@pytest.mark.parametrize("bits", range(1, 9))
def test_fields_of_any_width(bits):
    fields = torch.randint(2**bits, (37,), generator=torch.Generator().manual_seed(bits))
    stream = sum(field << bits * at for at, field in enumerate(fields.tolist()))
    data = bytearray(stream.to_bytes(-(-37 * bits // 32) * 4, "little"))
    assert_equal(
        unpack(torch.frombuffer(data, dtype=torch.int32)[None], bits, 37)[0], fields.byte()
    )
