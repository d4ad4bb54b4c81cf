"""Which NPU a bare "npu" names. As on CUDA, each thread has its own, and starts on the first."""

import threading


class _Current(threading.local):
    name = "npu:0"


current = _Current()
