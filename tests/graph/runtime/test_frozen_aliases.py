"""`accelerate(freeze=True)` follows the writes that no version counter shows."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from common import plain

import remotetensor as rt
from graph.runtime.test_freezing import X, assert_follows, mlp
from remotetensor.backend import native
from remotetensor.graph.frontends import freezer
from remotetensor.model.captured_forward import CapturedForward


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def frozen_pair():
    model, reference = rt.accelerate(mlp().requires_grad_(False), freeze=True), mlp()
    assert_follows(model, reference)
    return model, reference


def live_weights(model):
    """The names of those that the latest graph reads where they are."""
    live = set(map(id, CapturedForward.of(model).latest.live_constants.tensors))
    names = [name for name, weight in model.named_parameters() if id(weight) in live]
    assert list(rt.explain(model).unfrozen) == names
    return names


def through_another_tensor(weight):
    other = rt.zeros(1)
    other.data = weight
    return other


def by_address(weight):
    return numpy.ctypeslib.as_array((ctypes.c_float * 64 * 64).from_address(weight.data_ptr()))


ALIASES = {
    "data": lambda w: w.data,
    "a view's data": lambda w: w[:2].data,
    "numpy": lambda w: w.numpy(),
    "unbound numpy": torch.Tensor.numpy,
    "unbound data": torch.Tensor.data.__get__,
    "asarray": numpy.asarray,
    "cpu": lambda w: w.detach().cpu().numpy(),
    "to_torch": lambda w: w.to_torch().data,
    "dlpack": numpy.from_dlpack,
    "storage": lambda w: torch.empty(0).set_(w.untyped_storage()).view(64, 64),
    "assigned": through_another_tensor,
}


def write(alias):
    if isinstance(alias, numpy.ndarray):  # Some versions of NumPy take DLPack read-only.
        ctypes.c_float.from_address(alias.ctypes.data + 4).value += 5
    else:
        alias[0, 1] += 5


@pytest.mark.parametrize("alias", [*ALIASES.values(), by_address], ids=[*ALIASES, "address"])
def test_one_element_is_written_through_an_alias_that_then_dies(alias):
    model, reference = frozen_pair()
    write(alias(model[2].weight))
    write(reference[2].weight)
    assert_follows(model, reference)
    assert live_weights(model) == []


@pytest.mark.parametrize("alias", ALIASES)
def test_an_alias_that_is_kept_is_written_between_calls(alias):
    model, reference = frozen_pair()
    kept = ALIASES[alias](model[2].weight)
    for _ in range(2):
        assert_follows(model, reference)
        write(kept), write(reference[2].weight)
    assert_follows(model, reference)
    assert live_weights(model) == ["2.weight"]


def test_a_storage_that_is_kept_is_written_between_calls():
    model, reference = frozen_pair()
    kept = model[2].weight.untyped_storage()
    assert_follows(model, reference)
    kept[7] = reference[2].weight.untyped_storage()[7] = 0x40
    assert_follows(model, reference)


def test_rows_that_only_change_places_are_followed():
    model, reference = frozen_pair()
    for each in (model, reference):
        each[2].weight.data[[0, 1]] = each[2].weight.data[[1, 0]]
    assert_follows(model, reference)


@pytest.mark.parametrize("origin", ["exported before", "borrowed", "assigned", "plain parameter"])
def test_an_array_that_was_never_seen_to_be_handed_out_is_followed(origin):
    model, reference = mlp(), mlp()
    array = (
        model[2].weight.numpy() if origin == "exported before" else plain(mlp()[2].weight).numpy()
    )
    if origin == "borrowed":
        model[2].weight.data = torch.from_numpy(array)
    rt.accelerate(model, freeze=True)
    if origin == "assigned":
        model[2].weight.data = torch.from_numpy(array)
    elif origin == "plain parameter":
        model[2].weight = torch.nn.Parameter(torch.from_numpy(array))
    assert_follows(model, reference)
    write(array), write(reference[2].weight)
    assert_follows(model, reference)
    assert live_weights(model) == ["2.weight"]


@pytest.mark.parametrize("origin", ["unpickled", "assigned by name", "assigned as data", "read"])
def test_memory_that_torch_owns_is_frozen_although_it_cannot_be_resized(origin, tmp_path):
    model, path = mlp(), tmp_path / "model.pt"
    torch.save(model if origin == "unpickled" else model.state_dict(), path)
    if origin == "unpickled":
        model = torch.load(path, weights_only=False)
    elif origin == "assigned by name":
        model.load_state_dict(torch.load(path), assign=True)
    elif origin == "read":
        model[0].weight.numpy().sum()
    rt.accelerate(model, freeze=True)
    if origin == "assigned as data":
        model[0].weight.data = torch.load(path)["0.weight"]
    assert_follows(model, mlp())
    assert live_weights(model) == []


def test_weights_that_other_processes_may_write_are_not_frozen():
    model = rt.accelerate(mlp(), freeze=True)
    model[0].weight.share_memory_()
    assert_follows(model, mlp())
    assert live_weights(model) == ["0.weight"]


def test_reading_costs_one_pass_over_that_weight_and_no_trace(monkeypatch):
    model, reference = frozen_pair()
    read, digest = [], native.digest
    monkeypatch.setattr(native, "digest", lambda at, size: read.append(size) or digest(at, size))
    assert_follows(model, reference)
    model(X).numpy()
    assert read == []
    model[0].weight.data.sum()
    assert_follows(model, reference)
    assert (read, rt.explain(model).graphs, live_weights(model)) == ([64 * 64 * 4], 1, [])


def test_a_weight_that_is_read_before_each_call_is_not_compared_in_each(monkeypatch):
    model, reference = frozen_pair()
    for _ in range(freezer._MOST_COMPARISONS + 2):
        model[0].weight.data.sum()
        assert_follows(model, reference)
    monkeypatch.setattr(native, "digest", None)
    write(model[0].weight.data), write(reference[0].weight)
    assert_follows(model, reference)
    assert live_weights(model) == ["0.weight"]
    assert "0.weight is not frozen: calls may write" in str(rt.explain(model))


def test_one_read_counts_once_however_many_threads_then_compare_the_weight(monkeypatch):
    model, reference = frozen_pair()
    together, digest = threading.Barrier(freezer._MOST_COMPARISONS), native.digest

    def digest_together(*span):
        together.wait(30)
        return digest(*span)

    model[0].weight.data.sum()
    with monkeypatch.context() as patch, ThreadPoolExecutor(together.parties) as pool:
        patch.setattr(native, "digest", digest_together)
        patch.setattr(freezer, "lent_out", lambda _: set())  # It may see another thread's hold.
        list(pool.map(torch.no_grad()(model), [X] * together.parties))
    assert_follows(model, reference)
    assert live_weights(model) == []


def test_a_normalized_weight_is_computed_once_and_again_after_a_write():
    model, reference = mlp(), mlp()
    for each in (model, reference):
        torch.nn.utils.parametrizations.weight_norm(each[0])
    assert_follows(rt.accelerate(model, freeze=True), reference)
    assert live_weights(model) == []
    assert "weight_norm" not in str(rt.explain(model).latest[""])
    for each in (model, reference):
        write(each[0].parametrizations.weight.original1.data)
    assert_follows(model, reference)


def test_explain_says_what_keeps_weights_from_being_frozen():
    model = rt.accelerate(mlp(), freeze=True)
    kept = model[0].state_dict()
    model[2].weight.data = torch.from_numpy(mlp()[2].weight.numpy())
    model[2].bias = mlp()[2].bias
    assert_follows(model, mlp())
    held, borrowed, new = str(rt.explain(model)).splitlines()[-3:]
    assert held.startswith(f"  0.weight is not frozen, like {len(kept) - 1} more: something else")
    assert borrowed.startswith("  2.weight is not frozen: an array")
    assert new.endswith("call `accelerate` again")

    model[2].weight.data = model[2].weight.clone()
    del kept
    assert_follows(rt.accelerate(model, freeze=True), mlp())
    assert live_weights(model) == []


def test_a_weight_is_frozen_again_once_its_alias_has_gone():
    model, reference = frozen_pair()
    kept = model[0].weight.data
    assert_follows(model, reference)
    assert live_weights(model) == ["0.weight"]
    write(kept), write(reference[0].weight)
    del kept
    for _ in range(freezer._FIRST_WAIT):
        model(X)
    assert_follows(model, reference)
    assert live_weights(model) == []


def test_a_few_of_a_quantized_weights_elements_are_written_through_data():
    model, eager = (rt.accelerate(mlp(), weights="int8", freeze=x) for x in (True, False))
    assert_follows(model, eager, rtol=1e-3, atol=1e-3)
    for each in (model, eager):
        each[2].weight.data[0, :32] = 0
        assert each[2].weight.format == "int8"
    assert_follows(model, eager, rtol=1e-3, atol=1e-3)
