import dataclasses
import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remotetensor as rt

from .support import on_npu, small_network

METEOR_LAKE = rt.npu.PRESETS["meteor-lake"]


def cost(function, *shapes):
    operands = [rt.zeros(shape, device="npu") for shape in shapes]
    with rt.profile() as profile:
        result = function(*operands)
    return profile, sum(x.nbytes for x in (*operands, result))


def test_one_product_by_the_documented_formulas():
    profile, size = cost(torch.mm, (10, 100), (100, 40))
    compute = math.ceil(3 * 3 / 2) * math.ceil(100 / 16) / 0.75 / 1.3e9
    dma = 956e-9 + size / 27e9
    assert profile.simulated_seconds == pytest.approx(10e-6 + compute + dma)
    assert (profile.multiply_adds, profile.dma_bytes, profile.launches) == (40_000, size, 1)


@pytest.mark.parametrize("preset", rt.npu.PRESETS)
@pytest.mark.parametrize(
    ("function", "shapes", "multiply_adds"),
    [
        (torch.mm, [(1024, 512), (512, 1024)], 2**29),
        (torch.mm, [(1, 1024), (1024, 2048)], 2**21),
        (torch.matmul, [(6, 5, 33, 7), (5, 7, 3)], 6 * 5 * 33 * 7 * 3),
        (F.conv2d, [(2, 32, 34, 34), (64, 32, 3, 3)], 2 * 64 * 32 * 32 * 32 * 9),
        (F.scaled_dot_product_attention, [(1, 4, 256, 64)] * 3, 2 * 4 * 256 * 256 * 64),
        (torch.add, [(1024, 1024), (1024,)], 0),
        (lambda x: x.softmax(-1), [(512, 1024)], 0),
        (lambda x: F.max_pool2d(x, 2), [(1, 16, 128, 128)], 0),
    ],
)
def test_no_estimate_beats_the_hardware(preset, function, shapes, multiply_adds):
    with rt.npu.configure(preset) as settings:
        profile, size = cost(function, *shapes)
    chip = settings.hardware
    assert profile.multiply_adds == multiply_adds
    assert profile.simulated_seconds > size / chip.dram_bytes_per_second
    assert profile.simulated_seconds > multiply_adds / (chip.tiles * 1024 * chip.clock_hz)


def test_dma_overlaps_with_compute():
    profile, _ = cost(torch.mm, (1024, 1024), (1024, 1024))
    compute = 2**30 / (2048 * 0.75 * 1.3e9)
    dma = profile.dma_bytes / 27e9
    assert max(compute, dma) < profile.simulated_seconds < 0.8 * (compute + dma)


def test_an_awkward_shape_leaves_the_array_idle():
    with rt.npu.configure({"clock_hz": 1e6}):
        full = cost(torch.mm, (64, 256), (256, 64))[0]
        thin = cost(torch.mm, (1, 256), (256, 4096))[0]
    assert full.multiply_adds == thin.multiply_adds
    assert thin.simulated_seconds == pytest.approx(4 * full.simulated_seconds, rel=0.1)


def test_less_on_chip_memory_means_more_traffic():
    roomy, size = cost(torch.mm, (512, 64), (64, 512))
    with rt.npu.configure(dataclasses.replace(METEOR_LAKE, on_chip_bytes=4096)):
        tight, _ = cost(torch.mm, (512, 64), (64, 512))
    assert roomy.dma_bytes == size
    assert tight.dma_bytes > 3 * size


def test_integer_products_run_at_the_int8_rate():
    weight = torch.randn(256, 256)
    x, floats, packed = (
        rt.zeros(64, 256, device="npu"),
        on_npu(weight),
        rt.quantize(weight, "int8", "npu"),
    )
    with rt.npu.configure({"clock_hz": 1e4}), rt.profile() as slow:
        F.linear(x, floats)
        with rt.profile() as fast:
            F.linear(x, packed)
    assert slow.simulated_seconds == pytest.approx(3 * fast.simulated_seconds, rel=0.01)


