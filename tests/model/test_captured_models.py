"""A captured model behaves as a model: copied, saved, wrapped, restored and dropped."""

import copy
import functools
import gc
import inspect
import io
import itertools
import pickle
import types
import weakref

import pytest
import torch
from common import assert_close, randn
from torch import nn

import remotetensor as rt
from model.captured import (
    CLOSE,
    Block,
    Net,
    Printing,
    PrintingBlock,
    X,
    assert_replays,
    attributes,
    captured,
    warm,
)
from remotetensor.model import capture, captured_forward


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def encoder():
    torch.manual_seed(0)
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 32, batch_first=True), 2).eval()


def parametrized():
    torch.manual_seed(0)
    return nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))


@pytest.mark.parametrize(
    "make", [Net, encoder, parametrized, lambda: torch.fx.symbolic_trace(Net())]
)
def test_a_deep_copy_has_its_own_weights(make):
    model, reference = warm(make(), freeze=True), make()
    duplicate = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.fill_(1)
    if isinstance(model, torch.fx.GraphModule):  # It copies only what its graph names.
        assert_close(duplicate(X), reference(X), **CLOSE)
    else:
        assert_replays(duplicate, reference)
    assert attributes(rt.restore(duplicate)) == attributes(copy.deepcopy(reference))


def test_a_shallow_copy_runs_on_its_own_attributes():
    model = warm(Block())
    duplicate = copy.copy(model)
    duplicate._modules = {"up": nn.Identity(), "down": nn.Identity()}
    assert_close(duplicate(X), X + X.relu())


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue(), lambda data: torch.load(io.BytesIO(data), weights_only=False)


@pytest.mark.parametrize("save", [through_torch_save, lambda m: (pickle.dumps(m), pickle.loads)])
def test_a_pickle_is_a_plain_model(save):
    model = warm()
    data, load = save(model)
    assert b"remotetensor" not in data
    assert attributes(load(data)) == attributes(Net())
    assert_close(load(data)(X), Net()(X))
    assert_replays(model)


@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.slow
def test_saving_and_loading_weights(tmp_path, weights):
    source, model = warm(Net(seed=1), weights=weights), warm(freeze=True)
    assert list(source.state_dict()) == list(Net().state_dict())
    rt.save(source, tmp_path / "net.safetensors")
    rt.load(model, tmp_path / "net.safetensors")
    assert_replays(model, source, rtol=0.01, atol=0.01)


def test_restore_leaves_nothing(capsys):
    model = warm(Net(PrintingBlock), freeze=True)
    held = model.forward
    model(X), model(X)
    assert rt.explain(model).replays
    rt.restore(model)
    assert attributes(model) == attributes(Net(PrintingBlock))
    assert "compile=True" in rt.explain(model).reasons[""]
    assert [type(held(X)) for _ in range(3)] == [torch.Tensor] * 3
    assert attributes(model) == attributes(Net(PrintingBlock))


def test_a_forward_of_the_modules_own_is_captured_and_put_back():
    model = Net()
    model.forward = own = functools.partial(model.forward, scale=2.0)
    assert_replays(captured(model), lambda x: Net()(x, 2.0))
    assert rt.restore(model).forward is own


def test_a_forward_that_was_replaced_is_reported():
    model = captured()
    model.forward = types.MethodType(Net.forward, model)
    assert "replaced" in rt.explain(model).reasons[""]
    assert_replays(captured(model))
    assert list(rt.explain(model).captured) == [""]


def test_accelerating_again_keeps_capturing():
    model = warm(freeze=True)
    assert_replays(rt.accelerate(model, "npu"), rtol=0.01, atol=0.01)
    assert_replays(captured(model, device="cpu"))
    assert inspect.ismethod(model.forward.__wrapped__)
    assert attributes(rt.restore(model)) == attributes(Net())


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("was_captured", [False, True])
def test_a_failed_accelerate_leaves_the_model_as_it_was(monkeypatch, error, was_captured):
    def fail(*_):
        raise error

    model = warm() if was_captured else Net()
    before = [dict(vars(module)) for module in model.modules()]
    monkeypatch.setattr("remotetensor.model.destination.Destination.apply", fail)
    with pytest.raises(error):
        captured(model, freeze=True, weights="int8")
    assert [vars(module) for module in model.modules()] == before
    if was_captured:
        assert_replays(model)


