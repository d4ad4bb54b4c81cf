"""Our own file: where it is, how much room it takes, and what happens when there is none."""

import copy
import gc
import os
import random
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import remotetensor as rt
from remotetensor.backend import host
from remotetensor.backend.cpu import mounts
from remotetensor.weights.offloaded import folders
from remotetensor.weights.offloaded.folders import require_folder
from remotetensor.weights.offloaded.streamer import Stored, Streamer

from .support import LAYER, WIDTH, assert_close, disk_used, files_in, offloaded, room_for, stack


@pytest.fixture
def model(tmp_path):
    return rt.accelerate(stack(), max_memory=3 * LAYER, offload_dir=tmp_path).requires_grad_(False)


def test_a_file_has_no_name_and_goes_with_its_model(tmp_path):
    models = [rt.accelerate(stack(), max_memory=3 * LAYER, offload_dir=tmp_path) for _ in range(2)]
    assert len(files_in(tmp_path)) == 2 and not any(tmp_path.iterdir())
    del models
    gc.collect()
    assert not files_in(tmp_path)


@pytest.mark.slow
def test_a_killed_process_leaves_no_file(tmp_path):
    code = f"""
import torch, remotetensor as rt
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, False) for _ in range(4)))
rt.accelerate(model, max_memory={2 * LAYER}, offload_dir={str(tmp_path)!r})
print(flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        process.stdout.readline()
        held = files_in(tmp_path, process.pid)
        process.kill()
    assert held and not any(tmp_path.iterdir())


def test_the_folder_may_be_removed(tmp_path, model):
    tmp_path.rmdir()
    x, plain = torch.randn(WIDTH), stack().requires_grad_(False)
    for network in (model, plain):
        network[-1].weight.mul_(2)
    assert_close(model(x), plain(x))


def test_dead_weights_give_their_room_back(tmp_path, model):
    count, x = len(offloaded(model)), torch.randn(WIDTH)
    for _ in range(5):
        for weight in offloaded(model):
            weight.data = torch.eye(WIDTH)
            weight.mul_(2)
        assert_close(copy.deepcopy(model)(x), model(x))
    assert disk_used(tmp_path) == count
    (file,) = files_in(tmp_path)
    assert file.stat().st_size <= 7 * count * LAYER
    del weight, model[5:15]
    assert disk_used(tmp_path) == count - 10


def test_an_entry_outlives_its_weight(tmp_path):
    model = rt.accelerate(stack(), max_memory=3 * LAYER, offload_dir=tmp_path)
    entry = model.state_dict()["10.weight"]
    del model
    assert disk_used(tmp_path) == 1
    assert torch.equal(entry, stack()[10].weight)
    del entry
    assert not files_in(tmp_path)


def test_entries_follow_writes_and_cost_no_descriptors(model):
    before = len(os.listdir("/proc/self/fd"))
    first, second = model.state_dict(), model.state_dict()
    assert len(os.listdir("/proc/self/fd")) <= before
    model[-1].weight.fill_(2)
    first["19.weight"].add_(1)
    for values in (first["19.weight"], second["19.weight"], model[-1].weight.to_torch()):
        assert values.unique().tolist() == [3]


def test_weights_of_any_size_come_and_go_on_several_threads(tmp_path):
    streamer = Streamer(host(), None, tmp_path)
    first = streamer.keep(torch.zeros(1, dtype=torch.uint8))

    def churn(seed):
        chance, kept = random.Random(seed), {}
        for step in range(300):
            data = torch.full((chance.randint(1, 30_000),), step % 251 + seed, dtype=torch.uint8)
            kept[chance.randrange(8)] = streamer.keep(data), data
            source, expected = chance.choice(list(kept.values()))
            source.read_into(actual := torch.empty_like(expected))
            assert torch.equal(actual, expected)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))
    first.overwrite(torch.ones(1, dtype=torch.uint8))
    assert files_in(tmp_path)[0].stat().st_size <= 2 * resource.getpagesize()


def test_the_order_of_use_does_not_remember_dead_weights(tmp_path):
    streamer = Streamer(host(), None, tmp_path)

    def stored():
        return Stored(streamer.keep(torch.zeros(8, dtype=torch.uint8)), 8)

    lasting = [stored() for _ in range(3)]
    for _ in range(20):
        for weight in (lasting[0], stored(), *lasting[1:]):
            streamer.fetch(weight)
    assert sum(len(weight.successors) for weight in lasting) == 1


def test_a_full_disk_leaves_the_model_as_it_was(tmp_path):
    model = stack()
    with room_for(5 * LAYER + 100), pytest.raises(OSError, match="cannot write") as failure:
        rt.accelerate(model, max_memory=3 * LAYER, offload_dir=tmp_path)
    assert failure.value.filename == str(tmp_path)
    assert {type(p) for p in model.parameters()} == {torch.nn.Parameter}
    torch.testing.assert_close(model.state_dict(), stack().state_dict())
    assert disk_used(tmp_path) == 0


@pytest.mark.parametrize("layers", [-0.5, 0.5])
@pytest.mark.parametrize(
    "write", [torch.Tensor.zero_, lambda w: setattr(w, "data", torch.eye(WIDTH)), copy.deepcopy]
)
def test_a_write_that_fails_half_way_changes_nothing(tmp_path, model, write, layers):
    count, state = len(offloaded(model)), model.state_dict()
    with room_for(int((count + layers) * LAYER)), pytest.raises(OSError, match="cannot write"):
        write(model[-1].weight)
    for values in (state["19.weight"], model[-1].weight.to_torch()):
        assert torch.equal(values, stack()[-1].weight)
    assert files_in(tmp_path)[0].stat().st_size == count * LAYER


@pytest.fixture
def places(tmp_path, monkeypatch):
    """The usual folders, in the order in which they are tried."""
    found = [tmp_path / name for name in ("tmp", "var", "home/.cache", "home")]
    for folder in found:
        folder.mkdir(parents=True, exist_ok=True)
    monkeypatch.setattr(tempfile, "tempdir", str(found[0]))
    monkeypatch.setattr(folders, "_LARGE_TEMPORARY_FILES", found[1])
    monkeypatch.setenv("HOME", str(found[3]))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    return found


@pytest.fixture
def mount_as(tmp_path, monkeypatch):
    """Says what kind of file system the test's folder is on."""

    def mount_as(description):
        (tmp_path / "proc/self").mkdir(parents=True, exist_ok=True)
        device = tmp_path.stat().st_dev
        line = f"1 0 {os.major(device)}:{os.minor(device)} / / rw shared:1 - {description}\n"
        (tmp_path / "proc/self/mountinfo").write_text(line)
        monkeypatch.setattr(mounts, "PROC", tmp_path / "proc")

    return mount_as


