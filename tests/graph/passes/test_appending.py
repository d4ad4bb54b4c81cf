"""A graph's `cat` onto its last result grows in place, and nothing but the time shows it."""

import copy
import gc
import io
import pickle
import random
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remotetensor as rt
from remotetensor.core.growing import GrowingTensor


def step(cache, rows):
    cache = torch.cat([cache, rows], dim=-2)
    return cache, F.scaled_dot_product_attention(rows, cache, cache)


def windowed(cache, rows):
    cache, attended = step(cache, rows)
    return cache[:, :, -6:], attended


def rows(count=1, dtype=torch.float32):
    return torch.randn(2, 3, count, 8).to(dtype)


def address(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor.data_ptr(tensor)


def grown(function=step, steps=6, dtype=torch.float32):
    """The traced function, a cache that it has grown, and the same from torch."""
    ours = expected = rows(4, dtype)
    traced = rt.trace(function, ours, rows(1, dtype))
    for _ in range(steps):
        new = rows(1, dtype)
        ours, expected = traced(ours, new)[0], function(expected, new)[0]
    assert type(ours) is GrowingTensor
    return traced, ours, expected


@pytest.mark.parametrize("function", [step, windowed])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cache_is_seldom_copied(function, dtype):
    traced, ours, expected = grown(function, dtype=dtype)
    traces, copies = traced.traces, 0
    row_bytes = 8 * expected.element_size()
    for _ in range(200):
        new, before = rows(1, dtype), address(ours)
        (ours, attended), (expected, wanted) = traced(ours, new), function(expected, new)
        copies += address(ours) - before not in (0, row_bytes)
        torch.testing.assert_close(attended.to_torch(), wanted, atol=0.03, rtol=0.03)

    assert copies <= (5 if function is step else 200 // 7)
    assert traced.traces == traces
    assert "append(" in str(traced)
    assert "0 in torch" in str(traced)
    assert torch.equal(ours, expected)


def saved(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


USES = {
    "view": lambda x: x.view(-1),
    "strides": lambda x: torch.tensor([*x.stride(), x.storage_offset(), x.is_contiguous()]),
    "storage": lambda x: torch.tensor(x.untyped_storage().nbytes()),
    "function": lambda x: torch.as_strided(x, (5,), (41,)),
    "in a list": lambda x: torch.stack(tensors=[x, x]),
    "operator": lambda x: 1 - x,
    "beside a RemoteTensor": lambda x: rt.RemoteTensor.from_torch(torch.ones(8)) + x,
    "index": lambda x: x[:, :, :-2],
    "numpy": lambda x: torch.tensor(x.numpy().strides),
    "DLPack": lambda x: torch.from_dlpack(x).view(-1),
    "subclass": lambda x: x.as_subclass(torch.Tensor).view(-1),
    "parameter": lambda x: nn.Parameter(x).detach().view(-1),
    "deep copy": lambda x: copy.deepcopy(x).view(-1),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)).view(-1),
    "save": lambda x: saved(x).view(-1),
    "gradient": lambda x: torch.autograd.grad(x.requires_grad_().square().sum(), x)[0],
    "vmap": lambda x: torch.vmap(lambda y: y + x.view(-1))(torch.ones(2, 1)),
    "grad transform": lambda x: torch.func.grad(lambda y: (y * x).sum())(torch.ones(8)),
    "another graph": lambda x: rt.trace(lambda y: y.view(-1) * 2, torch.ones(x.shape))(x),
    "Dynamo": lambda x: torch.compile(lambda y: y.view(-1) * 2, backend="remotetensor")(x),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_any_use_finds_torchs_tensor(use):
    _, ours, expected = grown()
    torch.testing.assert_close(use(ours), use(expected), check_stride=True)
    assert type(ours) is rt.RemoteTensor


def test_asking_for_its_shape_copies_nothing():
    _, ours, expected = grown()
    for ask in (lambda x: (x.shape, x.size(-2), x.ndim, x.dtype, x.device), torch.numel):
        assert ask(ours) == ask(expected)
    assert isinstance(ours, rt.RemoteTensor)
    assert not isinstance(ours, dict)
    assert type(ours) is GrowingTensor


def test_a_cache_that_is_used_between_steps_is_copied_only_once():
    """As in a beam search."""
    traced, ours, _ = grown()
    for _ in range(3):
        ours = traced(ours.index_select(0, torch.tensor([1, 0])), rows())[0]
    before = address(ours)
    assert ours.data_ptr() == before


def test_appending_no_rows_gives_another_tensor():
    def cat(cache, new):
        return torch.cat([cache, new], 2)

    ours = rows(4)
    traced = rt.trace(cat, ours, rows())
    for _ in range(4):
        ours = traced(ours.clone(), rows())
        same, expected = traced(ours, rows(0)), ours.clone()
        ours.add_(1)
        assert torch.equal(same, expected)


def test_an_inference_tensor_stays_one():
    with torch.inference_mode():
        _, inside, expected = grown()
    _, outside, _ = grown()
    assert inside.is_inference()
    assert torch.equal(inside, expected)
    with torch.inference_mode():
        assert not outside.is_inference()


@pytest.mark.parametrize("function", [step, windowed])
@pytest.mark.parametrize("seed", range(4))
def test_tensors_that_are_kept_never_affect_each_other(function, seed):
    choose = random.Random(seed)
    traced, *first = grown(function)
    pairs, in_place = [first], 0
    for _ in range(120):
        pair = pairs[-1] if choose.random() < 0.7 else choose.choice(pairs)
        action = choose.random()
        if action < 0.8:
            new = rows(choose.choice((1, 1, 1, 3)))
            pairs.append((traced(pair[0], new)[0], function(pair[1], new)[0]))
            in_place += 0 <= address(pairs[-1][0]) - address(pair[0]) <= new.nbytes // 6
        elif action < 0.9:
            for cache in pair:
                cache.add_(1)
        elif pair[1].size(2) > 4:
            pairs.append([cache[:, :, :-1] for cache in pair])

    assert in_place > 10
    for ours, expected in pairs:
        assert torch.equal(ours, expected)


def test_threads_may_go_on_from_one_cache():
    traced, shared, expected = grown()
    outcomes = []

    def go_on(new):
        ours, wanted = shared, expected
        for _ in range(30):
            ours, wanted = traced(ours, new)[0], step(wanted, new)[0]
        outcomes.append(torch.equal(ours, wanted) and torch.equal(shared, expected))

    threads = [threading.Thread(target=go_on, args=(rows(),)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == [True] * 4


def written(cache, new):
    return [torch.cat([cache, new], 2).mul_(2)]


def returned_twice(cache, new):
    cache = torch.cat([cache, new], 2)
    return [cache, cache[0]]


def flattened(cache, new):
    cache = torch.cat([cache, new], 2)
    return [cache, cache.view(-1).sum()]


def old_is_read(cache, new):
    return [torch.cat([cache, new], 2), cache.sum()]


def promoted(cache, new):
    return [torch.cat([cache, new.double()], 2).float()]


@pytest.mark.parametrize("function", [written, returned_twice, flattened, old_is_read, promoted])
def test_a_cat_whose_memory_matters_stays_one(function):
    ours = expected = rows(4)
    traced = rt.trace(function, ours, rows())
    for _ in range(4):
        new = rows()
        results, wanted = traced(ours, new), function(expected, new)
        torch.testing.assert_close(results, wanted, check_stride=True)
        ours, expected = results[0], wanted[0]
    assert traced.traces == 2
    assert "append(" not in str(traced)


def test_rows_that_do_not_fit_raise_torchs_error_and_lose_nothing():
    traced, ours, expected = grown()
    with pytest.raises(RuntimeError, match="must match"):
        traced(ours, torch.randn(2, 3, 1, 7))
    assert torch.equal(ours, expected)


def test_ctrl_c_in_its_first_use_is_not_lost():
    def interrupt(frame, event, _):
        if event == "call" and frame.f_globals["__name__"] == GrowingTensor.__module__:
            raise KeyboardInterrupt

    _, ours, expected = grown()
    try:
        sys.setprofile(interrupt)
        with pytest.raises(KeyboardInterrupt):
            torch.neg(ours)
    finally:
        sys.setprofile(None)
    assert torch.equal(ours, expected)


def test_a_dropped_cache_frees_its_memory():
    traced, ours, _ = grown()
    del ours
    gc.collect()
    before = rt.memory_stats().allocated
    ours = rows(4)
    for _ in range(50):
        ours = traced(ours, rows())[0]
    assert ours.numel() * 4 <= rt.memory_stats().allocated - before <= ours.numel() * 8
    del ours
    assert rt.memory_stats().allocated == before


class KeepsItsCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.cache = nn.Linear(8, 8), rows(2)

    def forward(self, x):
        self.cache, attended = step(self.cache, self.linear(x))
        return attended


@torch.no_grad()
def test_a_model_that_keeps_its_own_cache_is_restored():
    plain = KeepsItsCache()
    model = rt.accelerate(copy.deepcopy(plain), compile=True)
    for _ in range(10):
        new = rows()
        torch.testing.assert_close(model(new), plain(new))
    assert type(model.cache) is GrowingTensor

    rt.restore(model)
    assert type(model.cache) is torch.Tensor
    torch.testing.assert_close(model.cache, plain.cache, check_stride=True)