def test_an_operation_of_several_tasks_is_one_launch():
    profile, _ = cost(F.batch_norm, (2, 3, 4), (3,), (3,))
    assert profile.launches == 1


@pytest.mark.parametrize(
    ("call", "to_device", "to_host"),
    [
        (lambda x: x + x, 0, 0),
        (lambda x: x.view(-1)[::2], 0, 0),
        (lambda x: x.t().reshape(-1), 0, 0),
        (lambda x: x + torch.ones(10).expand(100, 10), 40, 0),
        (lambda x: x.sort(), 4000 + 8000, 4000),
        (lambda x: x.tril_(), 4000, 4000),
        (lambda x: F.embedding(torch.tensor([3, 4]), x), 80, 80),
        (lambda x: x.cpu(), 0, 4000),
        (lambda x: x.to("npu:1"), 4000, 4000),
        (lambda x: x[0, 0].item(), 0, 4),
        (lambda x: x.copy_(torch.ones(100, 10)), 4000, 0),
        (lambda x: torch.ones(100, 10).copy_(x), 0, 4000),
        (lambda x: on_npu(torch.ones(7)), 28, 0),
    ],
)
def test_transfers_are_counted(call, to_device, to_host):
    x = rt.ones(100, 10, device="npu")
    with rt.profile() as profile:
        call(x)
    assert (profile.bytes_to_device, profile.bytes_to_host) == (to_device, to_host)


def test_products_that_fall_back_count_as_the_hosts():
    lstm = rt.accelerate(nn.LSTM(8, 16), "npu")
    x = rt.zeros(5, 2, 8, device="npu")
    with rt.profile() as profile, torch.no_grad():
        lstm(x)
        torch.einsum("tbi,tbj->ij", x, x)
    assert profile.operations["lstm"].host_multiply_adds == 5 * 2 * 4 * 16 * (8 + 16)
    assert profile.operations["einsum"].host_multiply_adds == 10 * 8 * 8
    assert profile.multiply_adds == 0


def ends(*offsets):
    return torch.tensor(offsets, dtype=torch.int32)


@pytest.mark.parametrize(
    ("function", "shapes", "multiply_adds"),
    [
        (lambda a, b: F.grouped_mm(a, b, offs=ends(3, 7)), [(8, 4), (2, 4, 12)], 7 * 4 * 12),
        (lambda a, b: F.grouped_mm(a, b, offs=ends(4, 12)), [(2, 8, 4), (4, 12)], 8 * 4 * 12),
        (lambda a, b: F.grouped_mm(a, b, offs=ends(4, 8)), [(4, 8), (8, 12)], 4 * 8 * 12),
        (F.grouped_mm, [(2, 8, 4), (2, 4, 12)], 2 * 8 * 4 * 12),
        (F.bilinear, [(5, 3), (5, 4), (2, 3, 4)], 5 * 2 * 3 * 4),
        (torch.inner, [(5, 3), (4, 3)], 60),
        (torch.vdot, [(7,), (7,)], 7),
        (lambda a: torch.linalg.matrix_power(a, 4), [(3, 3)], 2 * 27),
        (lambda a, b: a.double().mv(b.double()), [(5, 3), (3,)], 15),
        (lambda a, b: a.double() @ b.double(), [(3,), (3,)], 3),
        (lambda a, b: a.long() @ b.long(), [(5, 3), (3, 2)], 30),
        (lambda *x: torch.addmv(*(a.double() for a in x)), [(5,), (5, 3), (3,)], 15),
        (lambda *x: torch.addbmm(*(a.double() for a in x)), [(5, 2), (4, 5, 3), (4, 3, 2)], 120),
        (lambda *x: torch.Tensor.addmm_(*(a.double() for a in x)), [(5, 2), (5, 3), (3, 2)], 30),
    ],
)
def test_every_kind_of_product_is_counted_when_it_falls_back(function, shapes, multiply_adds):
    profile, _ = cost(function, *shapes)
    assert (profile.multiply_adds, profile.host_multiply_adds) == (0, multiply_adds)


