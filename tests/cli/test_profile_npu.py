"""`python -m remotetensor profile` on the simulated NPU."""

import json

import pytest

from remotetensor.cli import main


def test_the_profile_command_answers_on_one_screen(capsys, tmp_path):
    trace = tmp_path / "trace.json"
    assert main(["profile", "--length", "4", "--memory", "1MiB", "--trace", str(trace)]) == 0
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) <= 24
    words = " ".join(printed.split())
    assert "Does it fit? No: it needs 52.7 MiB of 1.0 MiB" in words
    assert "100.0% of multiply-adds are native. embedding x1" in words
    assert "every result is within 2e-02" in words
    assert "simulated (not validated on hardware)" in words
    assert json.loads(trace.read_text())["traceEvents"]


@pytest.mark.parametrize(
    "option", [("--memory", "big"), ("--preset", "x"), ("--device", "npu:2"), ("--trace", "/")]
)
def test_the_profile_command_refuses_a_bad_option(capsys, option):
    assert main(["profile", "--length", "1", *option]) == 2
    assert f"'{option[1]}'" in capsys.readouterr().err