@pytest.mark.parametrize("name", ["compile", "freeze"])
def test_bad_arguments(name):
    model = Net()
    with pytest.raises(TypeError, match=f"`{name}` must be True or False, not 'max-autotune'"):
        rt.accelerate(model, **{name: "max-autotune"})
    assert type(model.layers[0].up.weight) is nn.Parameter
    with pytest.raises(TypeError, match="Module, not function"):
        rt.accelerate(lambda x: x, **{name: True})
    with pytest.raises(TypeError, match="Module, not method"):
        rt.explain(model.forward)


def test_forward_looks_like_the_method():
    block = Block()
    method, forward = block.forward, warm(block).forward
    for look in (inspect.signature, inspect.getfullargspec, inspect.getdoc, inspect.getsource):
        assert look(forward) == look(method)
    for name in ("__name__", "__qualname__", "__self__", "__code__"):
        assert getattr(forward, name) == getattr(method, name)


@pytest.mark.slow
def test_another_librarys_wrapper_may_come_and_go():
    hooks = pytest.importorskip("accelerate.hooks")
    model = hooks.add_hook_to_module(warm(), hooks.ModelHook())
    assert_replays(model)
    assert_replays(copy.deepcopy(model))
    assert_replays(hooks.remove_hook_from_module(model))
    rt.restore(hooks.add_hook_to_module(model, hooks.ModelHook()))
    assert "__getstate__" not in vars(model)
    assert inspect.ismethod(hooks.remove_hook_from_module(model).forward)
    assert_replays(captured(hooks.add_hook_to_module(model, hooks.ModelHook())))


