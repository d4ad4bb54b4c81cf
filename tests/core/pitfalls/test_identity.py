"""Calls that are about a particular tensor, and not only about its values."""

import threading

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import remotetensor as rt


class Labelled(torch.Tensor):
    pass


def test_gradients_of_a_loss_of_another_subclass_reach_the_weights():
    model = rt.accelerate(nn.Linear(3, 1, bias=False))
    loss = model(torch.ones(2, 3).as_subclass(Labelled)).sum()
    (gradient,) = torch.autograd.grad(loss, [model.weight], materialize_grads=True)
    assert gradient.tolist() == [[2, 2, 2]]


def test_an_output_beside_another_subclass_is_resized():
    out = rt.empty(0)
    torch.add(torch.ones(3).as_subclass(Labelled), 1, out=out)
    assert out.tolist() == [2, 2, 2]


@pytest.mark.parametrize("resize", [torch.ops.aten.resize_, torch.ops.aten.resize_.default])
def test_the_aten_operator_grows_a_tensor(resize):
    x = rt.ones(2)
    resize(x, [100])
    assert x.untyped_storage().nbytes() == 400
    assert x[:2].tolist() == [1, 1]


def test_a_weight_tied_to_an_accelerated_one_stays_tied():
    first, second = rt.accelerate(nn.Linear(3, 3)), nn.Linear(3, 3)
    second.weight.data = first.weight.data
    rt.accelerate(nn.Sequential(first, second))
    assert isinstance(second.weight, rt.RemoteTensor)
    assert second.weight.data_ptr() == first.weight.data_ptr()


def test_a_tracer_above_the_dispatcher_sees_the_operations():
    graph = make_fx(lambda x: (x * 2).sin(), pre_dispatch=True)(rt.ones(3))
    torch.testing.assert_close(graph(torch.zeros(3)), torch.zeros(3))


def test_a_list_of_operands_outlives_its_replacement_on_another_thread():
    frames = [rt.ones(50_000) for _ in range(16)]
    done = threading.Event()

    def replace():
        while not done.is_set():
            for i in range(len(frames)):
                frames[i] = rt.ones(50_000)
                rt.zeros(50_000)  # Takes the buffer that was just freed.

    thread = threading.Thread(target=replace)
    thread.start()
    try:
        with rt.strict():
            smallest = min(torch.cat(frames).min().item() for _ in range(200))
    finally:
        done.set()
        thread.join()
    assert smallest == 1
