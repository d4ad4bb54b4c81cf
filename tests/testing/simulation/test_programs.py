"""Unchanged programs use the simulated device, and give torch's results."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from common import run_script
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import remotetensor as rt

WORDS = ["[PAD]", "[UNK]", "a", "cat", "dog", "sat", "ran", "here"]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(params=["cuda", "npu"])
def kind(request):
    return request.param


@pytest.fixture
def simulation(kind):
    with rt.npu.configure(precision="float32"):
        yield rt.testing.simulate_cuda if kind == "cuda" else rt.npu.device_mode


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny language model and its tokenizer."""
    path, ids = tmp_path_factory.mktemp("model"), {word: i for i, word in enumerate(WORDS)}
    words = Tokenizer(models.WordLevel(ids, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]").save_pretrained(
        path
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=2, eos_token_id=None, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def test_a_hand_written_loop(kind, simulation):
    def train(model):
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=0.01)
        for x, labels in DataLoader(data, 4, pin_memory=device != "cpu"):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to(device, non_blocking=True)), labels.to(device))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return loss.device.type, {name: x.cpu() for name, x in model.state_dict().items()}

    torch.manual_seed(0)
    data = TensorDataset(torch.randn(12, 1, 4, 4), torch.randint(8, (12,)))
    model = nn.Sequential(nn.BatchNorm2d(1), nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten())
    _, expected = train(copy.deepcopy(model))
    with simulation():
        used, weights = train(model)
    assert used == kind
    torch.testing.assert_close(weights, expected)


@pytest.mark.parametrize("precision", ["fp16", pytest.param("bf16", marks=pytest.mark.slow)])
def test_trainer_with_mixed_precision(kind, simulation, precision, folder, tmp_path):
    def train(**options):
        model, seen = load(folder), set()
        model.lm_head.register_forward_hook(lambda _, x, y: seen.add((y.device.type, y.dtype)))
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, learning_rate=0.01, disable_tqdm=True, report_to=[], **options
        )
        data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        trainer.train()
        return seen, trainer.evaluate()["eval_loss"]

    on_host = {"dataloader_pin_memory": False}
    _, expected = train(**on_host)
    with simulation():
        seen, loss = train(**{precision: True})
    assert seen == {(kind, torch.float16 if precision == "fp16" else torch.bfloat16)}
    assert loss == pytest.approx(expected, rel=0.01)
    assert train(**on_host) == ({("cpu", torch.float32)}, expected)


def test_generate_with_a_device_map(kind, simulation, folder):
    prompt, options = torch.tensor([[2, 3]]), {"max_new_tokens": 3, "num_beams": 2}
    expected = (earlier := load(folder)).generate(prompt, **options)
    with simulation():
        assert earlier.to(kind).train()(prompt.to(kind)).logits.device.type == kind
        for device_map in (kind, "auto"):
            model = load(folder, device_map=device_map)
            tokens = model.generate(prompt.to(model.device), **options)
            assert (tokens.device.type, tokens.tolist()) == (kind, expected.tolist())
        assert model.generate(tokens, max_new_tokens=2, do_sample=True).device.type == kind


def test_a_model_split_between_gpus_and_the_host(folder):
    parts = {"model.embed_tokens": 0, "model.layers.0": "cpu", "model.layers.1": 1}
    parts |= dict.fromkeys(["model.norm", "model.rotary_emb", "lm_head"], 1)
    prompt = torch.tensor([[2, 3]])
    expected = load(folder)(prompt).logits
    with rt.testing.simulate_cuda(devices=2):
        model = load(folder, device_map=parts)
        assert model.lm_head.weight.device.index == 1
        torch.testing.assert_close(model(prompt.cuda()).logits.cpu(), expected)


def test_a_pipeline(kind, simulation, folder):
    def run(device):
        pipeline = transformers.pipeline("text-generation", str(folder), device=device)
        return pipeline.model.device.type, pipeline("a cat", max_new_tokens=3, do_sample=False)

    _, expected = run("cpu")
    with simulation():
        assert run(0) == run(kind) == (kind, expected)


@pytest.mark.slow
def test_sentence_transformers(kind, simulation, folder):
    from sentence_transformers import SentenceTransformer

    texts = ["a cat sat here", "a dog ran"]
    expected = SentenceTransformer(str(folder)).encode(texts)
    with simulation():
        model = SentenceTransformer(str(folder))
        assert model.encode(texts, convert_to_tensor=True).device.type == kind
        torch.testing.assert_close(model.encode(texts), expected)


@pytest.mark.slow
def test_libraries_that_are_first_imported_inside_forget_it(folder):
    printed = run_script(f"""
        import os, torch, remotetensor as rt
        os.environ["HF_HUB_OFFLINE"] = "1"

        def devices():
            import accelerate, transformers
            model = transformers.pipeline("text-generation", {str(folder)!r}).model
            assert not transformers.integrations.sdpa_attention._is_torch_npu_available
            print(model.device.type, accelerate.Accelerator().device.type)

        for simulation in rt.npu.device_mode, rt.testing.simulate_cuda:
            with simulation():
                devices()
            devices()
    """)
    assert printed == "npu npu\ncpu cpu\ncuda cuda\ncpu cpu\n"
