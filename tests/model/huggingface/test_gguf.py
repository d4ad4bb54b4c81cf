"""A GGUF file runs in its own blocks, and gives the model that transformers expands it to."""

import struct
from pathlib import Path

import pytest
import torch
import transformers
from common import assert_equal, relative_error

import remotetensor as rt

gguf = pytest.importorskip("gguf")

from model.huggingface.gguf_files import HIDDEN, LAYOUTS, WIDTH, write  # noqa: E402

FIXTURES = Path(__file__).parents[2] / "fixtures"
TOKENS = torch.tensor([[2, 39, 7, 0, 16, 3], [3, 3, 31, 32, 8, 21]])


def load(file, **options):
    return rt.from_pretrained(file.parent, gguf_file=file.name, **options)


def expanded(file, loader="AutoModelForCausalLM", **options):
    model_class = getattr(transformers, loader)
    options["quantization_config"] = transformers.GgufConfig(dequantize=True)
    return model_class.from_pretrained(file.parent, gguf_file=file.name, **options)


def outputs(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(TOKENS, **more)[0]


def formats(model):
    named = model.named_parameters(remove_duplicate=False)
    return {name: x.block_format for name, x in named if isinstance(x, rt.QuantizedWeight)}


def assert_same_model(model, expected):
    assert (type(model), model.training) == (type(expected), False)
    assert_equal(dict(model.state_dict()), dict(expected.state_dict()))
    assert len(list(model.parameters())) == len(list(expected.parameters()))
    with rt.profile() as profile, rt.testing.precise_activations():
        assert relative_error(outputs(model), outputs(expected)) < 1e-3
    assert "dequantize" not in profile.native


@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() - {"gpt-oss", "mistral"}))
def test_each_architecture(name, tmp_path):
    layout = LAYOUTS[name]
    # transformers' newer path cannot join experts of two types.
    kinds = ("Q4_0",) if name == "qwen35moe" else ("Q4_0", "Q8_0", "Q4_1")
    file = write(tmp_path / "model.gguf", name, kinds)
    model = load(file, **layout.options)
    expected = expanded(file, layout.loader, **layout.options, **layout.unread)
    stored = {x.name: x for x in gguf.GGUFReader(file).tensors}
    if name == "gemma4":  # transformers reports this as missing, and leaves it at 1.
        scalar = torch.tensor(stored["blk.0.layer_output_scale.weight"].data)
        expected.model.layers[0].layer_scalar.copy_(scalar)
    assert_same_model(model, expected)
    differs = {"quantization_config"}
    settings = [
        {k: v for k, v in x.config.to_dict().items() if k not in differs} for x in (model, expected)
    ]
    assert settings[0] == settings[1]
    held = sum(x.numel() for x in model.parameters() if isinstance(x, rt.QuantizedWeight))
    assert held == sum(x.n_elements for x in stored.values() if x.tensor_type.name in kinds)


def test_mistral_is_stored_as_llama(tmp_path):
    """transformers reads its config, but then has no names for its tensors."""
    model, llama = (load(write(tmp_path / f"{x}.gguf", x)) for x in ("mistral", "llama"))
    assert type(model) is transformers.MistralForCausalLM
    assert_equal(outputs(model), outputs(llama))


def test_an_architecture_that_transformers_would_leave_random_is_refused(tmp_path):
    file, options = write(tmp_path / "model.gguf", "gpt-oss"), LAYOUTS["gpt-oss"].options
    assert expanded(file, output_loading_info=True, **options)[1]["missing_keys"]
    with pytest.raises(ValueError, match=r"missing: .*experts"):
        load(file, **options)


@pytest.mark.parametrize("name", ["Q4_K_M", "every-type"])
def test_what_llama_cpp_wrote(name):
    file = FIXTURES / f"llama-{name}.gguf"
    model, expected = rt.from_pretrained(file), expanded(file)
    assert sum(".layers." in name for name in formats(model)) == 7 * len(model.model.layers)
    with rt.profile() as profile:
        assert relative_error(outputs(model), outputs(expected)) < 2e-2
    assert profile.native["linear"] == 7 * len(model.model.layers) + 1
    assert "dequantize" not in profile.native


