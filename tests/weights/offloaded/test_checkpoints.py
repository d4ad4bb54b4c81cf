import gc
import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import remotetensor as rt
from remotetensor.model import checkpoints
from remotetensor.model.transaction import transact

from .support import LAYER, WIDTH, assert_close, disk_used, offloaded, on_meta, stack, tiny_llama

PROMPT = torch.tensor([[5, 17, 3]])


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_a_meta_model_streams_from_its_checkpoint(tmp_path, device, stored, shard_size):
    tiny_llama().to(stored).save_pretrained(tmp_path, max_shard_size=shard_size)
    plain, files = (
        type(tiny_llama()).from_pretrained(tmp_path, dtype=torch.float32),
        contents(tmp_path),
    )
    model = rt.accelerate(on_meta(tiny_llama), device, max_memory="64KiB", checkpoint=tmp_path)
    assert {str(tmp_path) in repr(weight) for weight in offloaded(model)} == {True}
    with torch.no_grad():
        assert_close(model(PROMPT).logits, plain(PROMPT).logits)
        for network in (model, plain):
            network.lm_head.weight.mul_(2)
        assert_close(model(PROMPT).logits, plain(PROMPT).logits)
    torch.testing.assert_close(rt.restore(model).state_dict(), plain.state_dict())
    assert contents(tmp_path) == files


@torch.no_grad()
def test_a_checkpoint_may_have_a_head_be_quantized_or_be_the_offload_dir(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    expected = rt.accelerate(tiny_llama().model, weights="int8")(PROMPT)[0]
    model = on_meta(tiny_llama).model
    rt.accelerate(model, weights="int8", max_memory="32KiB", offload_dir=tmp_path)
    assert {weight.format for weight in offloaded(model)} == {"int8"}
    assert_close(model(PROMPT)[0], expected)


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (
            lambda f: os.truncate(f, 5000),
            ValueError,
            "truncated, damaged or not a safetensors file",
        ),
        (lambda f: f.write_text("weights"), ValueError, "not a safetensors file"),
        (lambda f: f.unlink(), FileNotFoundError, "has no safetensors file"),
        (
            lambda f: safetensors.torch.save_file(stack(3).state_dict(), f),
            ValueError,
            "has no 3.weight",
        ),
        (
            lambda f: safetensors.torch.save_file({"0.weight": torch.ones(2)}, f),
            ValueError,
            r"0.weight is \(2,\) in the file",
        ),
        (
            lambda f: f.with_name("b.safetensors").write_bytes(f.read_bytes()),
            ValueError,
            "is in both",
        ),
        (
            lambda f: f.with_name("model.safetensors.index.json").write_text("[]"),
            ValueError,
            "not the index",
        ),
        (
            lambda f: f.with_name("model.safetensors.index.json").write_text("[" * 100_000),
            ValueError,
            "not the index",
        ),
        (
            lambda f: f.with_name("model.safetensors.index.json").write_text(
                json.dumps({"weight_map": {"0.weight": f.name, "1.weight": "lost.safetensors"}})
            ),
            FileNotFoundError,
            "names a missing shard.*lost.safetensors",
        ),
        (lambda f: (f.unlink(), os.mkfifo(f)), ValueError, "not a regular file"),
    ],
)
def test_a_bad_checkpoint_leaves_the_model_as_it_was(tmp_path, damage, error, message):
    safetensors.torch.save_file(stack(4).state_dict(), tmp_path / "a.safetensors")
    damage(tmp_path / "a.safetensors")
    model = on_meta(lambda: stack(4))
    with pytest.raises(error, match=message):
        rt.accelerate(model, max_memory=2 * LAYER, checkpoint=tmp_path)
    assert all(p.is_meta for p in model.parameters())


