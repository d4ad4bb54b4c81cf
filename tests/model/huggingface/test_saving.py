"""A folder of rt.save_pretrained opens bit for bit, by either library, or not at all."""

import json
import os
from pathlib import Path

import pytest
import torch
from common import assert_close, assert_equal, run_script
from safetensors.torch import load_file

import remotetensor as rt
from model import zoo
from model.huggingface.support import TOKENS, assert_same_model, edit_config, saved

hf = pytest.importorskip("transformers")

QUICK = ["bert", "gpt2", "mixtral", "t5", "whisper"]


@pytest.fixture(params=["remotetensor", "transformers"])
def load(request):
    if request.param == "transformers":
        return lambda cls, folder, **options: cls.from_pretrained(folder, **options)
    return lambda cls, folder, **options: rt.from_pretrained(folder, model_class=cls, **options)


def small(folder, name="llama", weights="int4", dtype=torch.float32, **changes):
    model = zoo.build(name, changes=changes).to(dtype).requires_grad_()  # As loading leaves it.
    rt.accelerate(model, weights=weights)
    rt.save_pretrained(model, folder)
    return model


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.filterwarnings("ignore:no weight was quantized")
@pytest.mark.parametrize(
    "name",
    [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in zoo.ARCHITECTURES],
)
def test_the_round_trip(name, tmp_path):
    model, inputs = small(tmp_path, name, "int8"), zoo.ARCHITECTURES[name].inputs(1, 4, False)
    theirs, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    for loaded in rt.from_pretrained(tmp_path), theirs:
        assert_same_model(loaded, model)
        assert_equal(loaded(**inputs)[0], model(**inputs)[0])


def test_mixed_dtypes_and_rounded_buffers_come_back(load, tmp_path):
    model = zoo.build("llama").bfloat16()
    model.model.norm.float().weight.add_(1e-4)
    rt.save_pretrained(rt.accelerate(model, weights="int4"), tmp_path)
    assert_same_model(load(type(model), tmp_path), model)


def test_another_dtype_keeps_the_codes(load, tmp_path):
    model = small(tmp_path, "t5")
    loaded = load(type(model), tmp_path, dtype=torch.float16)
    assert loaded.shared.weight.dtype == loaded.encoder.final_layer_norm.weight.dtype == torch.half
    new, old = (x.encoder.block[0].layer[1].DenseReluDense.wo.weight for x in (loaded, model))
    assert new.dtype == torch.float32  # As transformers keeps it.
    assert_equal(new.packed, old.packed)


def test_a_changed_config_takes_effect(load, tmp_path):
    model = small(tmp_path, tie_word_embeddings=True)
    rope = {"rope_type": "default", "rope_theta": 7.0}
    loaded = load(type(model), tmp_path, rope_parameters=rope, tie_word_embeddings=False)
    assert_close(loaded.model.rotary_emb.inv_freq, 7 ** -(torch.arange(4) / 4))
    loaded.lm_head.weight.requires_grad_().zero_()
    assert_equal(loaded.model.embed_tokens.weight, model.model.embed_tokens.weight)


def test_other_heads(load, tmp_path):
    model = small(tmp_path / "base", "bert")
    classifier = load(hf.BertForSequenceClassification, tmp_path / "base", num_labels=3)
    assert_same_model(classifier.bert, model)
    rt.save_pretrained(rt.accelerate(classifier, weights="int8"), tmp_path / "head")
    assert_same_model(load(hf.AutoModel, tmp_path / "head"), classifier.bert)
    options = {"num_labels": 5, "ignore_mismatched_sizes": True}
    wider = load(hf.AutoModelForSequenceClassification, tmp_path / "head", **options)
    assert_same_model(wider.bert, classifier.bert)
    assert wider(TOKENS).logits.shape == (1, 5)


def test_another_class_may_add_a_head_but_no_layer(load, tmp_path):
    model = small(tmp_path, "whisper", "int8")
    assert_same_model(load(hf.WhisperForAudioClassification, tmp_path).encoder, model.get_encoder())
    with pytest.raises(ValueError, match=r"lacks encoder\.layers\.1\."):
        load(hf.WhisperForAudioClassification, tmp_path, encoder_layers=2)


