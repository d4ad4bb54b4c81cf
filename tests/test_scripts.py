"""The scripts for other machines keep to their time. Stand-ins take the place of what they run."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GPU, CORES = "test_on_gpu.sh", "test_on_many_cores.sh"

# A clock that only `timeout` moves: by its whole limit, or by $TAKES seconds.
SIMULATED_TIME = {
    "date": 'read -r now <"$CLOCK"; echo "$now"',
    "timeout": """read -r now <"$CLOCK"; echo $((now + ${TAKES:-$3})) >"$CLOCK"
        [[ -n $TAKES || ${@: -1} == *step_build ]] || exit 124""",
}
RECORD = 'echo "$REMOTETENSOR_ISA $ATEN_CPU_CAPABILITY ${0##*/} $*" >>"$CALLS"'


@pytest.fixture
def run(tmp_path):
    """Runs a copy of a script, and gives its exit status and what it printed."""
    shutil.copytree(ROOT / "tools", tmp_path / "tools", ignore=shutil.ignore_patterns("*.py"))
    (tmp_path / "bin").mkdir()
    (tmp_path / "clock").write_text("1000\n")

    def run(script, *steps, programs, **settings):
        for name, code in programs.items():
            (program := tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{code}\n")
            program.chmod(0o755)
        settings |= {"CLOCK": tmp_path / "clock", "CALLS": tmp_path / "calls"}
        settings["PATH"] = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
        command = ["bash", tmp_path / "tools" / script, *steps]
        done = subprocess.run(command, env=settings, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    return run


def limits(printed):
    return {name: int(x) for name, x in re.findall(r"== (\S+), for at most (-?\d+) s", printed)}


def outcomes(printed):
    return dict(re.findall(r"== (\S+) (.*) after \d+ s", printed))


@pytest.mark.parametrize("script", [GPU, CORES])
def test_each_step_gets_its_seconds_within_ten_minutes_though_all_hang(run, script):
    text = (ROOT / "tools" / script).read_text()
    planned = {name: int(x) for name, x in re.findall(r"([\w-]+):(\d+)\b", text)}
    status, printed = run(script, programs=SIMULATED_TIME)
    given = limits(printed)
    assert list(given) == list(planned)
    assert set(given) == set(re.findall(r"^step_([\w-]+)", text, re.MULTILINE))
    assert all(given[name] >= planned[name] for name in planned)
    assert sum(given.values()) <= 590
    assert status == 1
    assert list(outcomes(printed).values()) == ["passed"] + ["ran out of time"] * (len(given) - 1)


def test_the_sanitizers_come_before_the_python_tests_and_the_benchmarks(run):
    status, printed = run(GPU, programs=SIMULATED_TIME, TAKES="1")
    assert list(limits(printed))[:5] == ["build", "kernels", "memcheck", "racecheck", "synccheck"]
    assert status == 0


def test_named_steps_share_the_whole_time_and_pass_on_what_they_leave(run):
    steps = ("generate", "bert")
    _, printed = run(GPU, *steps, programs=SIMULATED_TIME, TAKES="7", RT_GPU_SECONDS="300")
    assert list(limits(printed).items()) == [("bert", 100), ("generate", 293)]


def test_a_program_that_hangs_is_stopped(run):
    status, printed = run(GPU, "check", programs={"python3": "sleep 600"}, RT_GPU_SECONDS="1")
    assert (status, outcomes(printed)) == (1, {"check": "ran out of time"})


def test_a_failed_step_is_logged_and_the_next_one_runs(run, tmp_path):
    programs = {"compute-sanitizer": "echo Invalid read; exit 1", "python3": "echo fine"}
    status, printed = run(GPU, "memcheck", "check", programs=programs, RT_LOG=tmp_path / "a/log")
    assert (status, outcomes(printed)) == (1, {"memcheck": "FAILED", "check": "passed"})
    assert "Invalid read" in printed
    assert re.search("Invalid read.*fine", (tmp_path / "a/log").read_text(), re.DOTALL)


def test_nothing_runs_after_a_failed_build(run):
    status, printed = run(GPU, programs={"cmake": "exit 1", "python3": ""})
    assert (status, outcomes(printed)) == (1, {"build": "FAILED"})


def test_tests_that_would_skip_for_want_of_a_gpu_do_not_pass(run):
    _, printed = run(GPU, "pytest", programs={"python3": "[[ $2 == pytest ]]"})
    assert outcomes(printed) == {"pytest": "FAILED"}


@pytest.mark.parametrize(
    "step, seconds, reason", [("logs", "9", "no step 'logs'"), ("bert", "9m", "not '9m'")]
)
def test_a_mistake_is_named_before_anything_runs(run, step, seconds, reason):
    status, printed = run(GPU, "build", step, programs=SIMULATED_TIME, RT_GPU_SECONDS=seconds)
    assert status == 2 and reason in printed and not limits(printed)


def test_each_instruction_set_is_checked_and_timed_beside_torch_on_the_same(run, tmp_path):
    python = f"""[[ $1 == -c ]] && echo avx512 avx2 baseline && exit
        {RECORD}; [[ $REMOTETENSOR_ISA != avx2 ]]"""
    _, printed = run(CORES, "check", "instruction-sets", programs={"python3": python})
    assert outcomes(printed) == {"check": "FAILED", "instruction-sets": "FAILED"}
    assert (tmp_path / "calls").read_text().splitlines() == [
        "avx512  python3 -m remotetensor check",
        "avx2  python3 -m remotetensor check",
        "baseline  python3 -m remotetensor check",
        "avx2 avx2 python3 -m benchmarks random-models --markdown",
        "baseline default python3 -m benchmarks random-models --markdown",
    ]