@pytest.mark.slow
@pytest.mark.parametrize("first", ["peft", "accelerate"])
def test_peft_wraps_before_or_after(first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    model = captured(adapted(Net())) if first == "peft" else adapted(warm())
    assert_replays(model, adapted(Net()))
    with model.disable_adapter():
        assert_replays(model)


TOOLS = {
    "compile": lambda m: torch.compile(m, backend="eager", fullgraph=True),
    "compile, ours": lambda m: torch.compile(m, backend=rt.graph.compile_graph),
    "export": lambda m: torch.export.export(m, (X,)).module(),
    "strict export": lambda m: torch.export.export(m, (X,), strict=True).module(),
    "jit.trace": lambda m: torch.jit.trace(m, X),
    "jit.script": torch.jit.script,
    "fx": lambda m: torch.fx.symbolic_trace(m),
    "rt.trace": lambda m: rt.trace(m, X),
    "vmap": torch.vmap,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.slow
def test_other_tools_see_the_plain_forward(tool):
    torch.compiler.reset()
    model, x = warm(), randn(4, 64, seed=1)
    assert_close(TOOLS[tool](model)(x), Net()(x), **CLOSE)
    assert_replays(model)


@pytest.mark.slow
def test_torch_compile_with_graph_breaks(capsys):
    torch.compiler.reset()
    run = torch.compile(warm(Printing()), backend="eager")
    for _ in range(3):
        assert_close(run(X), Net()(X), **CLOSE)
    assert capsys.readouterr().out == "halfway\n" * 6


def test_functional_call_uses_the_weights_that_it_is_given():
    model = warm(freeze=True)
    for seed in (1, 2, 1):
        other = Net(seed=seed)
        assert_close(torch.func.functional_call(model, other.state_dict(), X), other(X), **CLOSE)
    assert_close(model(X), Net()(X), **CLOSE)


class Encoding(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = encoder()

    def forward(self, x, src_key_padding_mask):
        return self.encoder(x * 2, src_key_padding_mask=src_key_padding_mask)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("make", [encoder, Encoding])
@pytest.mark.parametrize("way", ["captured", "traced", "plain and traced"])
def test_an_encoder_with_padding(way, make):
    x, masks = randn(2, 5, 64), [torch.arange(5) >= torch.tensor([[5], [n]]) for n in (3, 2, 4, 5)]
    model, reference = make() if way == "plain and traced" else captured(make()), make()
    classes = list(map(type, model.modules()))
    run = model if way == "captured" else rt.trace(model, x, src_key_padding_mask=masks[0])
    for mask in [*masks, masks[0].flip(1)]:
        expected = reference(x, src_key_padding_mask=mask)
        assert_close(run(x, src_key_padding_mask=mask), expected, **CLOSE)
    assert rt.explain(model).captured == {"": 4} if way == "captured" else run.traces == 1
    assert list(map(type, model.modules())) == classes


def test_a_profile_counts_each_call_once_and_strict_sees_into_graphs():
    class Sorting(Block):
        def forward(self, x):
            return torch.linalg.pinv(super().forward(x))

    model = captured()
    with rt.strict(), rt.profile() as profile:
        assert_replays(model, lambda x: Net()(x).detach())
    assert profile.native["linear"] == 4 * 4
    model = warm(Sorting())
    assert rt.explain(model).replays
    with pytest.raises(rt.FallbackError, match="pinv"), rt.strict():
        model(X)


def test_explain_before_any_call():
    assert str(rt.explain(captured())) == "graphs: 0, replays: 0"
    assert str(rt.explain(Net())).endswith("it lacks accelerate's `compile=True`")


def test_compare_looks_inside_a_captured_model():
    model = warm()
    ours, theirs = rt.testing.compare(model, X), rt.testing.compare(Net(), X)
    assert [step[:2] for step in ours.steps] == [step[:2] for step in theirs.steps] != []
    assert_replays(model)


def test_a_dropped_model_is_freed(allocated):
    before, model = allocated(), warm(freeze=True)
    weight = weakref.ref(model.layers[0].up.weight)
    del model
    assert (allocated(), weight()) == (before, None)


def test_a_dropped_model_makes_room_for_the_next(monkeypatch, allocated):
    monkeypatch.setattr(capture, "_WORTH_COLLECTING", 1000)
    gc.disable()
    try:
        weight = weakref.ref(warm().layers[0].up.weight)
        rt.accelerate(Net())
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("freeze", [pytest.param(False, marks=pytest.mark.slow), True])
def test_memory_is_flat_over_many_shapes(freeze, allocated, monkeypatch):
    monkeypatch.setattr(captured_forward, "_TOLERATED", 0)
    model, shapes = captured(freeze=freeze), itertools.product(range(1, 12), range(1, 101))

    def use(count):
        for shape in itertools.islice(shapes, count):
            model(torch.ones(*shape, 64))
        return allocated(), len(gc.get_objects())

    first, later = use(310), use(790)
    assert later[0] == first[0]
    assert later[1] < first[1] + 500
    assert rt.explain(model).replays > 1090


@pytest.fixture
def llama():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.slow
def test_generate_and_save_pretrained(llama, tmp_path):
    settings = {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 12, "min_new_tokens": 12}
    expected = llama.generate(**settings)
    assert_close(captured(llama, freeze=True).generate(**settings), expected)
    assert rt.explain(llama).captured[""] >= 5
    llama.save_pretrained(tmp_path)
    assert_close(type(llama).from_pretrained(tmp_path).generate(**settings), expected)


@pytest.mark.slow
def test_trainer_trains_and_evaluates(llama, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    rows = torch.randint(50, (8, 6), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row, "unused": "text"} for row in rows]

    def losses(model):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, learning_rate=0.01, per_device_eval_batch_size=2, use_cpu=True
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        before = trainer.evaluate()["eval_loss"]
        with torch.enable_grad():
            trainer.train()
        return before, trainer.evaluate()["eval_loss"]

    expected = losses(copy.deepcopy(llama))
    assert losses(captured(llama, freeze=True)) == pytest.approx(expected, rel=1e-4)
    assert rt.explain(llama).replays >= 4, rt.explain(llama)
