"""A call whose sizes repeat is replayed, and nothing but its speed shows that."""

import copy
import gc
import os
import threading
import weakref

import pytest
import torch
from common import assert_close, assert_equal, significant_strides
from torch import nn

import remotetensor as rt
from graph.discrete import stand_in
from graph.passes.test_aliasing import random_function
from graph.support import CLOSE, WAYS
from remotetensor.backend import graph_pool
from remotetensor.graph.runtime import device_graph, replayer


def steps(x):
    """Enough of them to be worth a replay."""
    for _ in range(3):
        x = x.cumsum(-1).sin()
    return x


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return steps(self.linear(x))


def rows(count=5):
    return torch.randn(count, 8)


def warmed(function, *examples):
    fast = rt.trace(function, *examples)
    for _ in range(2):
        fast(*examples)
    return fast


def assert_same(fast, function, calls=3, count=5):
    inputs = [rows(count) for _ in range(calls)]
    assert_close([fast(x) for x in inputs], [function(x) for x in inputs])


@pytest.mark.parametrize("way", ["traced", "traced frozen", "built", "compiled"])
def test_sizes_that_repeat_are_replayed_and_results_stay(pool, way):
    layer = Layer()
    assert_same(WAYS[way](layer, rows()), layer, calls=5)
    assert (pool.captures, pool.launches) == (1, 4)  # The first launch is the check.


def test_sizes_that_do_not_repeat_are_not_captured(pool):
    fast = rt.trace(steps, rows())
    for count in range(2, 8):
        assert_same(fast, steps, 1, count)
    assert pool.captures == 0
    assert "have not repeated" in str(fast)


def test_results_alias_each_other_and_inputs_as_in_torch(pool):
    table = rows()

    def function(x):
        y = steps(x)
        return y, y, y.T[1:], x, x[1:, 2], table[0], steps(y)[2:4], x.size(0)

    fast = warmed(function, rows(6)[1:])
    x = rows(7)[2:]
    actual, expected = fast(x), function(x)
    assert pool.launches == 2
    assert_close(actual, expected)
    assert [significant_strides(y) for y in actual[:-1]] == [
        significant_strides(y) for y in expected[:-1]
    ]
    assert actual[0] is actual[1] and actual[3] is x
    assert actual[2].data_ptr() == actual[0][0, 1:].data_ptr()
    assert (actual[4].data_ptr(), actual[5].data_ptr()) == (x[1, 2:].data_ptr(), table.data_ptr())


def test_a_view_is_not_taken_from_an_input_that_is_not_read(pool):
    table = rows()
    fast = warmed(lambda unread, x: (steps(x), table[1]), table[:3], rows())
    assert_equal(fast(rows(3), rows())[1], table[1])
    assert pool.launches == 2


def test_a_view_is_taken_from_the_neighbour_that_holds_it(pool):
    def function(first, second):
        return steps(first.add_(1)), second.add_(1)[1]

    both = torch.zeros(2, 5, 8)
    fast = warmed(function, *both)
    apart = list(map(torch.from_numpy, both.numpy()))
    assert_equal(fast(*apart)[1], torch.full((8,), 3.0))
    assert pool.launches == 2


def test_a_detached_input_gives_no_gradient_and_is_not_kept(pool):
    weight, inputs = rows(8), []

    def function(x):
        return steps(y := nn.functional.linear(x.detach(), weight)), y

    fast = torch.compile(function, backend=rt.graph.compile_graph)
    for _ in range(4):
        inputs.append(weakref.ref(x := rows(9).requires_grad_()))
        with torch.enable_grad():
            assert not any(y.requires_grad for y in fast(x))
    assert pool.launches == 3 and inputs[2]() is None


