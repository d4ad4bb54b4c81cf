import copy
import gc
import multiprocessing
import os
import resource
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import remotetensor as rt

from .support import LAYER, WIDTH, assert_close, offloaded, stack, tiny_llama

PROMPT = torch.tensor([[5, 17, 3]])


def on_meta(build):
    with torch.device("meta"):
        return build()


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
    ],
)
def test_a_bad_checkpoint_leaves_the_model_as_it_was(tmp_path, damage, error, message):
    safetensors.torch.save_file(stack(4).state_dict(), tmp_path / "a.safetensors")
    damage(tmp_path / "a.safetensors")
    model = on_meta(lambda: stack(4))
    with pytest.raises(error, match=message):
        rt.accelerate(model, max_memory=2 * LAYER, checkpoint=tmp_path)
    assert all(p.is_meta for p in model.parameters())


@pytest.fixture(params=["our file", "a checkpoint"])
def streaming(request, tmp_path):
    """A model, and the one file that it streams from."""
    if request.param == "our file":
        model = rt.accelerate(stack(), max_memory=3 * LAYER, offload_dir=tmp_path)
    else:
        safetensors.torch.save_file(stack().state_dict(), tmp_path / "model.safetensors")
        model = rt.accelerate(on_meta(stack), max_memory=3 * LAYER, checkpoint=tmp_path)
    (file,) = tmp_path.iterdir()
    return model.requires_grad_(False), file


def test_a_vanished_file_is_an_error_that_loses_no_weight(streaming):
    (model, file), x = streaming, torch.randn(WIDTH)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=f"deleted or replaced.*{file.name}"):
        model(x)
    torch.testing.assert_close(model.state_dict(), stack().state_dict())
    assert_close(rt.accelerate(model)(x), stack()(x))


def test_a_file_cut_short_is_an_error(streaming):
    model, file = streaming
    os.truncate(file, 100)
    for use in (lambda: model(torch.ones(WIDTH)), model.state_dict):
        with pytest.raises(OSError, match="overwritten or cut short"):
            use()


def test_a_full_disk_leaves_the_model_as_it_was(tmp_path):
    model, limits = stack(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5 * LAYER + 100, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot write offloaded weights.*{tmp_path.name}"):
            rt.accelerate(model, max_memory=3 * LAYER, offload_dir=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {type(p) for p in model.parameters()} == {torch.nn.Parameter}
    torch.testing.assert_close(model.state_dict(), stack().state_dict())
    assert not any(tmp_path.iterdir())


def test_our_file_goes_with_its_model_and_spares_its_neighbours(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    models = [rt.accelerate(stack(), max_memory=3 * LAYER, offload_dir=tmp_path) for _ in range(2)]
    assert len(list(tmp_path.iterdir())) == 3
    del models
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_weights_alone(tmp_path):
    model = rt.accelerate(stack(), max_memory=3 * LAYER, offload_dir=tmp_path).requires_grad_(False)
    expected = copy.deepcopy(model(torch.ones(WIDTH)))

    def zero_and_restore():
        torch.set_num_threads(1)
        model[-1].weight.zero_()
        sys.exit(int(rt.restore(model)[-1].weight.any()))

    child = multiprocessing.get_context("fork").Process(target=zero_and_restore)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert_close(model(torch.ones(WIDTH)), expected)


@pytest.mark.slow
def test_a_checkpoint_is_never_whole_in_memory_and_our_file_goes_at_exit(tmp_path):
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
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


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


def test_a_write_to_one_snapshot_is_not_in_the_next(tmp_path):
    safetensors.torch.save_file(stack().state_dict(), tmp_path / "model.safetensors")
    model = rt.accelerate(stack().to("meta"), max_memory=3 * LAYER, checkpoint=tmp_path)
    first = model.state_dict()
    first["19.weight"].zero_()
    assert torch.equal(model.state_dict()["19.weight"], stack()[19].weight)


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
