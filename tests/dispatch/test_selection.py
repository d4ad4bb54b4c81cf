"""Sorting, top-k, sampling and scattering give exactly what torch gives, ties and errors too."""

import random
import sys
import threading

import pytest
import torch
from torch.testing import assert_close

import remotetensor as rt
from remotetensor.dispatch import imitations
from remotetensor.testing.agreement import BIT_EXACT
from remotetensor.testing.checks.case import compare_with_torch

pytestmark = pytest.mark.skipif(
    bool(imitations.withdrawn) and sys.platform != "linux",
    reason="this torch was built with another C++ library",
)

remote = rt.RemoteTensor.from_torch
SPECIAL = torch.tensor([0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf, 1e-45, -1, 1])


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def rows(length, generator):
    """One of each shape that a quicksort or a heap treats differently."""
    noise, ramp = torch.randn(length, generator=generator), torch.arange(length)
    return torch.stack(
        [
            noise,
            noise.bfloat16().float(),
            noise.round(),
            noise.masked_fill(noise < 2.5, -torch.inf),
            noise.masked_fill(noise < 2.5, torch.inf),
            torch.zeros(length).copysign(noise),
            ramp // 3,
            -(ramp // 3),
            torch.minimum(ramp, length - ramp) // 2,
            SPECIAL[torch.randint(len(SPECIAL), [length], generator=generator)],
        ]
    )


def assert_same(function, *arguments):
    assert compare_with_torch(function, arguments, BIT_EXACT) is None


def test_ties_are_sorted_as_in_torch(on_each_instruction_set):
    generator = seeded()
    for length in [*range(1, 140), 255, 511, 512, 513, 1025, 4099]:
        assert_same(torch.sort, rows(length, generator), -1, length % 2 == 0)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_threads_share_one_row(keeps_thread_count, threads):
    torch.set_num_threads(threads)
    for row in rows(49_152, seeded()):
        assert_same(torch.sort, row)


def test_ties_are_picked_as_in_torch(on_each_instruction_set):
    generator, choices = seeded(), random.Random(0)
    for length in [1, 2, 17, 63, 64, 65, 640, 3203]:
        for k in {1, length, length // 64 or 1, length // 64 + 1, choices.randint(1, length)}:
            largest, ordered = choices.random() < 0.5, choices.random() < 0.5
            assert_same(torch.topk, rows(length, generator), k, -1, largest, ordered)


@pytest.mark.parametrize("dim", [0, 2, -1])
def test_any_dimension_of_any_layout(dim):
    x = torch.randn(36, 1, 20, 40, generator=seeded()).round()
    for view in (x, x.permute(2, 1, 3, 0), x[::2, :, 1:, ::2], x.expand(-1, 2, -1, -1)):
        assert_same(torch.sort, view, dim)
        assert_same(torch.topk, view, 3, dim)


def draw(weights, count, generator):
    """The samples, and the state that they leave."""
    drawn = torch.multinomial(weights, count, generator=generator)
    return drawn.tolist(), (generator or torch.default_generator).get_state().tolist()


@pytest.mark.parametrize("given", [False, True])
def test_samples_and_states_are_torchs(on_each_instruction_set, given):
    source, calls = seeded(), []
    for length in [1, 2, 7, 16, 303, 304, 305, 312, 624, 1000, 5003]:
        noise = torch.randn(3, length, generator=source)
        peaked = noise.masked_fill(noise < noise.amax(1, keepdim=True) - 0.5, -torch.inf)
        tiny, huge = noise.exp() * 1e-42 + 1e-45, noise.sigmoid() * 3e38
        for weights in (noise.softmax(1), peaked.softmax(1), tiny, huge, noise.exp()[0]):
            calls += [(weights, 1), (weights[..., ::2].abs() + 1e-45, max(length // 128, 1))]
        calls.append((peaked.softmax(1), max(length // 64, 1)))  # Fewer than that are possible.

    def run(convert):
        generator, results = seeded(5) if given else None, []
        torch.manual_seed(5)
        for i, (weights, count) in enumerate(calls):
            results.append(draw(convert(weights), count, generator))
            torch.randn(i % 3, generator=generator)  # It caches a number.
            torch.rand(i % 2, generator=generator)  # It takes one word, where we take pairs.
        return results

    with rt.profile() as profile:
        assert run(remote) == run(torch.clone)
    assert profile.native["multinomial"] == len(calls)


def test_a_draw_of_zero_makes_a_weight_of_zero_win_as_in_torch(on_each_instruction_set):
    generator = seeded()
    torch.rand(1, generator=generator)
    state = generator.get_state()
    state.view(torch.int64)[3 + 41 : 3 + 43] = 0  # The words of the 21st draw.
    weights = torch.ones(100).index_fill(0, torch.tensor([20]), 0)
    expected = draw(weights, 1, generator.set_state(state))
    with rt.strict():
        assert draw(remote(weights), 1, generator.set_state(state)) == expected
    assert expected[0] == [20]


def test_no_draw_is_lost_when_threads_share_a_generator():
    weights, turns = torch.rand(2001, generator=seeded()), 150
    shared, alone, native_calls = seeded(), seeded(), []

    def sample(x):
        with rt.profile() as profile:
            for _ in range(turns):
                torch.multinomial(x, 1, generator=shared)
        native_calls.append(profile.native["multinomial"])

    threads = [
        threading.Thread(target=sample, args=[x])
        for x in (remote(weights), remote(weights), weights)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.empty(len(threads) * turns * len(weights)).exponential_(generator=alone)
    assert torch.equal(shared.get_state(), alone.get_state())
    assert sorted(native_calls) == [0, turns, turns]


INDEX = torch.tensor([[0, 2, 2], [1, 1, 0], [2, 0, 1]])
LEFT_TO_TORCH = """
x.sort(stable=True) x.double().sort() x.long().topk(2) x[:0].sort() x[0,0].sort() x.topk(0)
x[0,0].expand(40).sort() x.repeat(30,1).topk(1) x.sort(2)
x.topk(4) x.topk(-1) torch.topk(x,2,out=(x.new_empty(3,2),index.new_empty(3,2)))
x.multinomial(2,True) x.multinomial(3) x.T.multinomial(1) x.double().multinomial(1)
torch.multinomial(x,1,out=index.new_empty(0)) x.multinomial(0) x.multinomial(4)
x[None].multinomial(1) (x-2).multinomial(1) (x/0).multinomial(1) (-x).sqrt().multinomial(1)
(x*index[:,:1]).multinomial(1) x[:,:0].multinomial(1) x.repeat(30,1).multinomial(1)
torch.isin(x,index) torch.isin(x,1) torch.isin(x>1,x>1) torch.isin(x,x[:0])
torch.isin(index.repeat(99,9),(index*2**62).repeat(2,1)) torch.isin(x.repeat(99,9),x.repeat(2,1))
x.scatter(1,index+1,x) x.scatter_(1,index-1,7) x.scatter(1,index.int(),x) x.scatter(1,index,x[:2])
x.scatter(1,index,x.double()) x.scatter_(1,index,x) x.scatter(1,index[0],x) x.scatter(1,index,1e39)
x.scatter(1,index,2,reduce="add") x[:2].scatter(1,index,x) index.scatter_(1,index,1)
x.take_along_dim(index-1,1) x.take_along_dim(index+1,1) x.take_along_dim(index[:2],1)
x.take_along_dim(index) x.take_along_dim(index.int(),1) x.take_along_dim(index[0],1)
"""


@pytest.mark.parametrize("expression", LEFT_TO_TORCH.split())
def test_what_no_kernel_takes_is_as_in_torch(expression):
    def run(convert):
        x = convert(torch.arange(1.0, 10).view(3, 3) % 4 + 1)
        torch.manual_seed(0)
        try:
            result = eval(expression, {"torch": torch, "x": x, "index": convert(INDEX)})
        except (RuntimeError, IndexError) as error:
            return repr(error), torch.get_rng_state().tolist()
        tensors = [*result, x] if isinstance(result, tuple) else [result, x]
        return [(y.dtype, y.tolist()) for y in tensors], torch.get_rng_state().tolist()

    assert run(remote) == run(torch.clone)


def test_gradients_come_from_torch():
    def gradient(x):
        x.requires_grad_()
        picked = x.sort().values.scatter(1, INDEX, x.topk(3).values * 2).take_along_dim(INDEX, 1)
        return torch.autograd.grad((picked * INDEX).sum(), x)

    x = torch.randn(3, 5, generator=seeded())
    assert_close(gradient(remote(x)), gradient(x.clone()))


def filter_and_draw(logits):
    logits = logits.masked_fill(logits < logits.topk(50).values[:, -1:], -torch.inf)
    ordered, places = torch.sort(logits)
    dropped = ordered.softmax(-1).cumsum(-1) <= 0.1
    weights = logits.masked_fill(dropped.scatter(1, places, dropped), -torch.inf).softmax(-1)
    torch.multinomial(weights, 1)  # Unused, it still advances the generator.
    constant = torch.multinomial(torch.ones(2, 1000), 1)
    drawn = torch.cat([torch.multinomial(weights, 1), torch.multinomial(weights, 1), constant], 1)
    return drawn, torch.isin(drawn, places[:, -1])


@pytest.mark.parametrize("freeze", [False, True])
def test_a_graph_draws_afresh_and_in_order(freeze):
    logits = torch.randn(2, 4000, generator=seeded()).bfloat16().float()
    graph, results = rt.trace(filter_and_draw, logits, freeze=freeze), []
    with rt.profile() as profile:
        for function in (graph, filter_and_draw):
            torch.manual_seed(0)
            results.append([*(function(logits) for _ in range(3)), torch.get_rng_state()])
    assert_close(*results)
    counts = {op: profile.native[op] for op in ("topk", "sort", "scatter", "isin", "multinomial")}
    assert counts == {"topk": 3, "sort": 3, "scatter": 3, "isin": 3, "multinomial": 12}


def test_the_npu_leaves_them_to_torch():
    logits, results = torch.randn(2, 400, generator=seeded()), []
    with rt.profile() as profile:
        for x in (remote(logits, "npu"), logits):
            torch.manual_seed(0)
            results.append(filter_and_draw(x))
    assert_close(*results)
    assert results[0][0].remote_device == "npu:0"
    assert {"topk", "sort", "scatter", "isin", "multinomial"} <= set(profile.fallback)


def test_a_kernel_that_differs_from_this_torch_is_withdrawn(monkeypatch):
    sort, removed = torch.sort, []

    def stable_in_torch(x, **options):
        return sort(x, **options) if type(x) is rt.RemoteTensor else sort(x, stable=True, **options)

    monkeypatch.setattr(torch, "sort", stable_in_torch)
    monkeypatch.setattr(imitations, "withdrawn", set())
    monkeypatch.setattr(imitations.native, "remove_routes_to", removed.append)
    imitations.withdraw_those_that_differ()
    assert removed == ["sort"] and imitations.withdrawn == {"sort"}


def test_filtered_logits_skip_no_work_that_matters(on_each_instruction_set):
    logits = torch.full((5, 5000), -torch.inf)
    logits[1:, [17, 2048, 3071, 4999]] = torch.tensor([1.0, -2, 0.5, 3])
    logits[2, 3000], logits[3, 3000] = torch.nan, torch.inf
    logits[4, 1024] = -0.0
    for function in (torch.softmax, torch.log_softmax):
        with rt.strict():
            assert_close(function(remote(logits), 1), function(logits, 1), equal_nan=True)
    assert_same(torch.cumsum, logits.nan_to_num(torch.nan, torch.inf, -0.0), 1)


ASSIGNMENTS = """
x[...,-1:]=0 x[1]=2.5 x[None,:,::2]=True x[1,2]=-torch.inf x[:0]=1 i[:,1]=2.7 b[0]=0 x[()]=3
"""
ASSIGNMENTS_IN_TORCH = """
x[3]=0 x[0,0,0]=0 x[::-1]=0 x[0]=1e39 i[0]=2**70 i[0]=torch.nan b[0]=2 x[i[0]]=0 x[0]=x[1]
x[0].expand(2,3)[:]=0 x.requires_grad_()[0]=0 x.__delitem__(0)
"""


@pytest.mark.parametrize("statement", (ASSIGNMENTS + ASSIGNMENTS_IN_TORCH).split())
def test_assigning_a_number(statement):
    def run(convert):
        tensors = {"x": convert(INDEX / 2), "i": convert(INDEX), "b": convert(INDEX > 0)}
        with rt.profile() as profile:
            try:
                outcome = exec(statement, {"torch": torch, **tensors})
            except Exception as error:
                outcome = repr(error)
        return profile, outcome, [(x.tolist(), x._version) for x in tensors.values()]

    profile, *ours = run(remote)
    _, *theirs = run(lambda x: remote(x).as_plain())
    assert ours == theirs
    if statement in ASSIGNMENTS.split():
        assert (profile.native, profile.fallback) == ({"fill": 1}, {})