def write_raw(path, header, size, length=None):
    """A file whose tensors are zeros that take no room."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes((len(text) if length is None else length).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + size)
    return path


def entry(dtype="F32", shape=(2, 2), offsets=(0, 16)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


DAMAGED_HEADERS = {
    "a huge length": ({}, 16, 2**64 - 1, "header claims 18446744073709551615 bytes"),
    "a long length in a long file": ({}, 2**32, 2**31, "header claims"),
    "not JSON": (b"{'weight'", 16, None, "not JSON"),
    "not text": (b"\xff\xfe", 16, None, "utf-8"),
    "deeply nested": (b"[" * 100_000, 16, None, "recursion"),
    "a list": ([], 16, None, "not a JSON object"),
    "a repeated key": (b'{"weight": 1, "weight": 2}', 16, None, "'weight' twice"),
    "no fields": ({"weight": 3}, 16, None, "weight does not have a dtype"),
    "three offsets": ({"weight": entry(offsets=[0, 8, 16])}, 16, None, "two offsets"),
    "a negative offset": ({"weight": entry(offsets=[-16, 0])}, 16, None, "impossible offsets"),
    "reversed offsets": ({"weight": entry(offsets=[16, 0])}, 16, None, "impossible offsets"),
    "a fractional offset": ({"weight": entry(offsets=[0.0, 16])}, 16, None, "impossible offsets"),
    "a negative shape": ({"weight": entry(shape=[-2, -2])}, 16, None, "impossible shape"),
    "a long shape": ({"weight": entry(shape=[2**62] * 100_000)}, 16, None, "impossible shape"),
    "too few bytes": ({"weight": entry(offsets=[0, 12])}, 12, None, r"\(2, 2\), in 12 bytes"),
    "an overlap": ({"weight": entry(), "other": entry()}, 16, None, "other starts at byte"),
    "a gap": ({"weight": entry(offsets=[4, 20])}, 20, None, "weight starts at byte"),
    "past the end": ({"weight": entry()}, 15, None, "tensors end at byte"),
    "bytes left over": ({"weight": entry()}, 17, None, "tensors end at byte"),
}


@pytest.mark.parametrize("name", DAMAGED_HEADERS)
def test_a_damaged_header_is_explained(tmp_path, name):
    *raw, message = DAMAGED_HEADERS[name]
    path = write_raw(tmp_path / "a.safetensors", *raw)
    with pytest.raises(ValueError, match=f"a.safetensors is truncated, damaged.*{message}"):
        rt.accelerate(nn.Linear(2, 2, False, "meta"), checkpoint=path)


@pytest.mark.parametrize("device", ["cpu", "npu"])
@torch.no_grad()
@pytest.mark.slow
def test_a_file_larger_than_memory(tmp_path, device):
    size = 4 * 2048**2
    count = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // size
    header = {
        f"{i}.weight": entry(shape=[2048, 2048], offsets=[i * size, (i + 1) * size])
        for i in range(count)
    }
    path = write_raw(tmp_path / "a.safetensors", header, count * size - 4)
    with path.open("ab") as file:
        file.write(torch.tensor(3.0).numpy().tobytes())
    model = nn.Sequential(*(nn.Linear(2048, 2048, False, "meta") for _ in range(count)))
    rt.accelerate(model, device, max_memory=2 * size, checkpoint=path)
    assert model[-1](torch.ones(2048))[-2:].tolist() == [0, 3]
    assert model.state_dict()[f"{count - 1}.weight"][-1, -2:].tolist() == [0, 3]


def test_a_large_weight_is_converted_in_pieces(tmp_path):
    state = {key: torch.randn(1500, 1501).bfloat16() for key in "abc"}
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    model = rt.accelerate(module_of(torch.float32, (1500, 1501)), checkpoint=tmp_path)
    assert all(torch.equal(model.state_dict()[key], state[key].float()) for key in state)


@pytest.mark.slow
def test_a_process_keeps_within_its_limit_unasked(tmp_path):
    size = 2 * 4096**2
    header = {
        f"{i}.weight": entry("BF16", [4096, 4096], [i * size, (i + 1) * size]) for i in range(12)
    }
    path = write_raw(tmp_path / "a.safetensors", header, 12 * size)
    code = f"""
import re, resource, torch, remotetensor as rt
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, False, "meta") for _ in range(12)))
used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + (600 << 20), -1))
rt.accelerate(model, checkpoint={str(path)!r})
with torch.no_grad():
    assert not model(torch.ones(4096)).any()
