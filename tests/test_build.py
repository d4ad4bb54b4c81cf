"""What the build decides for a user who asks for nothing."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")]


@pytest.mark.parametrize("has_gpu", [False, True])
def test_cuda_is_looked_for_only_where_there_is_a_gpu(tmp_path, has_gpu):
    for name, status in {"nvidia-smi": 0 if has_gpu else 9, "nvcc": 1}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\nexit {status}\n")
        (tmp_path / name).chmod(0o755)
    settings = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDACXX": str(tmp_path / "nvcc")}
    command = ["cmake", "-S", Path(__file__).parents[1], "-B", tmp_path / "build"]
    printed = subprocess.check_output(command, env=os.environ | settings, text=True)
    assert ("Looking for a CUDA compiler" in printed) == has_gpu
    assert "Building without the CUDA device" in printed
