"""`python -m remotetensor check`."""

import subprocess
import sys

import pytest

from remotetensor.cli import main
from remotetensor.testing.checks import CASES

# In a process of its own, since an implementation cannot be taken back.
WITH_PLANTED_FAULTS = """
import torch
import remotetensor as rt
from remotetensor.cli import main

rt.implements(torch.tanh)(lambda x: torch.tanh(x) * 1.001)
rt.implements(torch.exp)(lambda x: torch.exp2(x * 1.4426950408889634))
rt.implements(torch.sin)(lambda x: 1 / 0)
for operation in ["tanh", "exp", "sin", "cos"]:
    print(f"{operation} exits with {main(['check', operation])}")
raise SystemExit(main(["check", "tanh", "exp", "sin"]))
"""


def test_every_case_is_run(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    assert main(["check", "--device", "cpu"]) == 0
    assert f"all {sum(len(case.dtypes) for case in CASES)} checks agree" in capsys.readouterr().out


def test_the_list_has_each_operation_of_a_device_with_its_dtypes(capsys, monkeypatch):
    def listed(*arguments):
        assert main(["check", "--list", *arguments]) == 0
        rows = (line.replace(",", "").split() for line in capsys.readouterr().out.splitlines())
        return {operation: dtypes for operation, *dtypes in rows}

    monkeypatch.setenv("COLUMNS", "160")
    on_cpu, on_npu = listed(), listed("--device", "npu")
    assert on_cpu["linear"] == ["bfloat16", "float16", "float32", "float64"]
    assert on_npu["linear"] == ["bfloat16", "float16", "float32"]
    assert "lstm" in on_cpu.keys() - on_npu.keys()
    assert listed("linear") == {"linear": on_cpu["linear"]}


@pytest.mark.slow
def test_a_mismatch_a_fallback_and_an_error_each_fail_the_command():
    run = subprocess.run(
        [sys.executable, "-c", WITH_PLANTED_FAULTS], capture_output=True, text=True
    )
    assert run.returncode == 1
    for expected in [
        "FAILED tanh (dense) in float32: 201 of 201 elements differ",
        "tanh exits with 1",
        "FAILED exp (dense) in float32: exp2 would fall back to torch",
        "exp exits with 1",
        "FAILED sin (dense) in float32: division by zero",
        "sin exits with 1",
        "cos exits with 0",
        "more. Name an operation",
    ]:
        assert expected in run.stdout, run.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "tpu"], "there is no device 'tpu': use one of 'cpu'"),
        (["conv2"], "there is no native operation 'conv2' on cpu: did you mean 'conv2d'?"),
        (["fft"], "there is no native operation 'fft' on cpu: name none to check them all"),
    ],
)
def test_a_mistake_gets_one_message(capsys, arguments, message):
    assert main(["check", *arguments]) == 2
    assert capsys.readouterr().err.startswith(f"error: {message}")
