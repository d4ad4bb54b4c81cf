"""rt.from_pretrained gives what transformers and then rt.accelerate would."""

import fractions
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from common import assert_close, assert_equal, run_script

import remotetensor as rt
from model import zoo
from model.huggingface.support import TOKENS, assert_same_model, edit_config, saved

hf = pytest.importorskip("transformers")

# Tied, transposed, fused, renamed and parametrized weights.
QUICK = ["gpt2", "mixtral", "t5", "vit", "wav2vec2"]


def assert_loads_alike(folder, cls, ours=None, **theirs):
    torch.manual_seed(0)
    actual = rt.from_pretrained(folder, **(ours or {}), **theirs)
    torch.manual_seed(0)
    expected = rt.accelerate(cls.from_pretrained(folder, **theirs), **(ours or {}))
    assert_same_model(actual, expected)
    assert actual.config.to_dict() == expected.config.to_dict()
    assert not any(module.training for module in actual.modules())
    return actual, expected


@pytest.mark.parametrize(
    "name",
    [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in zoo.ARCHITECTURES],
)
def test_it_gives_the_model_of_transformers(name, tmp_path):
    cls, inputs = saved(tmp_path, name), zoo.ARCHITECTURES[name].inputs(1, 4, False)
    actual, expected = assert_loads_alike(tmp_path, cls)
    assert_equal(actual(**inputs)[0], expected(**inputs)[0])


@pytest.mark.parametrize("name", ["mixtral", "t5"])
@pytest.mark.parametrize(
    ("ours", "dtype"),
    [
        ({"weights": "int4"}, "auto"),
        ({"weights": "int8", "device": "npu"}, torch.float16),
        ({"max_memory": "56KiB"}, torch.float32),
        ({"weights": {"*": "int4", "lm_head": None}, "max_memory": "20KiB"}, "float32"),
    ],
)
def test_it_takes_the_options_of_both(name, ours, dtype, tmp_path):
    cls = saved(tmp_path, name, torch.bfloat16)
    actual, _ = assert_loads_alike(tmp_path, cls, ours, dtype=dtype)
    is_streamed = any(isinstance(x, rt.OffloadedWeight) for x in actual.parameters())
    assert is_streamed == ("max_memory" in ours)


def test_fused_experts_stream_from_the_checkpoint_itself(tmp_path):
    cls = saved(tmp_path, "mixtral", torch.bfloat16, num_hidden_layers=2)
    model = rt.from_pretrained(tmp_path, max_memory="56KiB", dtype=torch.float32)
    stack = model.model.layers[0].mlp.experts.gate_up_proj
    assert stack.stored.source.file.path == tmp_path / "model.safetensors"
    expected = cls.from_pretrained(tmp_path, dtype=torch.float32)
    assert_close(model(TOKENS).logits, expected(TOKENS).logits)
    for each in model, expected:
        each.model.layers[0].mlp.experts.gate_up_proj[1] *= 2
    assert_close(model.state_dict(), expected.state_dict())


def test_the_generation_config_and_compile(tmp_path):
    cls = saved(tmp_path)
    hf.GenerationConfig(max_new_tokens=40, min_new_tokens=40).save_pretrained(tmp_path)
    model = rt.from_pretrained(tmp_path, compile=True)
    assert model.name_or_path == str(tmp_path)
    reply = model.generate(TOKENS)
    assert reply.shape == (1, 44)
    assert_equal(reply, cls.from_pretrained(tmp_path).generate(TOKENS))
    for _ in range(3):
        model(TOKENS, use_cache=False)
    assert rt.explain(model).replays


@pytest.mark.parametrize("head", ["AutoModel", "LlamaForSequenceClassification"])
def test_another_class_gets_its_new_head_as_in_transformers(head, tmp_path):
    saved(tmp_path)
    cls, options = getattr(hf, head), {"num_labels": 3, "attn_implementation": "eager"}
    torch.manual_seed(0)
    actual, report = rt.from_pretrained(
        tmp_path, model_class=cls, output_loading_info=True, **options
    )
    torch.manual_seed(0)
    expected, wanted = cls.from_pretrained(tmp_path, output_loading_info=True, **options)
    assert_same_model(actual, rt.accelerate(expected))
    assert report == wanted
    assert actual.config._attn_implementation == "eager"


@pytest.mark.parametrize("model_class", [None, "LlamaForCausalLM", "AutoModelForCausalLM"])
def test_a_changed_config_reaches_generation_as_in_transformers(model_class, tmp_path):
    cls, changes = saved(tmp_path), {"eos_token_id": 9, "use_cache": False, "rms_norm_eps": 0.1}
    given = model_class and getattr(hf, model_class)
    actual = rt.from_pretrained(tmp_path, model_class=given, **changes).generation_config
    assert actual == (given or cls).from_pretrained(tmp_path, **changes).generation_config
    assert actual.eos_token_id == 9 or "Auto" in model_class