@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 40), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_mixtures_of_calls_views_and_writes(pool, monkeypatch, seeds):
    monkeypatch.setattr(replayer, "_OVERHEAD_STEPS", 0)
    for seed in seeds:
        function, ours = random_function(seed), [torch.empty(2, 8, 8, 8) for _ in range(2)]
        fast = rt.trace(function, *ours, freeze=seed % 2 == 0)
        for _ in range(3):
            theirs = [x.normal_().clone() for x in ours]
            actual, expected = fast(*ours), function(*theirs)
            assert_close((actual, ours), (expected, theirs), **CLOSE)
            assert list(map(significant_strides, actual)) == list(
                map(significant_strides, expected)
            )
        assert "failed" not in str(fast) and "did not give" not in str(fast), f"{seed}: {fast}"
    assert pool.launches >= len(seeds)


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[:1].expand(4, 8), lambda x: x[:, ::2]])
def test_an_input_may_have_any_strides(pool, view):
    fast = warmed(steps, view(rows()))
    x = view(rows())
    assert_close(fast(x), steps(x))
    assert pool.launches == 2


def test_weights_are_read_in_place_wherever_they_move(pool):
    layer = Layer()
    fast = warmed(layer, rows())
    layer.linear.weight.data.mul_(2)
    assert_same(fast, layer, 1)
    assert (pool.captures, pool.launches) == (1, 2)
    kept = layer.linear.weight.data
    layer.linear.weight.data = -kept
    assert_same(fast, layer, 4)
    assert pool.captures == 2


def test_a_quantized_weight_is_followed_and_never_captured_as_a_wrapper():
    layer, other = (rt.accelerate(nn.Linear(128, 128), weights="int8") for _ in range(2))
    x = torch.randn(2, 128)

    def function(x):
        return steps(layer(x) / 16)

    with stand_in.in_use() as device:
        fast, whole = warmed(function, x), warmed(lambda x: steps(layer.weight * x[0]), x)
        assert device.graph_pool.captures == 1 and "another tensor subclass" in str(whole)
        layer.weight.data = other.weight.data
        assert_close([fast(x) for _ in range(4)], [function(x)] * 4)
        assert device.graph_pool.captures == 2


def test_a_frozen_model_follows_a_write_that_no_counter_shows():
    layer = rt.accelerate(Layer().eval(), compile=True, freeze=True)
    with stand_in.in_use() as device:
        for _ in range(4):
            layer(rows())
        layer.linear.weight.data += 1
        assert_same(layer, lambda x: Layer.forward(layer, x))
        assert device.graph_pool.launches == 5


def test_a_write_happens_once_in_each_call(pool):
    def function(x, cache, position):
        cache.index_copy_(0, position, steps(x))
        position += 1
        return cache.sum(0)

    ours = torch.zeros(6, 8), torch.zeros(1, dtype=torch.long)
    theirs = copy.deepcopy(ours)
    fast = rt.trace(function, rows(1), *ours)
    for _ in range(5):
        x, version = rows(1), ours[0]._version
        assert_close((fast(x, *ours), ours), (function(x, *theirs), theirs))
        assert ours[0]._version > version
    assert pool.launches == 4
    other = torch.ones(6, 8), torch.zeros(1, dtype=torch.long)
    fast(x, *other)
    assert_close((ours, other[0][0], other[1]), (theirs, steps(x)[0], torch.ones(1).long()))


def test_an_input_in_written_memory_is_not_copied(pool):
    def function(target, x):
        target.add_(1)
        return steps(x)

    target = rows()
    fast = warmed(function, target, rows())
    expected = steps(target + 1)
    assert_close(fast(target, target.view(5, 8)), expected)
    assert "lies in memory that the graph writes" in str(fast)


def test_numbers_and_settings_are_part_of_what_is_replayed(pool):
    def function(x, shift):
        return steps(x + shift)

    fast, x = rt.trace(function, rows(), 2), rows()
    for shift in (3, 3, 3, 4, 3):
        assert_close(fast(x, shift), function(x, shift))
    assert (pool.captures, pool.launches) == (1, 3)
    pool.setting += 1
    fast(x, 3)
    assert pool.launches == 3