def test_the_cpu_takes_no_simulated_time():
    with rt.profile() as profile:
        rt.ones(8, 8).mm(torch.ones(8, 8)).sort()
    assert profile.simulated_seconds == profile.bytes_to_device == profile.bytes_to_host == 0
    assert "simulated" not in str(profile)


@pytest.fixture
def profiled():
    model = nn.ModuleDict({'a "[b]\n</script>': small_network()})
    outer = rt.accelerate(nn.Sequential(*model.values()), "npu")
    outer.add_module('a "[b]\n</script>', nn.Softmax(-1))
    with rt.profile() as profile, torch.no_grad():
        outer(torch.randn(50, 8)).sort()
    return profile


def test_costs_add_up_by_operation_and_by_module(profiled):
    def seconds(costs):
        return pytest.approx(sum(cost.simulated_seconds for cost in costs))

    modules = profiled.modules
    assert profiled.simulated_seconds == seconds(profiled.operations.values())
    assert profiled.simulated_seconds == seconds(
        [modules["Sequential"], profiled.operations["sort"]]
    )
    assert modules["0"].simulated_seconds == seconds(modules[f"0.{i}"] for i in range(4))
    assert modules["0.0"].bytes_to_device == 50 * 8 * 4
    assert modules["0.1"].peak_memory - modules["0.0"].peak_memory == 50 * 32 * 4
    assert "simulated time" in str(profiled)


def test_the_trace_has_its_lanes_and_keeps_names_as_text(profiled, tmp_path):
    profiled.export_chrome_trace(tmp_path / "trace.json")
    records = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {r["args"]["name"]: r["tid"] for r in records if r["name"] == "thread_name"}
    spans = {
        lane: [r for r in records if r["ph"] == "X" and r["tid"] == tid]
        for lane, tid in lanes.items()
    }
    assert "linear" in {span["name"] for span in spans["compute"]}
    assert "sort" in {span["name"] for span in spans["host"]}
    assert 'a "[b]\n</script>' in {span["name"] for span in spans["modules"]}
    for lane in ("compute", "DMA", "host"):
        edges = [
            round(t, 3) for span in spans[lane] for t in (span["ts"], span["ts"] + span["dur"])
        ]
        assert edges == sorted(edges)
    assert edges[-1] <= profiled.simulated_seconds * 1e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "arrow-lake"}, "no NPU preset 'arrow-lake': use 'meteor-lake' or 'lunar-lake'"),
        ({"preset": 3}, "no NPU preset 3"),
        ({"preset": {"tile": 3}}, "no parameter 'tile': it has tiles"),
        ({"preset": {"tiles": 0}}, "tiles must be from 1"),
        ({"preset": {"tiles": 2.5}}, "tiles must be a whole number"),
        ({"preset": {"clock_hz": math.nan}}, "clock_hz must be from"),
        ({"precision": "int8"}, "precision must be 'float16' or 'float32'"),
        *(
            ({"memory": size}, "memory must be")
            for size in (0, -1, "", "lots", "4G", 2.5, True, 2**70)
        ),
    ],
)
def test_bad_settings_are_refused_and_change_nothing(options, message):
    before = rt.npu.settings()
    with pytest.raises((ValueError, TypeError), match=message):
        rt.npu.configure(**options)
    assert rt.npu.settings() == before


@pytest.mark.parametrize(
    ("size", "capacity"), [("1.5 GB", 15 * 10**8), ("64mib", 2**26), (999, 999)]
)
def test_sizes_are_read_as_written(size, capacity):
    rt.npu.configure(memory=size)
    assert rt.memory_stats("npu:1").capacity == capacity


@pytest.mark.parametrize("name", ["npu:2", "npu:-1", "npu:x"])
def test_a_bad_index_names_the_devices(name):
    for call in (lambda: rt.ones(1, device=name), lambda: rt.ones(1).to(name)):
        with pytest.raises(ValueError, match=f"no device '{name}'.*'npu:0', 'npu:1'"):
            call()