def test_a_model_finds_its_own_files_while_it_is_built(tmp_path):
    sizes = {"adapter_attn_dim": 4, "do_stable_layer_norm": True}
    config = hf.Wav2Vec2Config(**zoo.SMALL, **zoo.WAVES, **sizes)
    hf.Wav2Vec2ForCTC(config).save_pretrained(tmp_path)
    other = hf.Wav2Vec2ForCTC(config).state_dict()
    adapter = {key: x for key, x in other.items() if "adapter" in key or "lm_head" in key}
    safetensors.torch.save_file(adapter, tmp_path / "adapter.fra.safetensors")
    model, _ = assert_loads_alike(tmp_path, hf.Wav2Vec2ForCTC, target_lang="fra")
    assert_equal(model.lm_head.weight.detach(), other["lm_head.weight"])


def test_a_config_that_names_a_head_which_was_not_saved(tmp_path):
    """As that of all-mpnet-base-v2 does."""
    cls = saved(tmp_path / "mpnet", "mpnet")
    edit_config(tmp_path / "mpnet", architectures=["MPNetForMaskedLM"])
    with pytest.warns(UserWarning, match="opened as a MPNetModel"):
        assert_loads_alike(tmp_path / "mpnet", cls)
    zoo.build("gpt2").transformer.save_pretrained(tmp_path / "gpt2")  # Its head is tied.
    edit_config(tmp_path / "gpt2", architectures=["GPT2LMHeadModel"])
    assert_loads_alike(tmp_path / "gpt2", hf.GPT2LMHeadModel)


def test_a_config_that_names_a_relative(tmp_path):
    saved(tmp_path, "mistral")
    edit_config(tmp_path, architectures=["LlamaForCausalLM"])
    assert_loads_alike(tmp_path, hf.AutoModelForCausalLM)


def test_one_tower_of_a_checkpoint(tmp_path):
    saved(tmp_path, "clip")
    expected = rt.accelerate(hf.CLIPTextModel.from_pretrained(tmp_path))
    assert_same_model(rt.from_pretrained(tmp_path, model_class=hf.CLIPTextModel), expected)


def test_shards_in_a_subfolder_with_a_variant(tmp_path):
    model = zoo.build("mixtral")
    model.save_pretrained(tmp_path / "inner", max_shard_size="20KB", variant="fp32")
    assert len(list(tmp_path.glob("inner/*.safetensors"))) > 2
    assert_loads_alike(tmp_path, type(model), subfolder="inner", variant="fp32")


@pytest.mark.parametrize("kind", ["zip", "before zip", "compressed"])
def test_a_pickled_checkpoint(kind, tmp_path):
    cls, path = saved(tmp_path, "gpt2"), tmp_path / "pytorch_model.bin"
    expected = cls.from_pretrained(tmp_path)
    state = expected.state_dict()
    key = "transformer.h.0.mlp.c_fc.weight"
    state[key] = torch.cat([state[key].T, state[key].T])[len(state[key].T) :].T
    torch.save(state, path, _use_new_zipfile_serialization=kind != "before zip")
    if kind == "compressed":
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    model = rt.from_pretrained(tmp_path, use_safetensors=False, max_memory="600KiB")
    assert_same_model(model, rt.accelerate(expected))


def test_tied_weights_that_differ_in_the_file_stay_apart(tmp_path):
    cls = saved(tmp_path, tie_word_embeddings=False)
    edit_config(tmp_path, tie_word_embeddings=True)
    model, _ = assert_loads_alike(tmp_path, cls)
    assert model.lm_head.weight is not model.model.embed_tokens.weight


def test_an_adapter_brings_its_base_model(tmp_path):
    peft = pytest.importorskip("peft")
    cls = saved(tmp_path / "base")
    config = peft.LoraConfig(init_lora_weights=False, modules_to_save=["lm_head"])
    tuned = peft.get_peft_model(cls.from_pretrained(tmp_path / "base"), config).eval()
    tuned.lm_head.weight.mul_(2)
    tuned.save_pretrained(tmp_path / "adapter")
    model = rt.from_pretrained(tmp_path / "adapter")
    assert not any(module.training for module in model.modules())
    assert_close(model(TOKENS).logits, tuned(TOKENS).logits)


@pytest.mark.parametrize(
    ("head", "task"), [("LlamaForSequenceClassification", "SEQ_CLS"), ("LlamaModel", None)]
)
def test_an_adapter_brings_its_own_class(head, task, tmp_path):
    peft = pytest.importorskip("peft")
    saved(tmp_path / "base")
    config = peft.LoraConfig(init_lora_weights=False, task_type=task)
    tuned = peft.get_peft_model(getattr(hf, head).from_pretrained(tmp_path / "base"), config).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    model = rt.from_pretrained(tmp_path / "adapter")
    assert type(model).__name__ == head
    assert_close(model(TOKENS)[0], tuned(TOKENS)[0])


