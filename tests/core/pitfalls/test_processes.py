"""Worker processes, forks and distributed training."""

import gc
import multiprocessing
import sys

import pytest
import torch
import torch.distributed.nn  # Before any process group exists, or it keeps that alive until exit.
from common import assert_close, gradients, mlp, randn, remote
from torch import distributed
from torch.utils.data import DataLoader

import remotetensor as rt

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


class Doubled(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] * 2


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_data_loader_workers(method):
    x = randn(6, 1 << 16)
    dataset = Doubled(remote(x) + 0)
    loader = DataLoader(dataset, 2, num_workers=1, multiprocessing_context=method, timeout=120)
    assert_close(torch.cat(list(loader)), x * 2)


def in_forked_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    status = child.exitcode
    child.kill()
    assert status == 0


def test_a_large_operation_in_a_forked_child_does_not_hang():
    x = rt.ones(512, 512)

    def multiply():
        with rt.strict():
            assert (x @ x + 1).amax().item() == 513

    multiply()
    in_forked_child(multiply)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: rt.accelerate(model).share_memory(),
        lambda model: rt.accelerate(model.share_memory()),
        lambda model: rt.restore(rt.accelerate(model).share_memory()),
    ],
)
def test_a_child_writes_to_shared_weights(prepare):
    model = prepare(mlp())
    in_forked_child(model[0].bias.data.zero_)
    assert not model[0].bias.any()


def train_one_rank(rank, rendezvous):
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    model, reference = rt.accelerate(mlp(seed=rank)), mlp(seed=0)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    assert_close(model.state_dict(), reference.state_dict())
    parallel(randn(3, 8, seed=rank)).sum().backward()
    (sum(reference(randn(3, 8, seed=seed)).sum() for seed in (0, 1)) / 2).backward()
    assert_close(gradients(model), gradients(reference))

    total = rt.full((2,), rank + 1.0)
    distributed.all_reduce(total)
    assert total.tolist() == [3, 3]
    # If DDP were the group's last holder, it would join gloo's threads while holding the GIL.
    del parallel
    gc.collect()
    distributed.destroy_process_group()


@pytest.mark.slow
def test_ddp_broadcasts_weights_and_averages_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(train_one_rank, (tmp_path / "rendezvous",), nprocs=2)