print(sum(isinstance(weight, rt.OffloadedWeight) for weight in model.parameters()))
"""
    assert int(subprocess.check_output([sys.executable, "-c", code])) in (6, 7)


def test_converted_entries_wait_on_disk(tmp_path):
    safetensors.torch.save_file(stack().bfloat16().state_dict(), tmp_path / "a.safetensors")
    model = rt.accelerate(on_meta(stack), max_memory=3 * LAYER, offload_dir=tmp_path)
    state = model.state_dict()
    assert disk_used(tmp_path) == len(offloaded(model)) > 15
    torch.testing.assert_close(state, stack().bfloat16().float().state_dict(), rtol=0, atol=0)


def module_of(dtype, shape):
    """Two matrices, of which one can stay, and a buffer."""
    model = nn.Module()
    for name in "ab":
        blank = torch.empty(shape, dtype=dtype, device="meta")
        model.register_parameter(name, nn.Parameter(blank, requires_grad=False))
    model.register_buffer("c", torch.empty(shape, dtype=dtype, device="meta"))
    return model


DTYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
    complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2"""


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("name", DTYPES.split())
def test_every_dtype_is_read(tmp_path, name, device):
    dtype, path = getattr(torch, name), tmp_path / "a.safetensors"
    bits = {
        key: torch.randint(2 if name == "bool" else 256, (8, 8 * dtype.itemsize), dtype=torch.uint8)
        for key in "abc"
    }
    safetensors.torch.save_file({key: value.view(dtype) for key, value in bits.items()}, path)
    model = module_of(dtype, (8, 8))
    rt.accelerate(model, device, max_memory=2 * bits["a"].nbytes, checkpoint=path)
    assert len(offloaded(model)) == 2
    for state in (model.state_dict(), rt.restore(model).state_dict()):
        assert {value.dtype for value in state.values()} == {dtype}
        assert all(torch.equal(state[key].cpu().view(torch.uint8), bits[key]) for key in bits)


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        (torch.float8_e4m3fn, torch.float32),
        (torch.float8_e5m2fnuz, torch.bfloat16),
        (torch.float8_e8m0fnu, torch.float32),
        (torch.uint16, torch.int64),
        (torch.complex64, torch.complex128),
    ],
)
def test_a_dtype_is_converted_as_torch_would(tmp_path, stored, wanted):
    state = {key: (torch.rand(8, 8) * 100).to(stored) for key in "abc"}
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    model = rt.accelerate(
        module_of(wanted, (8, 8)), max_memory=128 * wanted.itemsize, checkpoint=tmp_path
    )
    assert len(offloaded(model)) == 2
    assert all(torch.equal(model.state_dict()[key], state[key].to(wanted)) for key in state)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (entry("F6_E2M3", [2, 2], [0, 3]), "F6_E2M3 .* which torch cannot hold"),
        (entry("F4", [2, 3], [0, 3]), r"F4 of the shape \(2, 3\), which torch cannot hold"),
        (entry("F128", [2, 2], [0, 64]), "F128 .* which torch cannot hold"),
        (entry("F4", [2, 2], [0, 2]), "F4 in the file, and torch.float32 in the model"),
        (entry("C64", [2, 2], [0, 32]), "C64 in the file, and torch.float32 in the model"),
    ],
)
def test_a_dtype_that_cannot_be_read_matters_only_if_it_is_needed(tmp_path, stored, message):
    size = stored["data_offsets"][1]
    path = write_raw(tmp_path / "a.safetensors", {"weight": stored}, size)
    with pytest.raises(ValueError, match=f"weight is {message}"):
        rt.accelerate(nn.Linear(2, 2, False, "meta"), checkpoint=path)
    write_raw(path, {"other": stored, "weight": entry(offsets=[size, size + 16])}, size + 16)
    assert not rt.accelerate(nn.Linear(2, 2, False, "meta"), checkpoint=path).weight.any()


