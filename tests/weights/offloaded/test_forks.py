"""After a fork each process has weights of its own, as it has memory of its own."""

import contextlib
import gc
import multiprocessing
import threading
import traceback

import pytest
import safetensors.torch
import torch
from torch import nn

import remotetensor as rt
from remotetensor.weights.offloaded import forks

from .support import LAYER, WIDTH, assert_close, disk_used, offloaded, on_meta, room_for, stack

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

X = torch.linspace(-1, 1, WIDTH)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def one_thread(keeps_thread_count):
    """Or plain torch, which gives the expected values, would hang in a child."""
    torch.set_num_threads(1)


@contextlib.contextmanager
def forked(*steps):
    """Gives a function that has the child take its next step, and waits for that."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def serve():
        for step in steps:
            theirs.recv()
            try:
                step()
                theirs.send(None)
            except Exception:
                theirs.send(traceback.format_exc())

    def advance():
        ours.send(None)
        assert ours.poll(60), "the child hangs"
        assert not (failure := ours.recv()), failure

    child = context.Process(target=serve)
    child.start()
    theirs.close()
    try:
        yield advance
    finally:
        child.kill()
        child.join()


@pytest.fixture(params=["our file", "host memory", "a checkpoint"])
def model(request, tmp_path):
    if request.param == "host memory":
        return rt.accelerate(stack(), "npu", max_memory=3 * LAYER)
    if request.param == "our file":
        return rt.accelerate(stack(), max_memory=3 * LAYER, offload_dir=tmp_path)
    safetensors.torch.save_file(stack().state_dict(), tmp_path / "model.safetensors")
    return rt.accelerate(on_meta(stack), max_memory=3 * LAYER, offload_dir=tmp_path)


@pytest.fixture
def spilled(tmp_path):
    return rt.accelerate(stack(), max_memory=3 * LAYER, offload_dir=tmp_path)


WRITES = {
    "in place": lambda model, _: [p.mul_(-1) for p in model.parameters()],
    "to a view": lambda model, _: model[-1].weight[3:5].zero_(),
    "load_state_dict": lambda model, _: model.load_state_dict(
        {key: value.flip(0) for key, value in stack().state_dict().items()}
    ),
    "to an earlier entry": lambda _, state: [value.neg_() for value in state.values()],
    "to a later entry": lambda model, _: [value.neg_() for value in model.state_dict().values()],
    "in place, then to an entry": lambda model, state: (
        model[-1].weight.mul_(2),
        state["19.weight"].add_(1),
    ),
    "to an entry, then in place": lambda model, state: (
        state["19.weight"].add_(1),
        model[-1].weight.mul_(2),
    ),
}


def assert_holds(model, state, plain):
    """The entries are dropped half way, since the weights must keep their writes."""
    for _ in range(2):
        assert_close(model(X), plain(X))
        for key, value in (*state.items(), *model.state_dict().items()):
            assert torch.equal(value.cpu(), plain.state_dict()[key]), key
        value = state.clear()


@pytest.mark.parametrize("writer", ["parent", "child"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_stays_in_its_process(spilled, name, writer):
    state, plain = spilled.state_dict() if "later" not in name else {}, stack()

    def write():
        WRITES[name](spilled, state), WRITES[name](plain, plain.state_dict())
        assert_holds(spilled, state, plain)

    def check():
        assert_holds(spilled, state, stack())

    with forked(write if writer == "child" else check) as advance:
        if writer == "parent":
            write()
        advance()
        if writer == "child":
            check()


def test_both_may_write_wherever_the_weights_wait(model):
    plain = stack()

    def scale(factor):
        for weight in (*model.parameters(), *plain.parameters()):
            weight.mul_(factor)

    def check():
        assert_close(model(X), plain(X))

    scale(-1)
    with forked(lambda: scale(1.1), check) as advance:
        scale(0.9), advance(), scale(-1), advance(), check()


def test_dead_weights_are_kept_for_a_child_and_no_longer(tmp_path, spilled):
    count = len(offloaded(spilled))
    with forked(lambda: assert_close(spilled(X), stack()(X))) as advance:
        for weight in offloaded(spilled) * 3:
            weight.data = torch.eye(WIDTH)
        assert disk_used(tmp_path) == 2 * count
        advance()
    spilled(X)
    assert disk_used(tmp_path) == count


@pytest.mark.slow
def test_a_child_that_drops_its_weights_leaves_its_parents(spilled):
    with forked(lambda: (rt.restore(spilled), gc.collect())) as advance:
        advance()
    assert_close(spilled(X), stack()(X))


def test_a_grandchild_keeps_its_weights_when_the_child_is_gone(spilled):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def answer():
        if theirs.poll(60):
            theirs.send(spilled(X).tolist())

    with forked(lambda: context.Process(target=answer).start()) as advance:
        advance()
    for weight in offloaded(spilled):
        weight.zero_()
    ours.send(None)
    assert ours.poll(60)
    assert_close(torch.tensor(ours.recv()), stack()(X))


def test_a_write_through_an_entry_survives_a_full_disk(tmp_path, spilled):
    entry, count = spilled.state_dict()["19.weight"], len(offloaded(spilled))
    with forked(lambda: None):
        entry.zero_()
        del entry
        with room_for(count * LAYER):
            assert not spilled[-1].weight.to_torch().any()
        assert disk_used(tmp_path) == count
        spilled(X)
        assert disk_used(tmp_path) == count + 1  # That weight has left memory, and no other moved.
        assert not spilled[-1].weight.to_torch().any()


def test_shared_weights_are_written_by_both(model):
    def assert_filled(value):
        assert model[-1].weight.to_torch().unique().tolist() == [value]

    assert not model[-1].weight.is_shared()
    with forked(lambda: assert_close(model(X), stack()(X))) as earlier:
        assert model[-1].weight.share_memory_().is_shared()
        entry = model.state_dict()["19.weight"]
        with forked(lambda: model[-1].weight.fill_(1), lambda: assert_filled(2)) as later:
            later(), assert_filled(1), entry.add_(1), later()
        earlier()


def test_a_child_does_not_wait_for_its_parents_threads(spilled):
    weight, locked, over = spilled[-1].weight, threading.Event(), threading.Event()

    def hold():
        with weight.streamer.lock, weight.stored.source.file._lock:
            with forks.lock:
                locked.set()
                over.wait(0.2)  # The fork waits for this one.
            over.wait()

    def use():
        assert_close(spilled(X), stack()(X))
        weight.zero_()
        assert not spilled.state_dict()["19.weight"].any()

    (thread := threading.Thread(target=hold)).start()
    locked.wait()
    try:
        with forked(use) as advance:
            advance()
    finally:
        over.set()
        thread.join()


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_child_does_not_wait_for_torchs_threads(tmp_path, device):
    def build():
        return nn.Sequential(*(nn.Linear(512, 512, False) for _ in range(3)))

    torch.set_num_threads(2)
    safetensors.torch.save_file(build().bfloat16().state_dict(), tmp_path / "model.safetensors")
    converted = rt.accelerate(on_meta(build), device, max_memory="2MiB", checkpoint=tmp_path)
    models, x = [converted, rt.accelerate(build(), device, max_memory="2MiB")], torch.ones(512)
    expected = torch.stack([model(x) for model in models])
    with forked(lambda: assert_close(torch.stack([m(x) for m in models]), expected)) as advance:
        advance()