def test_save_pretrained_of_the_model_writes_floats(load, tmp_path):
    model = small(tmp_path / "small", "mixtral")
    load(type(model), tmp_path / "small").save_pretrained(tmp_path / "floats")
    assert "remotetensor" not in (tmp_path / "floats" / "config.json").read_text()
    floats = type(model).from_pretrained(tmp_path / "floats")
    assert type(floats.lm_head.weight) is torch.nn.Parameter
    assert_equal(floats.state_dict(), model.state_dict())
    saved(tmp_path / "usual", "mixtral")
    ours, usual = (load_file(tmp_path / x / "model.safetensors") for x in ("floats", "usual"))
    assert ours.keys() == usual.keys()


def test_floats_whose_hub_names_transformers_cannot_read(load, tmp_path):
    towers = zoo.TOWERS | {"text_config": zoo.SMALL | zoo.GROUPED}
    config = hf.ShieldGemma2Config(**towers, mm_tokens_per_image=4)
    model = hf.AutoModelForImageTextToText.from_config(config)
    rt.save_pretrained(model, tmp_path / "ours")
    load(type(model), tmp_path / "ours").save_pretrained(tmp_path / "floats")
    assert_equal(rt.from_pretrained(tmp_path / "floats").state_dict(), model.state_dict())
    model.save_pretrained(tmp_path / "theirs")
    with pytest.raises(ValueError, match=r"language_model.* would be left random"):
        rt.from_pretrained(tmp_path / "theirs")


def test_an_initializer_that_writes_to_loaded_weights(load, tmp_path):
    """This one clears the padding token's embedding."""
    model = hf.ChineseCLIPModel(hf.ChineseCLIPConfig(**zoo.TOWERS))
    model.text_model.embeddings.word_embeddings.weight.normal_()
    rt.save_pretrained(rt.accelerate(model, weights="int8"), tmp_path)
    assert_same_model(load(type(model), tmp_path), model)


def test_a_renaming_that_matches_its_own_result(load, tmp_path):
    """This model's `shared_expert.` becomes `shared_experts.`, where the dot is a wildcard."""
    sizes = {"num_experts": 2, "shared_expert_intermediate_size": 32, "mlp_layer_types": ["sparse"]}
    model = hf.LagunaForCausalLM(hf.LagunaConfig(**zoo.SMALL, **zoo.EXPERTS, **sizes))
    rt.save_pretrained(rt.accelerate(model.requires_grad_(), weights="int8"), tmp_path)
    assert model.model.layers[0].mlp.shared_experts.up_proj.weight.format == "int8"
    assert_same_model(load(type(model), tmp_path), model)
    assert_same_model(load(hf.AutoModel, tmp_path), model.model)


def test_a_folder_streams_and_a_streamed_model_saves(tmp_path):
    model = small(tmp_path, num_hidden_layers=3)
    streamed = rt.from_pretrained(tmp_path, max_memory="8KiB")
    assert any(isinstance(x, rt.OffloadedWeight) for x in streamed.parameters())
    rt.save_pretrained(streamed, tmp_path)
    for loaded in streamed, rt.from_pretrained(tmp_path):
        assert_same_model(loaded, model)


def test_floats_beside_quantized_weights_can_be_quantized(tmp_path):
    small(tmp_path, weights={"*": "int8", "lm_head": None})
    model = rt.from_pretrained(tmp_path, weights="int8")
    assert model.lm_head.weight.format == "int8"
    assert model.model.norm.weight.requires_grad
    assert rt.restore(model).lm_head.weight.requires_grad


def test_int4_weights_are_not_rounded_a_second_time(tmp_path):
    model = small(tmp_path, weights={"model": "int4", "lm_head": "int4"})
    assert_same_model(rt.from_pretrained(tmp_path, weights="int4"), model)


@pytest.mark.parametrize("damage", ["flipped", "truncated", "more layers", "another model"])
def test_damage_raises(damage, load, tmp_path):
    model, weights = small(tmp_path), tmp_path / "model.safetensors"
    data, cls = weights.read_bytes(), type(model)
    if damage == "flipped":
        weights.write_bytes(data[:-50] + bytes([data[-50] ^ 1]) + data[-49:])
    elif damage == "truncated":
        weights.write_bytes(data[:-50])
    elif damage == "more layers":
        edit_config(tmp_path, num_hidden_layers=2)
    else:
        small(tmp_path / "other", "bert")
        os.replace(tmp_path / "other" / "model.safetensors", weights)
    with pytest.raises(ValueError, match=r"model\.safetensors"):
        load(cls, tmp_path)