@pytest.mark.parametrize("missing", range(4))
def test_the_default_folder_is_the_first_usual_one(places, mount_as, missing):
    mount_as("ext4 /dev/sda1 rw")
    for folder in places[:missing]:
        folder.rmdir()
    model = rt.accelerate(stack(), max_memory=3 * LAYER)
    assert disk_used(places[missing]) == len(offloaded(model))


@pytest.mark.parametrize("kind", ["tmpfs tmpfs rw", "ramfs none rw", "ext4 /dev/zram1 rw"])
def test_without_a_disk_the_folder_must_be_named(places, mount_as, kind):
    mount_as(kind)
    model = stack()
    for action in (
        folders.default_folder,
        lambda: rt.accelerate(model, max_memory=3 * LAYER),
    ):
        with pytest.raises(OSError, match=f"`offload_dir`.*{places[0]}: In RAM"):
            action()
    assert not offloaded(rt.accelerate(model, max_memory=30 * LAYER))
    rt.accelerate(model, max_memory=3 * LAYER, offload_dir=places[0])
    assert disk_used(places[0]) == len(offloaded(model))


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a tmpfs")
def test_a_temporary_folder_in_ram_is_passed_over(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        weight = rt.accelerate(stack(), max_memory=3 * LAYER)[-1].weight
        assert weight.stored.source.file.path.stat().st_dev != os.stat(folder).st_dev


def test_checking_a_folder_leaves_nothing_behind(tmp_path):
    require_folder(tmp_path)
    require_folder(tmp_path / "not/there/yet")
    assert not any(tmp_path.iterdir()) and not files_in(tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("nowhere")
    for name in ("file", "file/below", "link", "x" * 300):
        with pytest.raises(OSError, match=f"cannot write offloaded weights.*{name}"):
            require_folder(tmp_path / name)
