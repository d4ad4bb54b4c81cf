"""`accelerate(compile=True)`: a captured model behaves as a model."""

import copy
import functools
import gc
import inspect
import io
import itertools
import math
import pickle
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from common import assert_close, gradients, randn
from torch import nn

import remotetensor as rt
from remotetensor.graph.frontends import trace_cache
from remotetensor.model import capture, captured_forward, turnstile

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
X = randn(4, 64)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        """A residual block."""
        return x + self.down(self.up(x).relu()) * scale


class Net(nn.Module):
    def __init__(self, block=Block, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(block() for _ in range(2))

    def forward(self, x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x, scale)
        return x


class Printing(Net):
    def forward(self, x):
        x = self.layers[0](x)
        print("halfway")
        return self.layers[1](x)


class PrintingBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Block()

    def forward(self, x, scale):
        print("block")
        return self.inner(x, scale)


def captured(model=None, **settings):
    return rt.accelerate(model or Net(), compile=True, **settings)


def warm(model=None, **settings):
    model = captured(model, **settings)
    for _ in range(3):
        model(X)
    return model


def assert_replays(model, reference=None, x=X, call=None, **tolerances):
    before, expected = rt.explain(model).replays, (reference or Net())(x)
    for _ in range(4):
        assert_close((call or model)(x), expected, **(tolerances or CLOSE))
    assert rt.explain(model).replays >= before + 2, rt.explain(model)


def attributes(model):
    return [sorted(vars(module)) for module in model.modules()]


def test_a_call_is_captured_once_it_repeats():
    model, counts = captured(), []
    for length in (5, 5, 9, 12, 30):
        assert_close(model(randn(length, 64)), Net()(randn(length, 64)), **CLOSE)
        counts.append(rt.explain(model).replays)
    assert counts == [0, 1, 1, 2, 3]
    assert rt.explain(model).graphs == 2


def test_hooks_on_the_model_run_once_a_call_around_its_graph():
    model, seen = warm(), []
    model.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
    model.register_forward_hook(lambda _, args, result: seen.append(1) or -result)
    assert_replays(model, lambda x: -Net()(x * 2))
    assert len(seen) == 4


def test_a_hook_inside_is_followed_as_it_comes_and_goes():
    model, reference = warm(), Net()
    hooks = [m.layers[0].up.register_forward_hook(lambda *a: -a[2]) for m in (model, reference)]
    assert_replays(model, reference)
    hooks[0].remove()
    assert_replays(model)


def test_what_cannot_be_captured_runs_once_a_call_with_its_submodules_captured(capsys):
    model = captured(Printing())
    for _ in range(8):
        assert_close(model(X), Net()(X), **CLOSE)
    assert capsys.readouterr() == ("halfway\n" * 8, "")
    explanation = rt.explain(model)
    line = Printing.forward.__code__.co_firstlineno + 2
    assert list(explanation.reasons) == [""]
    assert "print" in explanation.reasons[""]
    assert f"{__file__}:{line}" in explanation.reasons[""]
    assert list(explanation.captured) == ["layers.0", "layers.1"]
    assert explanation.graphs == 2
    assert explanation.replays == sum(explanation.captured.values()) >= 10
    assert str(explanation).splitlines() == [
        f"graphs: 2, replays: {explanation.replays}",
        *(f"  {name}: {count} replays" for name, count in explanation.captured.items()),
        f"  the model runs eagerly: {explanation.reasons['']}",
    ]


def test_the_insides_of_a_layer_are_wrapped_only_once_it_is_declined(capsys):
    model = captured(Net(PrintingBlock))
    assert list(capture.captured_forwards(model)) == ["", "layers.0", "layers.1"]
    for _ in range(8):
        model(X)
    assert capsys.readouterr().out == "block\n" * 16
    assert list(rt.explain(model).captured) == ["layers.0.inner", "layers.1.inner"]


def test_a_submodule_of_one_call_is_left_alone():
    class Doubling(nn.Module):
        def forward(self, x):
            return x * 2

    model = captured(nn.ModuleDict({"small": Doubling(), "large": Block()}))
    for _ in range(3):
        assert_close(model["small"](X), X * 2)
        model["large"](X)
    assert "forward" not in vars(model["small"])
    assert (list(rt.explain(model).captured), rt.explain(model).reasons) == (["large"], {})


def test_the_models_own_error_is_raised_and_is_not_held_against_it():
    model = captured()
    for _ in range(5):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(randn(4, 3))
    assert_replays(model)
    assert rt.explain(model).reasons == {}


def test_graphs_that_keep_missing_give_way():
    model = captured()
    for step in range(40):
        assert_close(model(X, step / 40), Net()(X, step / 40), **CLOSE)
    assert "keep missing" in rt.explain(model).reasons[""]
    assert capture.captured_forwards(model)[""].graphs <= 4


@pytest.mark.parametrize(("calls", "graphs"), [(3, 4), (8, 7)])
def test_only_graphs_that_are_much_used_earn_more_traces(monkeypatch, calls, graphs):
    for name, value in {"CAPACITY": 4, "_REPAYING": 6, "_REST": math.inf}.items():
        monkeypatch.setattr(trace_cache, name, value)
    model = captured(Block())
    for scale in range(7):
        for _ in range(calls):
            model(X, scale + 0.5)
    assert rt.explain(model).graphs == graphs


def test_a_trace_leaves_the_garbage_collector_as_it_was():
    thresholds = gc.get_threshold()
    assert rt.explain(warm()).graphs and rt.explain(warm(Printing())).reasons
    assert gc.get_threshold() == thresholds != (thresholds[0], trace_cache._SELDOM, thresholds[2])


def set_clock(monkeypatch, *intervals):
    """The wrapper's timer advances by these, in turn, each time that it is read."""
    readings = itertools.accumulate(itertools.cycle(intervals))
    clock = types.SimpleNamespace(perf_counter=readings.__next__, monotonic=lambda: 0)
    monkeypatch.setattr(captured_forward, "time", clock)
    monkeypatch.setattr(captured_forward, "_SETTLED", 4)


@pytest.mark.parametrize(("replay", "eager"), [(1, 2), (2, 1)])
def test_a_graph_that_loses_to_eager_calls_gives_way(monkeypatch, replay, eager):
    set_clock(monkeypatch, 0, replay, 0, eager)
    model, reference = captured(Net().layers[0]), Net().layers[0]
    for _ in range(20):
        assert_close(model(X), reference(X), **CLOSE)
    assert ("forward" in vars(model)) == (replay < eager)
    assert ("slower" in str(rt.explain(model))) == (replay > eager)
    assert (rt.explain(model).replays == 19) == (replay < eager)
    assert attributes(pickle.loads(pickle.dumps(copy.deepcopy(model)))) == attributes(reference)
    assert attributes(rt.restore(model)) == attributes(reference)


@pytest.mark.parametrize("seconds", [1e-5, 1e-2])
def test_a_brief_forward_that_cannot_be_captured_loses_its_wrapper(monkeypatch, capsys, seconds):
    set_clock(monkeypatch, seconds)
    model = captured(Printing())
    for _ in range(40):
        model(X)
    assert capsys.readouterr().out == "halfway\n" * 40
    assert ("forward" in vars(model)) == (seconds > 1e-3)
    assert "print" in rt.explain(model).reasons[""]


@pytest.mark.parametrize("freeze", [False, True])
def test_training_steps_run_eagerly_and_inference_resumes(freeze):
    model, reference = captured(freeze=freeze), Net()
    for _ in range(4):
        assert_replays(model, reference)
        replays = rt.explain(model).replays
        for each in (model, model, model, reference, reference, reference):
            each.zero_grad()
            with torch.enable_grad():
                each(X).square().mean().backward()
            torch.optim.SGD(each.parameters(), lr=0.1).step()
        assert_close(gradients(model), gradients(reference), **CLOSE)
        assert rt.explain(model).replays == replays
        assert "gradient" in rt.explain(model).reasons[""]
    with torch.enable_grad():
        assert_replays(model.requires_grad_(False), reference)
        assert rt.explain(model).reasons == {}
        x, y = X.clone().requires_grad_(), X.clone().requires_grad_()
        (model(x).sum() + reference(y).sum()).backward()
    assert_close(x.grad, y.grad, **CLOSE)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("setting", [{"weights": "int4"}, {"device": "npu"}], ids=str)
def test_quantized_weights_and_the_npu(setting, freeze):
    model, eager = captured(freeze=freeze, **setting), rt.accelerate(Net(), **setting)
    assert_replays(model, eager, rtol=0.01, atol=0.01)
    assert model(X).remote_device == eager(X).remote_device


def test_offloaded_weights_run_eagerly():
    model = warm(max_memory=40_000)
    assert_close(model(X), Net()(X), **CLOSE)
    assert "offloaded" in rt.explain(model).reasons[""]


def test_autocast_runs_eagerly():
    model = warm()
    with torch.autocast("cpu"):
        assert_close(model(X), Net()(X), rtol=0.02, atol=0.02)
    assert "autocast" in rt.explain(model).reasons[""]
    assert_replays(model)


@pytest.mark.parametrize("freeze", [False, True])
def test_threads_share_a_model(freeze):
    model, reference = captured(freeze=freeze), Net()

    @torch.no_grad()
    def work(seed):
        for step in range(20):
            x = randn(2 + (seed + step) % 5, 64, seed=step)
            assert_close(model(x), reference(x), **CLOSE)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert rt.explain(model).replays > 20


def test_threads_lose_no_change_to_a_modules_state():
    class Remembering(Block):
        def forward(self, x, outputs):
            self.last = y = super().forward(x)
            outputs.append(y)

    model = captured(Remembering())
    reference = copy.deepcopy(model)

    @torch.no_grad()
    def work(seed):
        x, outputs = randn(4, 64, seed=seed), []
        for _ in range(20):
            model(x, outputs)
            assert_close(outputs.pop(), Block.forward(reference, x), **CLOSE)
            assert not outputs

    work(0)
    assert rt.explain(model).replays > 10
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert type(model.last) is rt.RemoteTensor


def test_a_forward_that_waits_for_its_own_thread_does_not_hang(monkeypatch):
    class Delegating(Net):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(torch.no_grad()(super().forward), x).result()

    monkeypatch.setattr(turnstile, "LONGEST_WAIT", 0.02)
    model = captured(Delegating())
    for _ in range(8):
        assert_close(model(X), Net()(X), **CLOSE)
    assert "another thread" in rt.explain(model).reasons["layers.0"]


def test_a_thread_is_alone_until_it_is_done():
    gate, order = turnstile.Turnstile(), []

    def enter():
        gate.inside.append(threading.get_ident())
        gate.admit(threading.get_ident())
        order.append("entered")

    def action():
        other.start()
        other.join(0.05)
        order.append("done")

    other = threading.Thread(target=enter)
    enter()
    gate.run_alone(action, True, None)
    other.join()
    assert order == ["entered", "done", "entered"]
    assert gate.run_alone(list, False, "crowded") == "crowded"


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
