"""`python -m remotetensor profile` on the CPU, and how it chooses a device."""

import json
import re

import pytest

from remotetensor.cli import main

MODEL = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.activation = torch.nn.Linear(8, 8), torch.nn.ReLU()

    def forward(self, x):
        return self.activation(self.first(x)).cummax(-1).values

def make():
    return Model(), torch.ones(2, 8)
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "profiled_model.py").write_text(MODEL)
    return tmp_path / "profiled_model.py"


@pytest.mark.parametrize("graph", [[], ["--compile"], ["--freeze"]])
def test_it_measures_the_cpu(capsys, source, graph):
    trace = source.with_suffix(".json")
    assert main(["profile", f"{source}:make", "--calls", "2", "--trace", str(trace), *graph]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"Device +cpu", printed) and "simulated" not in printed
    assert re.search(r" ms +[\d.]+% +linear +2 +native", printed)
    assert f"torch: no native kernel ({source}:10)" in printed
    assert re.search(r" ms +first\n", printed)
    records = json.loads(trace.read_text())["traceEvents"]
    names = [x["name"] for x in records if x.get("cat") == "measured operations"]
    assert names == (["linear", "cummax"] if graph else ["linear", "relu", "cummax"]) * 2


def test_the_default_device_is_the_npu(capsys, source):
    assert main(["profile", f"{source}:make"]) == 0
    assert "npu:0: a simulated meteor-lake" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "cpu", "--memory", "1GiB"], "--memory is for the simulated NPU"),
        (["--device", "npu", "--freeze"], "--freeze is for real devices"),
        (["--calls", "0"], "--calls"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(capsys, options, message):
    assert main(["profile", *options]) == 2
    assert message in capsys.readouterr().err
