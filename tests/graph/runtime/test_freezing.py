"""`freeze=True` means one copy of the weights, whichever frontend it is given to."""

import copy
import ctypes
import types
import weakref

import numpy
import pytest
import torch
from common import assert_close, plain, randn
from torch import nn

import remotetensor as rt
from graph.support import CLOSE, compiled
from remotetensor.graph.frontends import trace_cache


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def frozen_by_dynamo(function, *_):
    return compiled(function, options={"freeze": True})


def frozen_trace(function, *examples):
    return rt.trace(function, *examples, freeze=True)


def frozen_model(model, *_):
    return rt.accelerate(model, freeze=True)


in_each_frontend = pytest.mark.parametrize("freeze", [frozen_trace, frozen_by_dynamo, frozen_model])
where_writes_are_not_seen = pytest.mark.parametrize("freeze", [frozen_trace, frozen_by_dynamo])


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).eval()


def normed(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout())
    model[1].running_mean.normal_()
    return model.eval()


class Calling(nn.Module):
    """Its forward is a function of itself and the arguments."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, value in members.items():
            is_buffer = type(value) is torch.Tensor
            self.register_buffer(name, value) if is_buffer else setattr(self, name, value)

    def forward(self, *args):
        return self.function(self, *args)


X = randn(4, 64)


def in_a_graph(run, *args):
    with rt.profile() as profile:
        result = run(*args)
    assert "fused" in profile.native or "linear" in profile.native
    return result


def assert_follows(model, reference, x=X, **tolerances):
    """At once, and then through a graph."""
    before = rt.explain(model).replays
    for _ in range(4):
        assert_close(model(x), reference(x), **(tolerances or CLOSE))
    assert rt.explain(model).replays >= before + 2, rt.explain(model)


@where_writes_are_not_seen
def test_every_shape_has_the_first_weights(freeze):
    model, old = normed(), normed()
    run = freeze(model, X)
    run(X)
    model.load_state_dict(normed(1).state_dict())
    for x in (X, X[:1], X[:3], X):
        assert_close(in_a_graph(run, x), old(x), **CLOSE)


@where_writes_are_not_seen
def test_freezing_again_takes_the_new_weights_and_leaves_the_first_copy(freeze):
    model, old = mlp(), mlp()
    first = freeze(model, X)
    first(X)
    model.load_state_dict(mlp(1).state_dict())
    second = freeze(model, X)
    for x in (X, X[:1]):
        assert_close(second(x), model(x), **CLOSE)
        assert_close(first(x), old(x), **CLOSE)


@where_writes_are_not_seen
@pytest.mark.slow
def test_a_weight_that_is_first_used_after_a_reload_meets_no_old_ones(freeze):
    def forward(self, x, both):
        return self.net(x) if both else self.net[0](x)

    model = Calling(forward, net=mlp())
    run = freeze(model, X, False)
    run(X, False)
    model.net.load_state_dict(mlp(1).state_dict())
    for both in (True, False):
        assert_close(run(X, both), model(X, both), **CLOSE)


@where_writes_are_not_seen
@pytest.mark.parametrize("change", ["parameter", "dtype"])
@pytest.mark.slow
def test_weights_that_no_longer_fit_the_copy_are_all_copied_again(freeze, change):
    model, x = mlp(), X
    run = freeze(model, x)
    run(x)
    if change == "dtype":
        model.double()
        x = x.double()
    else:
        torch.compiler.reset()  # Dynamo keeps the examples of a graph's first call.
        frozen_by_dynamo(mlp())(x)
        run(x)
        model[0].weight = nn.Parameter(randn(64, 64))
    model[2].weight.neg_()
    assert_close(run(x), model(x), **CLOSE)


@in_each_frontend
@pytest.mark.parametrize("gradients", [False, True])
def test_train_and_eval_are_followed(freeze, gradients):
    model, reference = normed(), normed()
    run = freeze(model, X)
    for step, training in enumerate([False] * 3 + [True] * 3 + [False] * 3):
        results = []
        for module, call in ((model, run), (reference, reference)):
            module.train(training)
            torch.manual_seed(step)
            with torch.set_grad_enabled(gradients and training):
                results.append(call(X + step).detach())
        assert_close(*results, **CLOSE)
        assert_close(model.state_dict(), reference.state_dict(), **CLOSE)
    in_a_graph(run, X)


@in_each_frontend
@pytest.mark.parametrize("kind", ["tensor", "parameter", "quantized"])
@pytest.mark.parametrize("holder", ["alone", "in an object"])
def test_an_argument_is_never_frozen(freeze, kind, holder):
    def forward(self, x, given):
        return self.net(x) @ (given if holder == "alone" else given.weight).T

    made = {"tensor": torch.clone, "parameter": nn.Parameter, "quantized": rt.quantize}
    weight = made[kind](randn(64, 64), *["int8"] * (kind == "quantized"))
    given = weight if holder == "alone" else types.SimpleNamespace(weight=weight)
    model = Calling(forward, net=mlp())
    run = freeze(model, X, given)
    for seed in range(1, 5):
        weight.copy_(randn(64, 64, seed=seed))
        assert_close(in_a_graph(run, X, given), mlp()(X) @ plain(weight).T, rtol=0, atol=0.01)
    assert freeze is not frozen_model or rt.explain(model).replays


@in_each_frontend
def test_tied_weights_have_one_copy(freeze, allocated):
    def footprint(tied):
        model = mlp()
        if tied:
            model[2].weight = model[0].weight
        expected, before = model(X), allocated()
        run = freeze(model, X)
        for _ in range(3):
            assert_close(run(X), expected, **CLOSE)
        return allocated() - before

    footprint(False)
    assert 0 < footprint(True) < footprint(False)


@pytest.mark.slow
def test_evicted_graphs_leave_nothing(allocated, monkeypatch):
    monkeypatch.setattr(trace_cache.TraceCache, "may_trace", lambda _: True)

    def add_ones(x):
        return x + torch.from_numpy(numpy.ones(tuple(x.shape), "f"))

    run = frozen_trace(add_ones, torch.ones(1))

    def used(sizes):
        for n in sizes:
            run(torch.ones(25_000 + n))
        return allocated()

    full = trace_cache.CAPACITY + 2
    first = used(range(full))
    assert used(range(full, full + 12)) < first + 200_000
    assert run.traces > full + 12


def split():
    torch._dynamo.graph_break()


@torch.compiler.disable
def eagerly(function, *args):
    function(*args)


def written_in_the_first_piece(self, x):
    self.total += x
    split()
    return self.total * 2


def written_in_the_last_piece(self, x):
    y = (self.total + x) * 2
    split()
    self.total += x
    return y


def written_through_a_view(self, x):
    view, y = self.total[:1], (self.total + x) * 2
    split()
    view += x
    return y


def written_before_any_piece(self, x):
    eagerly(torch.Tensor.add_, self.total, x)
    return self.total * 2


def written_through_data_after_every_piece(self, x):
    y = (self.total + x) * 2
    eagerly(lambda: self.total.data.add_(x))
    return y


def replaced_in_each_call(self, x):
    self.total = self.total + x
    return self.total * 2


@pytest.mark.parametrize(
    "forward",
    [
        written_in_the_first_piece,
        written_in_the_last_piece,
        written_through_a_view,
        written_before_any_piece,
        written_through_data_after_every_piece,
        replaced_in_each_call,
    ],
)
def test_dynamo_freezes_no_buffer_that_the_model_writes(forward):
    model = Calling(forward, total=torch.zeros(1))
    run = frozen_by_dynamo(model)
    assert [run(torch.ones(1)).item() for _ in range(4)] == [2, 4, 6, 8]


def test_dynamos_pieces_share_one_copy_and_see_no_reload():
    def forward(self, x):
        weight, y = self.net[0].weight, self.net(x)
        split()
        return self.net(y) @ weight

    model, old = (Calling(forward, net=normed()) for _ in range(2))
    run = frozen_by_dynamo(model)
    run(X)
    model.net.load_state_dict(normed(1).state_dict())
    for x in (X, X[:1]):
        assert_close(in_a_graph(run, x), old(x), **CLOSE)


@pytest.mark.parametrize("end", ["the model dies", "reset"])
def test_dynamos_copies_are_freed(end, allocated):
    run = frozen_by_dynamo(lambda model, x: model(x))
    first, model = mlp(), mlp(1)
    run(first, X)  # Dynamo keeps the examples of a graph's first call.
    before = allocated()
    assert_close(run(model, X), model(X), **CLOSE)
    assert allocated() > before
    if end == "reset":
        torch.compiler.reset()
        assert allocated() < before
    else:
        weight = weakref.ref(model[0].weight)
        del model
        assert allocated() == before
        assert weight() is None


@pytest.mark.slow
def test_a_buffer_that_dynamos_graph_replaces_is_not_compiled_for_each_call(capsys):
    model = Calling(replaced_in_each_call, total=torch.zeros(1))
    run = compiled(model, options={"freeze": True, "print": True})
    for _ in range(10):
        run(torch.ones(1))
    assert 1 <= capsys.readouterr().out.count("graph on cpu") <= 3


def step_of(optimizer):
    def step(model):
        with torch.enable_grad():
            model(X).square().mean().backward()
        optimizer(model.parameters(), lr=0.1).step()

    return step


def set_data(model):
    for seed in (1, 2):  # The second may be given the address that the weight had.
        model[0].weight.data = model[0].weight.data * 0 + randn(64, 64, seed=seed)


WRITES = {
    "load_state_dict": lambda m: m.load_state_dict(mlp(1).state_dict()),
    "assign": lambda m: m.load_state_dict(mlp(1).state_dict(), assign=True),
    "in place": lambda m: m[2].weight.mul_(2),
    "one element": lambda m: m[2].weight[3, 3].fill_(9),
    "data in place": lambda m: m[2].weight.data.neg_(),
    "data of a bias": lambda m: m[0].bias.data.add_(1),
    "data": set_data,
    "to": lambda m: m.to(torch.bfloat16).float(),
    "sgd": step_of(torch.optim.SGD),
    "fused adam": step_of(lambda *args, **kwargs: torch.optim.Adam(*args, **kwargs, fused=True)),
}


@pytest.mark.filterwarnings("ignore:.*(widen|quantized)")
@pytest.mark.parametrize(
    "setting",
    [{}, {"weights": "int8"}, pytest.param({"device": "npu"}, marks=pytest.mark.slow)],
    ids=str,
)
@pytest.mark.parametrize("write", WRITES)
def test_accelerate_freezes_again_after_a_write(write, setting):
    model, eager = rt.accelerate(mlp(), freeze=True, **setting), rt.accelerate(mlp(), **setting)
    tolerances = {"rtol": 0.01, "atol": 0.01} if setting else CLOSE
    assert_follows(model, eager, **tolerances)
    WRITES[write](model)
    WRITES[write](eager)
    assert_follows(model, eager, **tolerances)


def test_statistics_that_eager_calls_update_are_followed():
    model, reference = rt.accelerate(normed(), freeze=True), normed()
    for _ in range(2):
        assert_follows(model, reference)
        for norm in (model[1], reference[1]):
            nn.functional.batch_norm(X + 3, norm.running_mean, norm.running_var, training=True)
    assert_follows(model, reference)


def test_a_write_that_no_sample_shows_is_found_when_other_state_changes():
    model, reference = rt.accelerate(mlp(), freeze=True), mlp()
    assert_follows(model, reference)
    for each in (model, reference):
        ctypes.c_float.from_address(torch.Tensor.data_ptr(each[2].weight) + 4).value += 5
        each.merged = True
    assert_follows(model, reference)


def test_a_model_that_was_made_in_inference_mode_is_followed():
    with torch.inference_mode():
        model, reference = rt.accelerate(mlp(), freeze=True), mlp()
        assert_follows(model, reference)
        for each in (model, reference):
            each[2].weight[0, 1] += 5
        assert_follows(model, reference)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("setting", [{}, {"weights": "int8"}, {"device": "npu"}], ids=str)
def test_adapters_are_switched_and_merged(setting):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["0", "2"], init_lora_weights=False)
    eager = peft.get_peft_model(rt.accelerate(mlp(), **setting), config).eval()
    eager.add_adapter("other", copy.deepcopy(config))
    rt.accelerate(eager.eval(), setting.get("device"))
    model = rt.accelerate(copy.deepcopy(eager), setting.get("device"), freeze=True)
    changes = [
        lambda m: None,
        lambda m: m.merge_adapter(),
        lambda m: (m.unmerge_adapter(), m.set_adapter("other")),
        lambda m: m.merge_adapter(),
    ]
    for change in changes:
        change(model), change(eager)
        assert_follows(model, eager, rtol=0.02, atol=0.02)
    assert_follows(model.merge_and_unload(), eager.merge_and_unload(), rtol=0.02, atol=0.02)
