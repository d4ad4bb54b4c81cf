"""The order in which the CUDA device uses streams and memory, with torch's streams replaced."""

import contextlib
import types
import weakref

import pytest
import torch
from graph.discrete import stand_in
from torch import nn

import remotetensor as rt
from remotetensor import backend
from remotetensor.backend.cuda import Cuda
from remotetensor.backend.cuda import memory as cuda_memory
from remotetensor.backend.cuda import prefetch as cuda_prefetch
from remotetensor.weights.offloaded.sources import InFile

MIB = 1 << 20


class Stream:
    """Writes what it is asked to do in the machine's log."""

    def __init__(self, machine, name, stream_id=1, handle=0x7000):
        self.log, self.name, self.stream_id, self.cuda_stream = machine.log, name, stream_id, handle

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")

    def wait_event(self, event):
        self.log.append(f"{self.name} waits for event {event.number}")

    def record_event(self):
        self.log.append(f"{self.name} records")
        number = self.log.count(f"{self.name} records")
        wait = lambda: self.log.append(f"host waits for event {number}")  # noqa: E731
        return types.SimpleNamespace(number=number, synchronize=wait)


@pytest.fixture
def machine(monkeypatch):
    """A `Cuda` whose buffers are the host's. Whatever else it asks of CUDA raises."""
    machine = types.SimpleNamespace(log=[], capturing=False, gpu=Cuda(0))
    machine.current = Stream(machine, "main", 0, 0)

    @contextlib.contextmanager
    def on(stream):
        outer, machine.current = machine.current, stream
        yield
        machine.current = outer

    def record(memory, stream):
        machine.log.append(f"{len(memory)} bytes wait for {stream.name}")

    machine.on = on
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", lambda *_, **__: Stream(machine, "copies"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: machine.current)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: machine.capturing)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: machine.log.append("trim"))
    monkeypatch.setattr(cuda_memory.InTorchMemory, "allocate", lambda _, n: torch.UntypedStorage(n))
    for module in (cuda_memory, cuda_prefetch):
        monkeypatch.setattr(module, "record_stream", record)
    count = backend.native.fail_allocation
    monkeypatch.setattr(backend.native, "fail_allocation", lambda _, nth: count("npu:1", nth))
    return machine


def test_buffers_wait_for_every_stream_that_was_used_before_or_after_they_were_made(machine):
    earlier = machine.gpu.allocate(10)
    machine.gpu.allocate(20)
    with machine.on(Stream(machine, "side")):
        assert machine.gpu.notice_stream()
    later = machine.gpu.allocate(30)
    assert machine.log == ["10 bytes wait for side", "30 bytes wait for side"]
    assert machine.gpu.bytes_in_buffers() == len(earlier) + len(later)


def test_they_wait_for_no_stream_that_is_captured_or_that_may_be_destroyed(machine):
    with machine.on(Stream(machine, "foreign", 0x7000, 0x7000)):
        assert machine.gpu.notice_stream()
    machine.capturing = True
    assert not machine.gpu.notice_stream()
    machine.gpu.allocate(10)
    assert machine.log == []


def test_a_process_that_cannot_use_cuda_is_not_asked_for_its_stream(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.delattr(torch.cuda, "device")
    assert not Cuda(0).notice_stream()


def test_a_freed_buffer_that_waits_for_a_stream_is_not_counted(monkeypatch):
    def segment(device, **sizes):
        blocks = [{"state": state, "requested_size": size} for state, size in sizes.items()]
        return {"device": device, "blocks": blocks}

    segments = [
        segment(0, active_allocated=10, active_pending_free=20, inactive=40),
        segment(1, active_allocated=80),
    ]
    current = {"requested": 30, "allocated": 512, "active": 1024, "reserved": 2 * MIB}
    stats = {f"{name}_bytes.all.current": size for name, size in current.items()}
    stats["requested_bytes.all.peak"] = 70
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda _: stats)
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda include_traces: segments)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 4 * MIB))
    assert Cuda(0).memory_stats() == (10, 2 * MIB, 70, 4 * MIB)


def test_an_allocation_can_be_made_to_fail(machine):
    with rt.testing.fail_allocation(2):
        machine.gpu.allocate(10)
        with pytest.raises(torch.OutOfMemoryError, match="cuda:0"):
            machine.gpu.allocate(10)
        assert len(machine.gpu.allocate(10)) == 10


