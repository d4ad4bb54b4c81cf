"""Free memory, on machines that are described by mock files."""

import resource

import pytest
import safetensors.torch
import torch

import remotetensor as rt
from remotetensor.backend.cpu import mounts
from remotetensor.backend.cpu.host_memory import available_memory, held_memory

from .support import LAYER, WIDTH, assert_close, offloaded, on_meta, stack

MIB = 2**20
V2 = "30 1 0:26 / {top}/cgroup\\040fs rw shared:4 - cgroup2 cgroup2 rw\n"
V1 = "31 1 0:27 {root} {top}/cgroup\\040fs rw - cgroup cgroup rw,memory\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def describe(available=1000 * MIB, held=100 * MIB, mount="", root="/", member="", groups=None):
        files = {
            "proc/meminfo": f"MemFree:  0 kB\nMemAvailable:  {available // 1024} kB\n",
            "proc/self/status": f"VmSize:\t 4096 kB\nRssAnon:\t {held // 1024} kB\n",
            "proc/self/mountinfo": mount.format(top=tmp_path, root=root),
            "proc/self/cgroup": member,
        } | {f"cgroup fs/{name}": f"{text}\n" for name, text in (groups or {}).items()}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(mounts, "PROC", tmp_path / "proc")
        rt.empty_cache()

    return describe


def v2(folder, limit, used, cache=0, name="max"):
    return {
        f"{folder}/memory.{name}": limit if limit == "max" else limit * MIB,
        f"{folder}/memory.current": used * MIB,
        f"{folder}/memory.stat": f"file {used * MIB}\nshmem {(used - cache) * MIB}\n"
        f"active_file {cache * MIB // 2}\ninactive_file {cache * MIB // 2}",
    }


def v1(folder, limit, used, cache=0, inherited=2**40):
    return {
        f"{folder}/memory.limit_in_bytes": limit * MIB,
        f"{folder}/memory.usage_in_bytes": used * MIB,
        f"{folder}/memory.stat": f"inactive_file 0\nhierarchical_memory_limit {inherited * MIB}\n"
        f"total_active_file {cache * MIB // 2}\ntotal_inactive_file {cache * MIB // 2}",
    }


IN_V2 = {"mount": V2, "member": "0::/a/b\n"}
IN_V1 = {"mount": V1, "member": "5:cpu:/c\n4:blkio,memory:/a/b\n0::/\n"}
MACHINES = {
    "no cgroup": ({}, {}, 1000),
    "v2 without a limit": (IN_V2, v2("a/b", "max", 50), 1000),
    "v2 with more than the machine": (IN_V2, v2("a/b", 5000, 50), 1000),
    "v2": (IN_V2, v2("a/b", 200, 50) | v2("a/c", 1, 0), 150),
    "v2 with page cache": (IN_V2, v2("a/b", 200, 190, cache=160), 170),
    "v2 throttled": (IN_V2, v2("a/b", 200, 50) | v2("a/b", 80, 50, name="high"), 30),
    "v2 over its limit": (IN_V2, v2("a/b", 40, 50), 0),
    "v2 with a fuller ancestor": (IN_V2, v2("a/b", 200, 50) | v2("a", 400, 380), 20),
    "v2 in a container": (IN_V2 | {"member": "0::/\n"}, v2(".", 200, 50), 150),
    "v2 outside its namespace": (IN_V2 | {"member": "0::/../a\n"}, v2(".", 200, 50), 1000),
    "v1 with page cache": (IN_V1, v1("a/b", 200, 190, cache=160), 170),
    "v1 with a fuller ancestor": (IN_V1, v1("a/b", 200, 50) | v1("a", 400, 380), 20),
    "v1 without a hierarchy": (
        IN_V1,
        v1("a/b", 200, 50) | v1("a", 400, 380) | {"a/memory.use_hierarchy": 0},
        150,
    ),
    "v1 in a container": (IN_V1 | {"root": "/a/b"}, v1(".", 200, 50), 150),
    "v1 with a hidden ancestor": (IN_V1 | {"root": "/a/b"}, v1(".", 900, 50, inherited=90), 40),
}


@pytest.mark.parametrize("name", MACHINES)
def test_the_tightest_limit_counts(machine, name):
    settings, groups, expected = MACHINES[name]
    machine(**settings, groups=groups)
    assert available_memory() == expected * MIB


def test_a_limit_on_addresses_counts(machine, monkeypatch):
    machine()
    limits = {resource.RLIMIT_AS: 10 * MIB}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, -1), -1))
    assert available_memory() == 6 * MIB


def test_the_real_files_are_understood_and_are_not_needed(tmp_path, monkeypatch):
    installed = rt.memory_stats().capacity
    assert 0 < available_memory() < installed and MIB < held_memory() < installed
    monkeypatch.setattr(mounts, "PROC", tmp_path)
    assert (available_memory(), held_memory()) == (installed, None)
    assert not offloaded(rt.accelerate(stack()))


@pytest.mark.parametrize("max_memory", [None, "1GiB"])
def test_a_checkpoint_streams_unasked_in_a_small_cgroup(machine, tmp_path, max_memory):
    safetensors.torch.save_file(stack(bias=False).state_dict(), tmp_path / "model.safetensors")
    model = on_meta(lambda: stack(bias=False))
    machine(**IN_V2, groups={"a/memory.max": 8 * LAYER})
    rt.accelerate(model, max_memory=max_memory, checkpoint=tmp_path)
    assert len(offloaded(model)) == 15
    with torch.no_grad():
        assert_close(model(x := torch.randn(WIDTH)), stack(bias=False)(x))


@pytest.mark.parametrize("max_memory", [None, "1GiB"])
def test_a_model_that_is_in_memory_stays_there(machine, max_memory):
    machine(available=0)
    assert not offloaded(rt.accelerate(stack(), max_memory=max_memory))


def test_a_mapped_model_that_does_not_fit_streams(machine, tmp_path):
    torch.save(stack(bias=False).state_dict(), tmp_path / "model.pt")
    model = stack(bias=False)
    model.load_state_dict(torch.load(tmp_path / "model.pt", mmap=True), assign=True)
    machine(available=7 * LAYER, held=LAYER)
    assert len(offloaded(rt.accelerate(model))) == 15


def test_views_of_one_tensor_need_no_room_of_their_own(machine):
    model, whole = torch.nn.Module(), torch.zeros(LAYER)
    for start in range(50):
        model.register_buffer(f"from{start}", whole[start:])
    machine(available=whole.nbytes, held=whole.nbytes)
    rt.accelerate(model).from0.fill_(1)
    assert model.from49.all()
