"""Real models, whose outlier channels and sensitive layers random weights do not have."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from common import assert_equal, plain, randn, relative_error

import remotetensor as rt
from weights.quantized.support import formats

pytestmark = pytest.mark.pretrained

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[3] / "benchmarks" / "data" / "alice.txt"


@pytest.fixture
def hf():
    with torch.no_grad():
        yield pytest.importorskip("transformers")


def tokens(hf, name, count):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    text = TEXT.read_text()
    return tokenizer(text, return_tensors="pt", truncation=True, max_length=count).input_ids


@pytest.mark.parametrize(
    ("format", "count", "most", "smaller"), [("int8", 128, 0.003, 3.4), ("int4", 1024, 0.055, 5.4)]
)
def test_a_language_model_keeps_its_predictions_in_a_small_file(
    hf, format, count, most, smaller, tmp_path
):
    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    text, size = tokens(hf, SMOLLM, count), sum(p.nbytes for p in model.parameters())
    expected = model(text).logits[0].log_softmax(1)
    logits = plain(rt.accelerate(model, weights=format)(text).logits)
    assert (
        F.kl_div(logits[0].log_softmax(1), expected, reduction="batchmean", log_target=True) < most
    )

    rt.save(model, path := tmp_path / "model.safetensors")
    assert path.stat().st_size < size / smaller
    with torch.device("meta"):
        empty = hf.AutoModelForCausalLM.from_config(model.config).eval()
    assert_equal(rt.load(empty, path)(text).logits, logits)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google-bert/bert-base-uncased", "AutoModel"),
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
    ],
)
def test_other_architectures(hf, name, kind):
    model = getattr(hf, kind).from_pretrained(name, dtype=torch.float32)
    text = tokens(hf, name, 32)
    inputs = {"input_features": randn(1, 80, 3000)} if "whisper" in name else {"input_ids": text}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = text[:, :8]
    expected = model(**inputs)[0]
    rt.accelerate(model, weights="int8")
    with rt.profile() as profile:
        result = model(**inputs)[0]
    assert len(formats(model)) > 20
    assert not {"linear", "addmm", "mm", "embedding"} & set(profile.fallback)
    assert relative_error(result, expected) < 0.05


@pytest.mark.filterwarnings("ignore:a quantized weight was given an update")
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_its_own_checkpoint_leaves_a_model_quantized_and_a_merged_adapter_is_kept(hf, format):
    import peft

    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    original, text = model.state_dict(), tokens(hf, SMOLLM, 16)
    chosen = formats(rt.accelerate(model, weights=format))
    logits = model(text).logits
    model.load_state_dict(original)
    assert formats(model) == chosen
    assert_equal(model(text).logits, logits)

    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-4)
    untrained = model(text, labels=text).loss.item()
    with torch.enable_grad():
        for _ in range(10):
            optimizer.zero_grad()
            model(text, labels=text).loss.backward()
            optimizer.step()
    trained = model(text, labels=text).loss.item()
    assert trained < untrained - 1
    assert model.merge_and_unload()(text, labels=text).loss.item() == pytest.approx(
        trained, abs=0.02
    )