def test_replays_give_up_their_memory_for_a_buffer(machine, monkeypatch):
    graphs = [object()]

    def allocate(_, size):
        if graphs or size > 10:
            raise torch.OutOfMemoryError
        return torch.UntypedStorage(size)

    monkeypatch.setattr(cuda_memory.InTorchMemory, "allocate", allocate)
    monkeypatch.setattr(machine.gpu.graph_pool, "give_back", lambda: graphs and graphs.pop())
    assert len(machine.gpu.allocate(10)) == 10
    with pytest.raises(torch.OutOfMemoryError):
        machine.gpu.allocate(11)


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("has_graphs", [True, False])
def test_replays_give_up_their_memory_for_a_kernels_result(has_graphs):
    x, full = rt.ones(3), [True]

    def empty_strided(size, _, **options):
        if full:
            raise torch.OutOfMemoryError
        return torch.empty(size, **options)

    with stand_in.in_use() as device, torch.library._scoped_library("aten", "IMPL") as library:
        device.graph_pool.give_back = lambda: has_graphs and full.pop()
        library.impl("empty_strided", empty_strided, "CPU")
        outcome = contextlib.nullcontext() if has_graphs else pytest.raises(torch.OutOfMemoryError)
        with rt.strict(), outcome:
            assert (x + x).tolist() == [2, 2, 2]
    assert bool(full) != has_graphs


def test_a_prefetch_is_ordered_between_the_kernels_before_and_after_it(machine):
    arrive = machine.gpu.prefetch(10, lambda _: machine.log.append(f"{machine.current.name} fills"))
    memory = weakref.ref(arrive())
    del arrive
    assert memory() is None
    assert machine.log == [
        *("copies waits for main", "copies fills", "copies records", "main waits for event 1")
    ]


def test_a_prefetched_buffer_waits_for_a_copy_that_nobody_did_and_for_another_reader(machine):
    machine.gpu.prefetch(10, id)
    assert machine.log[-1] == "10 bytes wait for copies"
    arrive = machine.gpu.prefetch(20, id)
    with machine.on(Stream(machine, "side")):
        arrive()
    assert machine.log[-2:] == ["side waits for event 2", "20 bytes wait for side"]


@pytest.mark.parametrize("capturing", [False, True])
def test_the_host_stays_two_copies_ahead_unless_it_captures(machine, capturing):
    machine.capturing = capturing
    for _ in range(4):
        machine.gpu.prefetch(10, id)()
    waits = [line for line in machine.log if line.startswith("host")]
    assert waits == ([] if capturing else ["host waits for event 1", "host waits for event 2"])


@torch.no_grad()
def test_streaming_holds_two_weights_and_waits_only_for_its_own_copies(machine, monkeypatch):
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(12)))
    rt.accelerate(model, "npu", max_memory=12 * MIB)
    npu, live, counts = backend.get_device("npu"), weakref.WeakSet(), []

    def allocate(_, size):
        live.add(memory := npu.allocate(size))
        counts.append(len(live))
        return memory

    monkeypatch.setattr(cuda_memory.InTorchMemory, "allocate", allocate)
    monkeypatch.setattr(type(npu), "prefetch", lambda _, *args: machine.gpu.prefetch(*args))
    monkeypatch.setattr(type(npu), "synchronize", lambda _: machine.log.append("device waits"))
    for _ in range(3):
        model(torch.ones(1, 1024))
    assert len(counts) == 3 * 11 and max(counts) == 2
    assert {line.split()[0] for line in machine.log} == {"copies", "main", "host"}


def test_a_weight_pins_its_own_size_or_stays_pageable(monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    data = torch.arange(129, dtype=torch.uint8)
    monkeypatch.setattr(backend.native, "pinned", lambda _, size: data.new_empty(size))
    assert (pinned := Cuda(0).pin(data)) is not data and torch.equal(pinned, data)
    monkeypatch.setattr(backend.native, "pinned", refuse)
    assert Cuda(0).pin(data) is data


def test_a_file_reaches_a_gpu_through_small_pieces_that_are_not_overwritten():
    staged = []
    contents = types.SimpleNamespace(read=lambda _, piece: staged.append(piece.fill_(len(staged))))
    with rt.testing.simulate_cuda():
        target = torch.empty(9 * MIB, dtype=torch.uint8, device="cuda")
        InFile(contents, 0, 9 * MIB).read_into(target)
        assert all(piece.is_pinned() for piece in staged)
        assert target[:: 4 * MIB].tolist() == [int(piece[0]) for piece in staged] == [0, 1, 2]
    assert [piece.untyped_storage().nbytes() for piece in staged] == [4 * MIB, 4 * MIB, MIB]
