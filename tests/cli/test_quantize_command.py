"""`remotetensor quantize`."""

import json
import re
from pathlib import Path

import pytest
import torch
from common import assert_equal, plain

import remotetensor as rt
from remotetensor.cli import main, quality

LAYERS = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.1,
}
WORDS = ["?", "the", "a", "is", "of", "to", "in", "statement", "and", "an", "The", "for"]
TEXT = dict(LAYERS, vocab_size=len(WORDS), max_position_embeddings=32)


@pytest.fixture
def source(transformers, tmp_path):
    def save(class_name="LlamaForCausalLM", settings=TEXT, tokenizer=True):
        import tokenizers

        torch.manual_seed(0)
        kind = getattr(transformers, class_name)
        kind(kind.config_class(**settings)).save_pretrained(folder := tmp_path / class_name)
        if tokenizer:
            words = tokenizers.models.WordLevel({x: at for at, x in enumerate(WORDS)}, "?")
            backend = tokenizers.Tokenizer(words)
            backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
            transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"


@pytest.fixture
def refusal(capsys, tmp_path):
    """Runs a command that must fail and change no file, and returns its last line."""

    def run(*arguments):
        before = contents(tmp_path)
        assert main(["quantize", *map(str, arguments)]) == 2
        assert contents(tmp_path) == before
        return capsys.readouterr().err.splitlines()[-1]

    return run