def test_float8_weights_are_not_parted_from_their_scales(tmp_path):
    state = {"0.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "0.weight_scale": torch.ones(1)}
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    model = nn.Sequential(nn.Linear(2, 2, False, "meta"))
    with pytest.raises(ValueError, match=r"comes with 0.weight_scale, which the model lacks"):
        rt.accelerate(model, checkpoint=tmp_path)
    model[0].register_buffer("weight_scale", torch.empty(1, device="meta"))
    assert rt.accelerate(model, checkpoint=tmp_path)[0].weight.sum() == 4


def test_reading_a_checkpoint_changes_nothing_until_its_weights_are_put_in(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    model = on_meta(tiny_llama)
    model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))
    rotary = model.model.rotary_emb
    rotary.original_inv_freq = torch.zeros(rotary.inv_freq.shape)

    def identities():
        tensors = model.state_dict(keep_vars=True) | dict(model.named_buffers())
        return [(name, id(tensor)) for name, tensor in tensors.items()]

    before = identities()
    transact(model, lambda transaction: checkpoints._replacements(transaction, tmp_path))
    assert identities() == before and not rotary.original_inv_freq.any()
    rt.accelerate(model, max_memory="64KiB", checkpoint=tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with torch.no_grad():
        assert_close(model(PROMPT).logits, tiny_llama()(PROMPT).logits)


def test_a_meta_weight_is_tied_to_one_that_has_values(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    model, table = on_meta(tiny_llama), torch.randn(210, 64)
    model.model.embed_tokens.weight = nn.Parameter(table.clone())
    rt.accelerate(model, checkpoint=tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, table)


@torch.no_grad()
def test_tensors_with_initial_values_are_loaded_too(tmp_path):
    import accelerate

    def build():
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
        model.register_buffer("cache", torch.zeros(2), persistent=False)
        return model

    plain, x = build(), torch.randn(4, 8)
    plain(x * 3 + 1)
    state = plain.eval().state_dict() | {"cache": torch.ones(2)}
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    with accelerate.init_empty_weights(include_buffers=False):
        model = build().eval()
    model[2] = nn.Linear(8, 8)
    rt.accelerate(model, checkpoint=tmp_path)
    assert_close(model(x), plain(x))
    assert not model.cache.any()

    model[2].weight.zero_()
    model[0] = nn.Linear(8, 8, device="meta")
    assert not rt.accelerate(model, checkpoint=tmp_path)[2].weight.any()


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_tied_weights_must_agree_in_the_file(tmp_path, stored):
    def build():
        model = nn.Sequential(*(nn.Linear(1100, 1100, False, "meta") for _ in range(2)))
        model[1].weight = model[0].weight
        return model

    table = torch.randn(1100, 1100).bfloat16()
    state = {"0.weight": table.to(stored, copy=True), "1.weight": table.float()}
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    model = rt.accelerate(build(), checkpoint=tmp_path)
    assert model[1].weight is model[0].weight and torch.equal(model[0].weight, table.float())
    state["1.weight"][-1, -1] += 1e-3
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=r"0.weight and 1.weight differ in the file, but are tied"):
        rt.accelerate(build(), checkpoint=tmp_path)


@torch.no_grad()
def test_weights_that_differ_in_the_file_are_not_tied_again(tmp_path):
    plain, model = tiny_llama(), on_meta(tiny_llama)
    for network in (plain, model):
        network.lm_head.weight = nn.Parameter(torch.randn_like(network.lm_head.weight))
    safetensors.torch.save_file(plain.state_dict(), tmp_path / "a.safetensors")
    rt.accelerate(model, max_memory="64KiB", checkpoint=tmp_path)
    assert_close(model(PROMPT).logits, plain(PROMPT).logits)


def test_extra_state_is_not_dropped(tmp_path):
    class Scaled(nn.Linear):
        def get_extra_state(self):
            return torch.tensor(2.0)

        def set_extra_state(self, state):
            self.scale = state

    safetensors.torch.save_file(Scaled(2, 2).state_dict(), tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match="only load_state_dict can load _extra_state"):
        rt.accelerate(Scaled(2, 2, device="meta"), checkpoint=tmp_path)


@pytest.fixture
def streaming(tmp_path):
    """A model, and the checkpoint that it streams from."""
    safetensors.torch.save_file(stack().state_dict(), path := tmp_path / "model.safetensors")
    model = rt.accelerate(on_meta(stack), max_memory=3 * LAYER, checkpoint=path)
    return model.requires_grad_(False), path


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_deleted_or_replaced_checkpoint_keeps_streaming(streaming, is_replaced):
    (model, path), x = streaming, torch.randn(WIDTH)
    path.unlink()
    if is_replaced:
        safetensors.torch.save_file(stack().double().state_dict(), path)
    assert_close(model(x), stack()(x))
    torch.testing.assert_close(model.state_dict(), stack().state_dict())
    assert_close(rt.accelerate(model)(x), stack()(x))


def test_a_model_may_be_saved_over_its_own_checkpoint(tmp_path):
    (plain := tiny_llama()).save_pretrained(tmp_path)
    model = rt.accelerate(on_meta(tiny_llama), max_memory="64KiB", checkpoint=tmp_path)
    with torch.no_grad():
        for network in (model, plain):
            network.lm_head.weight.mul_(2)
        model.save_pretrained(tmp_path)
        for network in (model, type(plain).from_pretrained(tmp_path)):
            assert_close(network(PROMPT).logits, plain(PROMPT).logits)


@pytest.mark.parametrize("is_cut", [True, False])
def test_a_checkpoint_changed_in_place_is_an_error(streaming, is_cut):
    model, path = streaming
    path.write_bytes(bytes(100 if is_cut else path.stat().st_size))
    for use in (lambda: model(torch.ones(WIDTH)), model.state_dict):
        with pytest.raises(OSError, match="overwritten or cut short"):
            use()


@pytest.mark.slow
def test_a_checkpoint_is_never_whole_in_memory(tmp_path):
    state = {f"{i}.weight": torch.eye(1024) for i in range(100)}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    code = f"""
import re, torch, remotetensor as rt
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, False, "meta") for _ in range(100)))
before = peak()
rt.accelerate(model, max_memory="40MiB", offload_dir={str(tmp_path)!r})
with torch.no_grad():
    model[-1].weight.mul_(2)
    print(model(torch.ones(1024)).sum().item(), peak() - before)
"""
    printed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    total, growth = printed.stdout.split()
    assert float(total) == 2048
    assert int(growth) < 200


@pytest.mark.pretrained
@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_smollm_generates_torchs_tokens_in_160_mib(device):
    from remotetensor.cli.pretrained import load_pretrained

    model = load_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", torch.float32)
    prompt = torch.tensor([[504, 3575, 282, 4649, 314]])
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False)
    gc.collect()
    with rt.npu.configure(memory="160MiB", precision="float32"):
        rt.accelerate(model, device, max_memory="160MiB" if device == "cpu" else None)
        assert (
            model.generate(prompt, max_new_tokens=6, do_sample=False).tolist() == expected.tolist()
        )
    assert len(offloaded(model)) > 150


def test_a_write_to_an_entry_reaches_the_weight_and_not_the_checkpoint(tmp_path):
    safetensors.torch.save_file(stack().state_dict(), tmp_path / "model.safetensors")
    model = rt.accelerate(stack().to("meta"), max_memory=3 * LAYER, checkpoint=tmp_path)
    first = model.state_dict()
    first["19.weight"].zero_()
    assert not model.state_dict()["19.weight"].any()
    assert torch.equal(model[19](torch.ones(64)), stack()[19].bias)
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert torch.equal(stored["19.weight"], stack()[19].weight)


def test_a_checkpoint_may_have_the_names_of_an_earlier_transformers(tmp_path):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "image_size": 8, "patch_size": 4}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
    plain, x = transformers.ViTForImageClassification(config), torch.randn(1, 3, 8, 8)
    plain.save_pretrained(tmp_path)
    model = on_meta(lambda: type(plain)(config))
    rt.accelerate(model, max_memory="32KiB", checkpoint=tmp_path)
    with torch.no_grad():
        assert_close(model(x).logits, plain(x).logits)
