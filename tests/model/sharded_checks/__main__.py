"""What each of two ranks checks for test_sharding.py. Arguments: a folder, and parts of names."""

import datetime
import os
import sys
import warnings

import torch
import torch.distributed as dist
import transformers

from model.sharded_checks import floats, pretrained, quantized  # noqa: F401
from model.sharded_checks.support import CHECKS


def on_rank(rank, path, *words):
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{path}/store", timeout, 2, rank)
    warnings.filterwarnings("error", "remotetensor|a shard|a quantized|no weight")
    for name, run in CHECKS.items():
        if not words or any(word in name for word in words):
            if rank == 0:
                print(name, flush=True)
            run()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    pretrained.save_models()
    # Forked ranks share the seconds that the imports took.
    torch.multiprocessing.start_processes(on_rank, tuple(sys.argv[1:]), 2, start_method="fork")
    print("all passed")