def contents(folder):
    return {x.relative_to(folder): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


def test_the_folder_is_usable_alone_and_the_figures_are_its_own(report, source, out, transformers):
    folder = source()
    facts = report("quantize", folder, out, "--weights", "int4")
    model, tokenizer = rt.from_pretrained(out), transformers.AutoTokenizer.from_pretrained(out)
    assert_equal(model.state_dict(), rt.from_pretrained(folder, weights="int4").state_dict())
    assert tokenizer("the statement").input_ids == [1, 7]
    assert out.stat().st_mode == folder.stat().st_mode

    sizes = [(x / "model.safetensors").stat().st_size for x in (folder, out)]
    assert float(re.search(r"([\d.]+)x smaller", facts["Size"])[1]) >= sizes[0] / sizes[1] > 4
    original = transformers.AutoModelForCausalLM.from_pretrained(folder)
    calls, _ = quality._calls(original, tokenizer)
    with torch.no_grad():
        ours, theirs = (
            torch.cat([plain(each(**x).logits[0]) for x in calls]) for each in (model, original)
        )
    both = (torch.distributions.Categorical(logits=x) for x in (theirs, ours))
    divergence = torch.distributions.kl_divergence(*both).mean().item()
    assert float(facts["KL divergence"]) == pytest.approx(divergence, rel=0.06)
    same = (ours.argmax(1) == theirs.argmax(1)).float().mean().item()
    assert facts["Same top token"] == f"{same:.1%}"
    assert facts["Measured on"].startswith(f"{len(ours)} tokens")


def test_the_float_model_is_never_whole(report, source, out, monkeypatch):
    shares, load = [], rt.from_pretrained

    def watched(*args, **options):
        model, found = load(*args, **options)
        floats = [x for x in model.parameters() if type(x) is rt.RemoteTensor]
        shares.append(sum(x.numel() for x in floats) / model.num_parameters())
        return model, found

    monkeypatch.setattr(rt, "from_pretrained", watched)
    assert float(report("quantize", source(), out)["KL divergence"]) < 1e-3
    assert max(shares) < 0.1


@pytest.mark.slow
def test_a_text_lowers_the_error(report, source, out, tmp_path):
    folder, text = source(), tmp_path / "text.txt"
    text.write_text("The x y of z q is a w v u in t s the r p o statement and n m " * 20)
    without = report("quantize", folder, out, "--weights", "int4")
    fitted = report("quantize", folder, out, "--weights", "int4", "--calibration", text)
    assert fitted["Calibration"] == f"{len(text.read_text().split())} tokens of {text}"
    assert float(fitted["KL divergence"]) < float(without["KL divergence"]) / 2


def test_another_model_gets_a_relative_error_and_keeps_its_processor(report, source, out):
    folder = source("ViTModel", dict(LAYERS, image_size=16, patch_size=8), tokenizer=False)
    kept = {"preprocessor_config.json": "{}", "modules.json": '[{"path": ""}, {"path": "1_Pool"}]'}
    kept["1_Pool/config.json"] = "[]"
    (folder / "1_Pool").mkdir()
    for name, text in {**kept, "notes.txt": "mine"}.items():
        (folder / name).write_text(text)
    facts = report("quantize", folder, out)
    assert 1e-3 < float(facts["Relative error"].split(",")[0]) < 3e-2
    assert 0.999 < float(facts["Mean cosine"]) < 1
    assert facts["Measured on"].startswith("random pixel_values")
    assert {name: (out / name).read_text() for name in kept} == kept
    assert not [*out.glob("notes.txt"), *out.glob("tokenizer*")]

    (out / "1_Pool" / "notes.txt").write_text("mine")
    assert main(["quantize", str(folder), str(out)]) == 2


@pytest.mark.slow
def test_a_budget_does_not_change_the_weights(report, refusal, source, out):
    folder = source()
    assert "Raise --max-memory" in refusal(folder, out, "--max-memory", "1KiB")
    report("quantize", folder, out, "--max-memory", "16KiB")
    expected = rt.from_pretrained(folder, weights="int8")
    assert_equal(rt.from_pretrained(out).state_dict(), expected.state_dict())


def test_unrelated_files_stay_and_an_earlier_result_is_replaced(report, refusal, source, out):
    out.mkdir(parents=True)
    (out / "notes.txt").write_text("mine")
    for weights in ("int8", "int4"):
        report("quantize", source(), out, "--weights", weights)
        assert rt.from_pretrained(out).model.layers[0].mlp.up_proj.weight.format == weights
    assert (out / "notes.txt").read_text() == "mine"
    assert "holds the model to be quantized" in refusal(out, out)
    without_tokenizer = source("BertModel", tokenizer=False)
    assert "another model (tokenizer.json, " in refusal(without_tokenizer, out)


def test_neither_the_source_nor_another_model_is_overwritten(refusal, source, tmp_path):
    folder, other = source(), source("BertModel")
    (link := tmp_path / "link").symlink_to(folder)
    for same in (folder, link, folder / ".." / folder.name):
        assert "holds the model to be quantized" in refusal(folder, same)
    assert "another model (config.json, model.safetensors" in refusal(folder, other)
    assert "is not a folder" in refusal(folder, other / "config.json" / "inside")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ({"architectures": ["MyLlama"]}, "saved from MyLlama"),
    ],
)
def test_a_model_that_would_not_be_whole_is_refused(refusal, source, out, settings, expected):
    file = source() / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    assert expected in refusal(file.parent, out)


@pytest.mark.parametrize(
    ("text", "expected"),
    [(None, "cannot read"), (b" \n", "no text"), (b"\xff", "not UTF-8"), (b"a", "no tokenizer")],
)
def test_a_text_that_cannot_be_used_is_refused(refusal, source, out, tmp_path, text, expected):
    if text:
        (tmp_path / "text").write_bytes(text)
    assert expected in refusal(source(tokenizer=False), out, "--calibration", tmp_path / "text")


@pytest.mark.slow
@pytest.mark.usefixtures("transformers")
@pytest.mark.parametrize("name", ["llama-Q4_K_M.gguf", "prequantized/gptq-conv1d"])
def test_a_checkpoint_of_another_tool_is_timed_and_converted(report, out, name):
    path = Path(__file__).parents[1] / "fixtures" / name
    facts = report("bench", path, "--seconds", 0.01, "--length", 4)
    assert facts["Weights"].startswith("already quantized")
    assert "agrees with torch" in facts["Relative error"]
    assert float(report("quantize", path, out)["KL divergence"]) < 1e-2