def test_layers_of_mixed_types_are_fused_as_our_own_are(tmp_path):
    file = write(tmp_path / "model.gguf", "llama")
    model = load(file, compile=True)
    own = rt.accelerate(expanded(file), weights="int4", compile=True)
    assert len({formats(model)[f"model.layers.0.self_attn.{x}_proj.weight"] for x in "qkv"}) == 3
    counts = []
    for each in (model, own):
        for _ in range(3):
            with rt.profile() as profile:
                outputs(each)
        assert rt.explain(each).replays and not profile.fallback
        counts.append(dict(profile.native))
    assert counts[0] == counts[1] and counts[0]["linear"] == 4 * 2 + 1
    assert relative_error(outputs(model), outputs(expanded(file))) < 1e-3


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_a_file_of_floats(name, kind, tmp_path):
    file = write(tmp_path / "model.gguf", name, (kind,))
    model, expected = load(file), expanded(file)
    assert model.dtype == expected.dtype and not formats(model)
    assert_equal(dict(model.state_dict()), dict(expected.state_dict()))
    assert set(formats(load(file, weights="int8")).values()) == {"int8"}


@pytest.mark.parametrize("name", ["gemma2", "qwen35", "gpt2"])
def test_another_dtype(name, tmp_path):
    file = write(tmp_path / "model.gguf", name)
    model, expected = load(file, dtype=torch.bfloat16), expanded(file).bfloat16()
    assert formats(model) == formats(load(file))
    assert_equal(dict(model.state_dict()), dict(expected.state_dict()))


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_another_class(name, tmp_path):
    file = write(tmp_path / "model.gguf", name)
    assert_same_model(load(file, model_class=transformers.AutoModel), expanded(file).base_model)
    with pytest.raises(ValueError, match=r"missing: score\.weight"):
        load(write(file, "llama"), model_class=transformers.AutoModelForSequenceClassification)


def test_it_streams_and_is_saved_in_its_blocks(tmp_path):
    file = write(tmp_path / "model.gguf", "llama")
    model, streamed = load(file), load(file, max_memory="24KiB")
    assert any(isinstance(x, rt.OffloadedWeight) for x in streamed.parameters())
    assert_equal(outputs(streamed), outputs(model))
    rt.save_pretrained(model, tmp_path / "saved")
    again = rt.from_pretrained(tmp_path / "saved")
    assert formats(again) == formats(model)
    assert_equal(outputs(again), outputs(model))


def test_stored_blocks_are_not_rounded_again(tmp_path):
    file = write(tmp_path / "model.gguf", "llama", ("Q8_0", "Q5_1", "F16"))
    stored = formats(load(file))
    with torch.inference_mode():
        found = formats(load(file, weights="int8"))
    assert stored.items() < found.items()
    assert {found[name] for name in found.keys() - stored.keys()} == {"int8"}


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"shapes": {"blk.1.ffn_up.weight": None}}, "missing: model.layers.1.mlp.up_proj"),
        ("qwen2", {"shapes": {"token_embd.weight": None}}, "missing: model.embed_tokens"),
        ("lfm2", {"shapes": {"blk.0.shortconv.conv.weight": None}}, "missing: .*conv.conv"),
        ("qwen3moe", {"shapes": {"blk.0.ffn_up_exps.weight": None}}, "gate_up_proj is missing"),
        ("qwen35moe", {"shapes": {"blk.0.ffn_up_exps.weight": None}}, "gate_up_proj has the shape"),
        ("llama", {"shapes": {"blk.0.ffn_up.weight": (WIDTH, HIDDEN)}}, "up_proj.* has the shape"),
        ("llama", {"settings": {"block_count": 1 << 30}}, "block_count is 1073741824"),
        ("llama", {"settings": {"block_count": 3}}, "missing: model.layers.2"),
        ("llama", {"settings": {"embedding_length": 1 << 30}}, "embedding_length is 1073741824"),
        ("llama", {"settings": {"embedding_length": "wide"}}, "embedding_length is 'wide'"),
        ("llama", {"settings": {"rope.freq_base": float("nan")}}, "freq_base is nan"),
        ("llama", {"settings": {"attention.head_count": 0}}, "makes no model"),
        ("llama", {"settings": {"attention.head_count_kv": 0}}, "makes no model"),
        ("qwen35", {"settings": {"ssm.inner_size": 1 << 30}}, "inner_size is 1073741824"),
        ("llama", {"settings": {"general.alignment": 48}}, "no power of two"),
        ("llama", {"settings": {"split.count": 3}}, "one of 3 parts"),
        ("llama", {"endianess": gguf.GGUFEndian.BIG, "kinds": ("F32",)}, "big-endian"),
    ],
)
def test_a_file_that_describes_no_model_is_refused(name, changes, cause, tmp_path):
    with pytest.raises(ValueError, match=f"model.gguf: .*{cause}"):
        load(write(tmp_path / "model.gguf", name, **changes), **LAYOUTS[name].options)