def test_an_int_that_is_only_counted_with_may_change_between_replays(pool):
    def function(x, count, shift):
        return steps(x + (shift + 1)), count, 2 * count + shift

    fast, x = rt.trace(function, rows(), 2, 20), rows()
    for count in range(3, 9):
        assert_close(fast(x, count, 30 + count // 8), function(x, count, 30 + count // 8))
    assert (pool.captures, pool.launches) == (1, 4)


def test_a_branch_on_a_value_is_checked_before_each_replay(pool):
    def function(x):
        return steps(x) if x[0, 0] > 0 else -steps(x)

    fast, x = warmed(function, rows().abs()), -rows().abs()
    assert_close([fast(x), fast(-x)], [function(x), function(-x)])
    assert pool.launches == 2


@pytest.mark.parametrize(
    "last, reason",
    [
        (lambda x: x + torch.rand_like(x), "draws random numbers"),
        (lambda x: x.normal_(), "draws random numbers"),
        (lambda x: nn.functional.dropout(x), "draws random numbers"),
        (lambda x: x[x > 0].sum(), "reads a value on the host"),
        (lambda x: torch.where(x > 0)[0].sum(), "reads a value on the host"),
        (lambda x: x[:, :5].inverse(), "reads a value on the host"),
        (lambda x: x[:, [0, 2]], "makes a tensor of the host's values"),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_a_capture_would_get_wrong_is_never_captured(pool, last, reason, mode):
    def function(x):
        return last(steps(x))

    fast, x, results = rt.trace(function, rows()), rows(), []
    for run in (fast, function):
        torch.manual_seed(1)
        with mode():
            results.append([run(x) for _ in range(3)])
    assert_close(*results, rtol=1e-3, atol=1e-3)
    assert pool.captures == 0
    assert reason in str(fast)


def test_an_implementation_is_called_in_each_call(pool, implements):
    calls = []
    implements(torch.flip)(lambda x, dims: calls.append(1) or x.clone())
    fast = warmed(lambda x: torch.flip(steps(x), [0]), rows())
    calls.clear()
    fast(rows())
    assert (len(calls), pool.captures) == (1, 0)
    assert "may do more than launch kernels" in str(fast)


def test_a_tensor_on_another_device_is_not_captured():
    away = rt.ones(5, 8, device="npu")
    with stand_in.in_use() as device:
        key_of = rt.backend.native.ReplayKey(device.name, [0], [1], [])
        assert isinstance(key_of((rows(), rows())), bytes)
        assert key_of((away, rows())) == key_of((rows(), away)) == "an operand is on another device"


def test_a_profile_and_strict_see_each_step(pool):
    fast = warmed(layer := Layer(), rows())
    assert stand_in.count_steps(fast, rows()) == (6, 1)
    with rt.strict(), pytest.raises(rt.FallbackError, match="cuBLAS"):
        fast(rows())
    with torch.autocast("cpu"):
        assert_equal(fast(x := rows()), layer(x))
    assert pool.launches == 1


@pytest.mark.parametrize("way", ["traced", "built", "compiled"])
def test_the_users_own_capture_gets_eager_calls(pool, way):
    fast = WAYS[way](steps, rows())
    with stand_in.capturing():
        assert_same(fast, steps)
        with pytest.raises(rt.GraphError, match="being captured"):
            rt.trace(steps, rows())
    assert pool.captures == 0


def test_it_serves_in_and_out_of_inference_mode(pool):
    with torch.inference_mode():
        fast = warmed(steps, rows())
        assert fast(rows()).is_inference()
    assert not fast(rows()).is_inference()
    assert pool.launches == 3


@pytest.mark.parametrize(
    "error, reason",
    [(RuntimeError("spoilt\nmore"), "failed: spoilt"), (torch.OutOfMemoryError(), "enough memory")],
)
def test_a_capture_that_fails_changes_nothing_and_is_not_tried_again(pool, error, reason):
    def function(x, total):
        return steps(total.add_(x))

    pool.failure, total, x = error, torch.zeros(5, 8), rows()
    fast = rt.trace(function, x, total)
    for calls in range(1, 7):
        assert_close((fast(x, total), total), (steps(x * calls), x * calls), rtol=1e-3, atol=1e-3)
    assert (pool.captures, pool.launches) == (1, 0)
    assert reason in str(fast)


def test_an_interrupted_capture_leaves_no_write(pool):
    total = torch.zeros(5, 8)
    fast = rt.trace(lambda x: steps(total.add_(x)), rows())
    fast(torch.ones(5, 8))
    pool.failure = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        fast(rows())
    assert_equal(total, torch.ones(5, 8))
    pool.failure = None
    assert_close(fast(total * 0), steps(total))


def test_a_replay_that_is_wrong_is_never_used(pool, monkeypatch):
    call = device_graph.DeviceGraph.__call__
    monkeypatch.setattr(device_graph.DeviceGraph, "__call__", lambda *x: [-call(*x)[0]])
    fast = rt.trace(steps, rows())
    assert_same(fast, steps, 4)
    assert (pool.launches, pool.count()) == (1, 0)
    assert "did not give the ordinary run's result" in str(fast)


def test_memory_is_bounded_over_many_sizes(pool, monkeypatch):
    monkeypatch.setattr(graph_pool, "MOST_GRAPHS", 2)
    fast = rt.trace(steps, rows())
    for count in range(2, 6):
        assert_same(fast, steps, count + 1, count)
        assert pool.live_graphs() <= 2
    assert pool.captures > 2 and pool.releases


def test_a_graph_that_needs_too_much_memory_is_not_kept(pool):
    pool.most_bytes = 100
    fast = rt.trace(steps, rows())
    assert_same(fast, steps, 6)
    assert (pool.captures, pool.live_graphs(), pool.size) == (1, 0, 0)


def test_large_results_are_not_worth_copying(pool):
    fast = warmed(steps, torch.zeros(600, 1000))
    assert pool.captures == 0
    assert "longer than it saves" in str(fast)


def test_memory_is_given_back(device, pool):
    fast = warmed(steps, rows())
    rt.empty_cache(device)
    assert (pool.live_graphs(), pool.releases) == (0, 1)
    assert_same(fast, steps, 4)
    assert pool.live_graphs() == 1
    del fast
    gc.collect()
    assert (pool.live_graphs(), pool.releases) == (0, 2)


def test_running_out_of_memory_frees_the_replays_and_tries_again(pool, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    fast = warmed(steps, rows())
    monkeypatch.setattr(device_graph.DeviceGraph, "__call__", fail)
    assert_same(fast, steps, 1)
    assert pool.count() == 0


def test_threads_share_a_replay_but_none_captures_beside_another(pool, monkeypatch):
    monkeypatch.setattr(graph_pool, "_QUIET_SECONDS", 1e6)
    fast, other = warmed(steps, rows()), rt.trace(steps, rows())
    inputs, results = [rows() for _ in range(3)], {}
    barrier = threading.Barrier(len(inputs))

    def work(x):
        results[id(x)] = [fast(x)]
        barrier.wait()
        results[id(x)] += other(x), other(x)
        barrier.wait()

    threads = [threading.Thread(target=work, args=(x,)) for x in inputs]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert_close([results[id(x)] for x in inputs], [[steps(x)] * 3 for x in inputs])
    assert (pool.captures, pool.launches) == (1, 4)
    assert "other threads" in str(other)


def test_a_forked_child_neither_replays_nor_waits_for_a_turn(pool, monkeypatch):
    fast = warmed(steps, rows())
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert_same(fast, steps, 1)
    assert pool.launches == 1
