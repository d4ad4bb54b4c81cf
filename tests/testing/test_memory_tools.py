"""`no_leaks`, `fail_allocation` and their pytest fixtures."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from backend.npu.support import small_network

import remotetensor as rt

ROOT = Path(__file__).parents[2]


def test_a_leak_is_reported_with_its_size():
    with rt.testing.no_leaks():
        rt.ones(10, device="npu").sort()
    with pytest.raises(AssertionError, match=r"^leaked 40 bytes on npu:1$"), rt.testing.no_leaks():
        kept = rt.ones(10, device="npu:1")
    del kept


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_training_survives_a_failure_at_each_allocation(device):
    model, x = rt.accelerate(small_network(), device), torch.randn(4, 8)
    for nth in range(1, 100):
        with rt.testing.no_leaks(), rt.testing.fail_allocation(nth, device):
            try:
                model(x).sort().values.sum().backward()
                break
            except torch.OutOfMemoryError as error:
                assert "injected" in str(error)
            finally:
                model.zero_grad()
    assert 3 < nth < 99


@pytest.mark.slow
def test_the_pytest_plugin(tmp_path):
    (tmp_path / "test_users.py").write_text("""
import pytest, torch, unittest, remotetensor as rt
KEPT = []

def test_each(rt_device):
    assert rt.ones(1, device=rt_device).remote_device == rt_device

def test_tidy(rt_no_leaks):
    x = rt.ones(4, device="npu")

def test_leaky(rt_no_leaks):
    KEPT.append(rt.ones(4, device="npu"))

@pytest.mark.usefixtures("rt_no_leaks")
class TestOldStyle(unittest.TestCase):
    def test_leaky(self):
        KEPT.append(rt.ones(4, device="npu"))

def test_failure(rt_fail_allocation):
    rt_fail_allocation(2)
    rt.ones(1, device="npu")
    with pytest.raises(torch.OutOfMemoryError):
        rt.ones(1, device="npu")
    rt_fail_allocation(1)

def test_the_failure_does_not_outlive_its_test():
    rt.ones(1, device="npu")
""")
    command = [sys.executable, "-m", "pytest", "-p", "pytest_remotetensor", "-v", str(tmp_path)]
    printed = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout
    assert all(f"test_each[{device}] PASSED" in printed for device in rt.devices())
    assert "test_leaky FAILED" in printed
    assert "leaked 16 bytes on npu:0" in printed
    assert f"2 failed, {len(rt.devices()) + 3} passed" in printed


def test_the_plugin_does_nothing_in_a_run_that_does_not_use_it(tmp_path):
    (tmp_path / "test_other.py").write_text("""
import sys

def test_other(request):
    assert not {"torch", "numpy", "remotetensor"} & set(sys.modules)
    assert request.fixturenames == ["request"]
    plugins = request.config.pluginmanager
    hooks = plugins.get_hookcallers(sys.modules["pytest_remotetensor"])
    at_start = {"pytest_addoption", "pytest_load_initial_conftests", "pytest_configure"}
    assert {hook.name for hook in hooks} == at_start | {"pytest_generate_tests"}
""")
    command = [sys.executable, "-m", "pytest", "-p", "pytest_remotetensor", str(tmp_path)]
    alone = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    printed = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=alone).stdout
    assert " 1 passed" in printed, printed
