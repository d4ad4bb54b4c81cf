"""Other libraries take RemoteTensors, and give them, without copies where the memory allows."""

import numpy as np
import pytest
import torch
from common import (
    assert_close,
    assert_equal,
    convnet,
    gradients,
    randn,
    remote,
    small_transformer,
    tied,
    with_reference,
)
from safetensors import torch as safetensors

import remotetensor as rt

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The cat sat on the mat.", "Kernels are fast, and so are their tests."]


@pytest.mark.parametrize(
    "export", [lambda x: x.numpy(), lambda x: x.numpy(force=True), np.asarray, np.from_dlpack]
)
def test_an_array_shares_our_buffer_and_keeps_it_alive(export):
    x = (rt.arange(12.0) + 1).view(3, 4).T[1:]
    array = export(x)
    assert array.ctypes.data == x.data_ptr()
    del x
    rt.zeros(12)
    assert array.tolist() == (np.arange(12) + 1).reshape(3, 4).T[1:].tolist()


@pytest.mark.parametrize("take", [rt.from_numpy, rt.from_dlpack])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64"])
def test_our_kernels_write_to_an_arrays_memory(take, dtype):
    array = np.zeros((2, 4), dtype)
    x = take(array[:, ::2])
    with rt.strict():
        x += 1
    assert type(x) is rt.RemoteTensor
    assert array.tolist() == [[1, 0, 1, 0]] * 2


@pytest.mark.parametrize("export", [lambda x: x, torch.utils.dlpack.to_dlpack])
def test_dlpack_goes_both_ways_with_torch(export):
    ours, theirs = rt.ones(3, dtype=torch.bfloat16), torch.ones(3)
    assert torch.from_dlpack(export(ours)).data_ptr() == ours.data_ptr()
    assert rt.from_dlpack(export(theirs)).data_ptr() == theirs.data_ptr()
    assert type(theirs) is torch.Tensor


@pytest.mark.parametrize("export", [np.asarray, np.from_dlpack])
def test_a_tensor_that_needs_a_gradient_is_not_exported(export):
    with pytest.raises((RuntimeError, BufferError), match="detach"):
        export(rt.ones(2, requires_grad=True))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "call",
    [
        "np.exp(x)",
        "x*np.float32(2)",
        "np.float64(2)*x",
        "x+np.ones(3)",
        "x[np.array([1,0])]",
        "x.sum(np.int64(0))",
        "x.view(np.int64(3),1)",
        "x.sum(axis=0,keepdims=True)",
        "x**np.int32(2)",
    ],
)
def test_numpy_operands_behave_as_with_a_plain_tensor(call):
    x = randn(3)
    assert_close(eval(call, {"np": np, "x": remote(x)}), eval(call))


@pytest.mark.parametrize("build", [convnet, tied])
def test_safetensors_saves_and_loads_a_model(tmp_path, build):
    safetensors.save_model(rt.accelerate(build(seed=1)), tmp_path / "model.safetensors")
    for model in with_reference(build()):
        safetensors.load_model(model, tmp_path / "model.safetensors")
        assert_equal(model.state_dict(), build(seed=1).state_dict())


def test_safetensors_writes_the_same_bytes():
    state = {"a": randn(3, 4).bfloat16(), "b": torch.tensor(1), "c": torch.empty(0)}
    assert safetensors.save({k: remote(v) for k, v in state.items()}) == safetensors.save(state)


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_save_pretrained_writes_the_same_file(tmp_path, name):
    model, reference = with_reference(small_transformer(name)[0])
    model.save_pretrained(tmp_path / "ours")
    reference.save_pretrained(tmp_path / "torch")
    ours, theirs = (tmp_path / folder / "model.safetensors" for folder in ("ours", "torch"))
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "top_p": 0.9}])
def test_generate_gives_the_same_tokens(options):
    reference, inputs = small_transformer("llama")
    tokens = []
    for model in with_reference(reference):
        torch.manual_seed(0)
        tokens.append(model.generate(inputs["input_ids"][:1], max_new_tokens=5, **options))
    assert_equal(*tokens)


def test_resizing_the_vocabulary_keeps_the_tie():
    reference, inputs = small_transformer("llama")
    models = with_reference(reference)
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(60, mean_resizing=False)
        assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_close(*(model(**inputs).logits for model in models))


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("task", "name", "text"),
    [
        ("feature-extraction", MINILM, SENTENCES),
        ("fill-mask", "google-bert/bert-base-uncased", "A [MASK]."),
    ],
)
def test_a_pipeline(task, name, text):
    pipeline = pytest.importorskip("transformers").pipeline(task, name, device="cpu")
    expected = pipeline(text)
    rt.accelerate(pipeline.model)
    with rt.profile() as profile:
        result = pipeline(text)
    assert profile.native["linear"] > 0
    if task == "fill-mask":
        result, expected = ([[a["token"], a["score"]] for a in r] for r in (result, expected))
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.pretrained
def test_sentence_transformers():
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(MINILM, device="cpu")
    expected = model.encode(SENTENCES)
    rt.accelerate(model)
    with rt.profile() as profile:
        result = model.encode(SENTENCES)
    assert profile.native["linear"] > 0
    np.testing.assert_allclose(result, expected, atol=1e-5)
    tensor = model.encode(SENTENCES, convert_to_tensor=True)
    assert_close(model.similarity(tensor, tensor), model.similarity(expected, expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    "order", ["lora accelerate", "accelerate lora", "accelerate lora accelerate"]
)
def test_lora_trains_saves_and_merges(tmp_path, order):
    peft = pytest.importorskip("peft")
    options = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    steps = {
        "accelerate": rt.accelerate,
        "lora": lambda model: peft.get_peft_model(model, peft.LoraConfig(**options)),
    }

    def outcome(order):
        model, inputs = small_transformer("llama")
        for step in order.split():
            model = steps[step](model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(2):
            optimizer.zero_grad()
            model(**inputs, labels=inputs["input_ids"]).loss.backward()
            optimizer.step()
        trained = [grad for grad in gradients(model) if grad is not None]
        model.save_pretrained(tmp_path / order)
        saved = safetensors.load_file(tmp_path / order / "adapter_model.safetensors")
        merged = model.merge_and_unload()
        with torch.no_grad(), rt.profile() as profile:
            logits = merged(**inputs).logits
        return [trained, saved, logits], profile.native["linear"]

    result, native_products = outcome(order)
    assert_close(result, outcome("lora")[0])
    assert native_products == 8
