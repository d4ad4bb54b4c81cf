"""FSDP2 and tensor parallelism on two ranks. A launch takes seconds, so one runs all the checks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from common import run_script

from model.test_distributed import torchrun

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parents[1]


def test_on_two_ranks(tmp_path):
    pytest.importorskip("transformers", "5.27")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}
    command = [sys.executable, "-m", "model.sharded_checks", tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("all passed\n")


def test_torch_distributed_may_be_imported_after_accelerate(tmp_path):
    printed = run_script(
        """
        import os, sys, torch, remotetensor as rt
        model = rt.accelerate(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)))
        print("torch.distributed.tensor" in sys.modules)

        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", world_size=1, rank=0)
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        fully_shard(model[0], mesh=mesh)
        parallelize_module(model[1], mesh, ColwiseParallel())
        with rt.profile() as profile:
            model(torch.ones(2, 4))
        print(profile.native["linear"])
        torch.distributed.destroy_process_group()
        """,
        tmp_path / "store",
    )
    assert printed.split() == ["False", "2"]


@pytest.mark.pretrained
def test_the_example_answers_with_half_of_the_weights_on_each_rank():
    printed = torchrun(TESTS.parent / "examples" / "tensor_parallel.py")
    assert "Paris" in printed
    assert re.findall(r"holds (\d+) MiB", printed) == ["68", "68"]  # Of 136.