REMOTE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()

class OwnLlama(transformers.LlamaForCausalLM):
    pass
"""


def test_remote_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "c"))
    monkeypatch.setattr("sys.path", [*sys.path])
    folder, marker = tmp_path / "model", tmp_path / "ran"
    cls = saved(folder)
    expected = cls.from_pretrained(folder)(TOKENS).logits
    (folder / "own.py").write_text(REMOTE.format(marker=str(marker)))
    auto_map = {"AutoModelForCausalLM": "own.OwnLlama"}
    edit_config(folder, architectures=["OwnLlama"], auto_map=auto_map)
    with pytest.raises(ValueError, match=r"OwnLlama.*trust_remote_code"):
        rt.from_pretrained(folder)
    assert type(rt.from_pretrained(folder, model_class=hf.AutoModelForCausalLM)) is cls
    assert not marker.exists()
    model = rt.from_pretrained(folder, trust_remote_code=True, weights="int8")
    assert type(model).__name__ == "OwnLlama"
    assert_close(model(TOKENS).logits, expected, atol=0.05, rtol=0)
    rt.save_pretrained(model, tmp_path / "small")
    again = rt.from_pretrained(tmp_path / "small", trust_remote_code=True)
    assert_equal(again(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("device_map", ["auto", "cpu", {"": "cpu"}])
def test_a_device_map_of_one_device(device_map, tmp_path):
    saved(tmp_path)
    assert rt.from_pretrained(tmp_path, device_map=device_map).lm_head.weight.remote_device == "cpu"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": "int3"}, ValueError, "int3"),
        ({"max_memory": "lots"}, ValueError, "max_memory"),
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, ValueError, "one device"),
        ({"model_class": "AutoModel"}, TypeError, "model_class"),
        ({"checkpoint": "."}, TypeError, "checkpoint"),
        ({"wieghts": "int8"}, TypeError, "wieghts"),
        ({"use_safetensors": False}, OSError, "pytorch_model.bin"),
        ({"vocab_size": 70}, RuntimeError, "ignore_mismatched_sizes"),
    ],
)
def test_a_bad_option_is_named(options, error, message, tmp_path):
    saved(tmp_path)
    with pytest.raises(error, match=message):
        rt.from_pretrained(tmp_path, **options)


def test_threads_load_at_once(tmp_path):
    cls, dtypes = saved(tmp_path, tie_word_embeddings=True), [torch.float16, torch.float32] * 3
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(lambda dtype: rt.from_pretrained(tmp_path, dtype=dtype), dtypes))
    assert torch.get_default_dtype() == torch.float32
    for model, dtype in zip(models, dtypes, strict=True):
        assert_same_model(model, rt.accelerate(cls.from_pretrained(tmp_path, dtype=dtype)))


def test_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    model = rt.accelerate(zoo.build("llama").requires_grad_())
    rt.save_pretrained(model, "~/mine")
    assert rt.from_pretrained("~/mine").name_or_path == str(tmp_path / "mine")
    for absent in "~/other", "./other", "":
        with pytest.raises(FileNotFoundError, match="no folder"):
            rt.from_pretrained(absent)
    with pytest.raises(NotADirectoryError, match="name the model's folder"):
        rt.from_pretrained("mine/model.safetensors")


def test_a_bad_checkpoint_is_refused(tmp_path):
    saved(tmp_path)
    weights = tmp_path / "model.safetensors"
    state = safetensors.torch.load(weights.read_bytes())
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        rt.from_pretrained(tmp_path)
    weights.unlink()
    torch.save(state | {"code": fractions.Fraction(1)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="more than tensors"):
        rt.from_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "homemade"})
    with pytest.raises(ValueError, match="homemade"):
        rt.from_pretrained(tmp_path)


PEAK = """
    import re, sys, torch, transformers, remotetensor as rt

    def resident(key):
        return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10

    rt.from_pretrained(sys.argv[1], weights="int4")  # Imports all that is needed.
    idle = resident("VmRSS")
    for options in {"weights": "int4"}, {"max_memory": "16MiB"}:
        open("/proc/self/clear_refs", "w").write("5")
        model = rt.from_pretrained(sys.argv[2], dtype=torch.float32, **options)
        print(resident("VmHWM") - idle)
        del model
"""


@pytest.mark.slow
def test_the_floats_are_never_whole_in_memory(tmp_path):
    saved(tmp_path / "tiny", "mixtral")
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 20}
    saved(tmp_path / "large", "mixtral", torch.bfloat16, **sizes)
    floats = 2 * (tmp_path / "large" / "model.safetensors").stat().st_size
    peaks = run_script(PEAK, tmp_path / "tiny", tmp_path / "large").split()
    assert len(peaks) == 2
    assert all(int(peak) < floats / 2 for peak in peaks), (peaks, floats)