HUGE = struct.pack("<Q", 1 << 60)
# Some bytes of the header, how far past their end to write, and what.
DAMAGE = [
    (b"GGUF", -4, b"GGML", "not a GGUF file"),
    (b"GGUF", 0, b"\x09", "version 9"),
    (b"GGUF", 4, HUGE, "declares .* tensors"),
    (b"GGUF", 12, HUGE, "declares .* metadata keys"),
    (b"GGUF", 20, HUGE, "declares .* bytes in a name"),
    (b"general.architecture", -1, b"_", "names no architecture"),
    (b"general.architecture", 0, b"\x63", "unknown type 99"),
    (b"general.architecture", 4, HUGE, "truncated or damaged"),
    (b"general.architecture", 12, b"camel", "architecture camel is not supported"),
    (b"general.architecture", 12, b"\xff", "UTF-8"),
    (b"tokenizer.ggml.tokens", 8, HUGE, "declares .* strings"),
    (b"tokenizer.ggml.tokens", 4, b"\x05\0\0\0" + HUGE, "truncated or damaged"),
    (b"tokenizer.ggml.tokens", 4, b"\x09", "unknown type 9"),
    (b"tokenizer.ggml.bos", -3, b"eos", "twice"),
    (b"blk.1.attn_q", -8, b"0", "two tensors named"),
    (b"blk.0.attn_q.weight", 0, b"\xff\xff", "65535 dimensions"),
    (b"blk.0.attn_q.weight", 4, b"\x21", "blocks do not fill"),
    (b"blk.0.attn_q.weight", 12, HUGE, "truncated or damaged: 'blk.0.attn_q"),
    (b"blk.0.attn_q.weight", 20, b"\x63", "type 99"),
    (b"blk.0.attn_q.weight", 24, bytes(8), "overlaps"),
]


@pytest.mark.parametrize(("mark", "distance", "new", "cause"), DAMAGE)
def test_a_damaged_header_is_refused(mark, distance, new, cause, tmp_path):
    data = bytearray((file := write(tmp_path / "model.gguf", "llama")).read_bytes())
    at = data.index(mark) + len(mark) + distance
    data[at : at + len(new)] = new
    file.write_bytes(data)
    with pytest.raises(ValueError, match=f"model.gguf: .*{cause}"):
        load(file)


def test_a_truncated_file_is_refused(tmp_path):
    data = (file := write(tmp_path / "model.gguf", "llama")).read_bytes()
    for size in (0, *range(4, 3000, 97), len(data) - 1):
        file.write_bytes(data[:size])
        with pytest.raises(ValueError, match="truncated" if size else "not a GGUF file"):
            load(file)


def test_a_scale_that_is_not_finite_is_refused(tmp_path):
    file = write(tmp_path / "model.gguf", "llama")
    tensors = {x.name: x.data for x in gguf.GGUFReader(file, "r+").tensors}
    tensors["blk.1.attn_k.weight"][-1, :2] = 255
    with pytest.raises(ValueError, match=r"'blk.1.attn_k.weight' in .*NaN"):
        load(file)
