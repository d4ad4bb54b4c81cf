"""`python -m remotetensor profile` on the simulated NPU."""

import json
import re

import pytest
import torch

import remotetensor as rt
from remotetensor.cli import main, workload_options
from remotetensor.cli.workload import Workload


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
    assert "as a compiled float16 graph" in words
    assert "Compiled, weights take 26.3 MiB" in words
    assert json.loads(trace.read_text())["traceEvents"]


@pytest.mark.parametrize(
    "option", [("--memory", "big"), ("--preset", "x"), ("--device", "npu:2"), ("--trace", "/")]
)
def test_the_profile_command_refuses_a_bad_option(capsys, option):
    assert main(["profile", "--length", "1", *option]) == 2
    assert f"'{option[1]}'" in capsys.readouterr().err


@pytest.fixture
def report(capsys, monkeypatch):
    """Of a model and its input, in one line."""

    def run(model, x, *options):
        workload = Workload(model, {"input": x})
        monkeypatch.setattr(workload_options, "load_workload", lambda _: workload)
        assert main(["profile", "--device=npu", *options]) == 0
        return " ".join(capsys.readouterr().out.split())

    return run


def microseconds(words):
    return float(re.search(r"How long\? ([\d.]+) us", words)[1])


def test_the_time_is_the_compiled_graphs_unless_eager_is_asked_for(report):
    model, x = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8))), torch.ones(4, 64)
    compiled, eager = report(model, x), report(model, x, "--eager")
    expected = rt.npu.estimate(model, x).simulated_seconds * 1e6
    assert microseconds(compiled) == pytest.approx(expected, rel=0.01)
    assert microseconds(eager) > 8 * 10 > microseconds(compiled)
    assert f"Call by call (--eager): {microseconds(eager):.3g} us" in compiled


class Branching(torch.nn.Linear):
    def forward(self, input):
        return -input if super().forward(input).sum() > 0 else input


def test_what_stands_in_the_way_of_deploying_is_beside_the_time(report):
    model = Branching(4, 4)
    torch.nn.init.constant_(model.weight, 1e3)
    words = report(model, torch.full((1, 4), 1e3)).partition("How long?")[2]
    assert "It overflows float16, first at matmul in Branching" in words
    assert "It does not compile to one graph" in words


class Untraceable(torch.nn.Linear):
    def forward(self, input):
        if torch.utils._python_dispatch.is_in_torch_dispatch_mode():
            raise RuntimeError("this model cannot be traced")
        return super().forward(input)


def test_a_model_that_cannot_be_recorded_gets_only_the_eager_time(report):
    words = report(Untraceable(4, 4), torch.ones(1, 4))
    assert "There is no estimate of it as a compiled graph: this model cannot be traced." in words
    assert "(not validated on hardware), call by call" in words


@pytest.mark.parametrize("has_other_files", [False, True])
def test_a_config_is_enough_for_a_model_of_any_size(capsys, tmp_path, has_other_files):
    transformers = pytest.importorskip("transformers")
    transformers.LlamaConfig(num_hidden_layers=1, vocab_size=2**24).save_pretrained(tmp_path)
    if has_other_files:
        (tmp_path / "model.safetensors").write_text("not read")
    flags = ["--no-weights"] * has_other_files
    assert main(["profile", str(tmp_path), "--preset=lunar-lake", "--length=2", *flags]) == 0
    words = " ".join(capsys.readouterr().out.split())
    assert "No, its weights do not: compiled, they take 256.4 GiB of 4.0 GiB" in words
    assert "Each further token: 2.03 s" in words
    assert "nor whether it overflows" in words


def test_no_weights_needs_a_config(capsys, tmp_path):
    assert main(["profile", "--no-weights"]) == 2
    assert "--no-weights needs a MODEL" in capsys.readouterr().err
    assert main(["profile", str(tmp_path), "--no-weights"]) == 2
    assert "from its config.json" in capsys.readouterr().err