def test_a_file_of_save_beside_a_config_is_not_taken_for_floats(tmp_path):
    model = rt.accelerate(zoo.build("bert").requires_grad_(), weights="int8")
    rt.save(model, tmp_path / "model.safetensors")
    model.config.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)
    assert_same_model(rt.from_pretrained(tmp_path, ignore_mismatched_sizes=True), model)


def test_a_config_of_the_users_own(tmp_path):
    model = small(tmp_path, "mixtral")
    options = {"config": model.config, "ignore_mismatched_sizes": True}
    assert_same_model(rt.from_pretrained(tmp_path, **options), model)


def test_other_files_stay_and_old_shards_go(tmp_path):
    zoo.build("llama").save_pretrained(tmp_path, max_shard_size="20KB")
    (tmp_path / "notes.txt").write_text("mine")
    model = rt.from_pretrained(tmp_path, max_memory="12KiB")
    rt.save_pretrained(model, tmp_path, hf.ByT5Tokenizer())
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert not list(tmp_path.glob(".*"))
    assert type(hf.AutoTokenizer.from_pretrained(tmp_path)) is hf.ByT5Tokenizer
    assert_same_model(rt.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("step", range(6))
def test_a_failed_save_changes_nothing(step, tmp_path, monkeypatch):
    saved(tmp_path)
    before, rename, calls = files_in(tmp_path), Path.rename, iter(range(100))

    def fail_once(source, target):
        if next(calls) == step:
            raise OSError("the disk has gone")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", fail_once)
    with pytest.raises(OSError, match="gone"):
        small(tmp_path)
    assert files_in(tmp_path) == before


def test_an_interrupted_save_leaves_no_folder(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        small(tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_a_model_that_could_not_be_opened_is_refused(tmp_path):
    model = zoo.build("llama")
    with pytest.raises(TypeError, match=r"rt\.save"):
        rt.save_pretrained(model.lm_head, tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        rt.save_pretrained(model, tmp_path / "file")
    model.lm_head = torch.nn.Linear(32, 3)
    with pytest.raises(ValueError, match=r"lm_head.weight is \(3, 32\)"):
        rt.save_pretrained(model, tmp_path / "new")
    assert os.listdir(tmp_path) == ["file"]


def test_a_folder_with_an_adapter_is_refused(tmp_path):
    """A model that has merged it would get it a second time."""
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="adapter"):
        small(tmp_path)
    assert os.listdir(tmp_path) == ["adapter_config.json"]


OPENING = """
    import json, sys
    if sys.argv[2] == "first":
        import remotetensor
        assert "transformers" not in sys.modules
    import torch, transformers

    def opened():
        model = transformers.AutoModel.from_pretrained(sys.argv[1], ignore_mismatched_sizes=True)
        return model(torch.tensor([[5, 9, 20, 7]]))[0].tolist()

    if sys.argv[2] == "last":
        try:
            opened()
            sys.exit("it opened")
        except ValueError as error:
            assert "import remotetensor" in str(error)
        import remotetensor
    with torch.no_grad():
        print(json.dumps(opened()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("order", ["first", "last"])
def test_transformers_needs_only_the_import(order, tmp_path):
    model = small(tmp_path, "bert")
    assert json.loads(run_script(OPENING, tmp_path, order)) == model(TOKENS)[0].tolist()


@pytest.mark.parametrize("weights", [None, "int8"])
def test_its_float_weights_can_be_frozen(tmp_path, load, weights):
    model = rt.accelerate(zoo.build("gpt2"), weights=weights)
    rt.save_pretrained(model, tmp_path)
    opened = rt.accelerate(load(type(model), tmp_path), freeze=True)
    for _ in range(2):
        opened(TOKENS, use_cache=False)
    explanation = rt.explain(opened)
    assert (explanation.replays, explanation.unfrozen) == (1, {})
