"""The native module's registry, and its rule of where a call runs."""

import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode

import remotetensor as rt
from remotetensor._torch.modes import disable_torch_function
from remotetensor.backend import native

_indices = itertools.count()


def add_device(size=1024, operations=("add",)):
    name = f"scratch:{next(_indices)}"
    native.add_device(name, bytearray(size), list(operations))
    return name


def test_an_added_device_allocates_from_its_memory():
    name = add_device()
    held = native.allocate(name, 600)
    assert native.mapped_device_of(held) == name
    assert native.memory_stats(name)[0] == 600
    with pytest.raises(torch.OutOfMemoryError, match=name):
        native.allocate(name, 600)
    del held
    assert native.mapped_device_of(native.allocate(name, 600)) == name


def test_an_added_device_runs_only_its_operations():
    name = add_device(operations=["add", "fill_"])
    assert native.supports(name, "add") is None
    assert native.supports(name, "mul") == "the device has no kernel for this operation"
    with disable_torch_function():
        x = native.allocate(name, 16).view(torch.float32).fill_(2)
    total = native.torch_function(rt.RemoteTensor, torch.add, (), (x, x))
    assert native.mapped_device_of(total) == name
    with disable_torch_function():
        assert total.tolist() == [4] * 4


@pytest.mark.parametrize(
    ("name", "memory", "operation", "error", "text"),
    [
        ("scratch", bytearray(64), "add", ValueError, "kind and an index"),
        ("cpu:1", bytearray(64), "add", ValueError, "its own kind"),
        ("cuda:0", bytearray(64), "add", ValueError, "its own kind"),
        ("other:x", bytearray(64), "add", ValueError, "kind and an index"),
        ("npu:0", bytearray(64), "add", ValueError, "already a device named npu:0"),
        ("other:0", bytearray(64), "plus", ValueError, "no operation named 'plus'"),
        ("other:0", bytes(64), "add", BufferError, "not writable"),
    ],
)
def test_a_bad_device_is_rejected(name, memory, operation, error, text):
    with pytest.raises(error, match=text):
        native.add_device(name, memory, [operation])


def test_two_devices_cannot_share_memory():
    memory = bytearray(256)
    native.add_device("sharing:0", memory, [])
    with pytest.raises(ValueError, match="already another device's"):
        native.add_device("sharing:1", memoryview(memory)[128:], [])


def test_a_kind_of_device_answers_without_a_device():
    assert native.supports("cuda", "softmax") is None
    assert native.supports("cuda:5", "conv2d") == "no CUDA kernel"
    assert native.supports("cuda", "mm") == "cuBLAS is better at this matmul"
    assert native.supports("npu", "cat") == "the device does not join tensors"
    assert native.supports("cpu", "cummax") == "no native kernel"
    with pytest.raises(ValueError, match="no device named tpu"):
        native.supports("tpu", "add")


def test_devices_come_in_order_and_each_once():
    first, second = rt.ones(2, device="npu:1"), rt.ones(0, device="npu:0")
    objects = [3, rt.ones(2), first, None, second, first.as_plain(), [rt.ones(2, device="npu:0")]]
    assert native.devices_among(objects) == ["npu:1", "npu:0"]


def test_tensors_without_memory_count_as_the_hosts():
    resident = rt.ones(2, 2, device="npu")
    with FakeTensorMode():
        fake = torch.ones(2)
    assert (
        native.devices_among([fake, torch.ones(2, device="meta"), torch.eye(2).to_sparse()]) == []
    )
    seen = []
    torch.vmap(lambda row: seen.append(native.devices_among([row])) or row)(resident.as_plain())
    assert seen == [[]]


@pytest.mark.parametrize("size", [0, 2])
def test_a_subclass_is_where_its_memory_is_unless_it_says_otherwise(size):
    class Ordinary(rt.RemoteTensor):
        pass

    class Elsewhere(rt.RemoteTensor):
        remote_device = "npu:1"

    x = rt.ones(size, device="npu:0")
    assert x.as_subclass(Ordinary).remote_device == "npu:0"
    assert native.devices_among([x.as_subclass(Elsewhere)]) == ["npu:1"]


def test_another_librarys_subclass_is_where_its_memory_is():
    class Foreign(torch.Tensor):
        pass

    assert native.devices_among([rt.ones(2, device="npu:1").as_subclass(Foreign)]) == ["npu:1"]
