"""The benchmarks that are meant for other machines run, and notice a wrong result."""

import re
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks import scaling
    from benchmarks.gpu.__main__ import SUITES, main
    from benchmarks.suite import Row, median_row


@pytest.fixture
def run(capsys):
    """Gives the exit status, and the flag of each row."""

    def run(*arguments):
        status = main([*arguments, "--device=cpu", "--tiny", "--seconds=1e-6", "--markdown"])
        rows = re.findall(r"^\| (?!Benchmark|---).*\| (.*) \|$", capsys.readouterr().out, re.M)
        return status, rows

    return run


@pytest.mark.parametrize("suite", SUITES)
def test_a_gpu_suite_runs_natively_and_agrees_with_torch(run, suite):
    status, flags = run(suite)
    assert status == 0 and len(flags) > 1
    assert [flag for flag in flags if re.search("native|captured", flag)] == []


@pytest.mark.parametrize(
    "suite, keyword, operation",
    [
        ("memory-bound", "silu", F.silu),
        ("quantized", "int4 weight of 18 x 18", F.linear),
        ("streaming", "1 x 64", F.linear),
        ("bert", "32x4", F.layer_norm),
        ("generate", "default", F.linear),
    ],
)
def test_a_wrong_result_fails_the_run(run, implements, suite, keyword, operation):
    implements(operation)(lambda *args, **kwargs: operation(*args, **kwargs) * 2)
    status, flags = run(suite, "-k", keyword)
    assert (status, set(flags)) == (1, {"DIFFERS from torch"})


def test_a_row_that_raises_fails_the_run_and_leaves_the_others(run, implements):
    implements(F.silu)(lambda *args, **kwargs: 1 / 0)
    status, flags = run("memory-bound", "-k", "Operations in float32")
    assert status == 1 and len(flags) > 30
    assert [flag for flag in flags if "FAILED" in flag] == ["FAILED: division by zero"]


@pytest.mark.parametrize("most, counts", [(1, []), (6, [4, 2, 1]), (16, [8, 4, 2, 1])])
def test_scaling_takes_the_powers_of_two_below_torchs_threads(monkeypatch, most, counts):
    monkeypatch.setattr(torch, "get_num_threads", lambda: most)
    assert [section.benchmarks[0].count for section in scaling.sections(Namespace())] == counts


def test_several_runs_give_each_cells_median_and_hide_no_wrong_result():
    runs = [
        Row({"Time": "1.2 s", "Rate": "950", "Error": "1e-06"}, "under 1.0x"),
        Row({"Time": "990 ms", "Rate": "1,100", "Error": "9e-07"}),
        Row({"Time": "80 ms", "Rate": "2,000", "Error": "2e-06"}),
    ]
    assert median_row(runs) == Row({"Time": "990 ms", "Rate": "1,100", "Error": "1e-06"})
    assert median_row([runs[0], *runs[:2]]).shortfall == "under 1.0x"
    assert not median_row([*runs, Row({}, agrees=False)]).agrees
