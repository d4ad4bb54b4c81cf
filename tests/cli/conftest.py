"""Runs commands, and reads what they print."""

import re

import pytest

from remotetensor.cli import main


@pytest.fixture
def plain_wide_output(monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    monkeypatch.setenv("TTY_COMPATIBLE", "0")


@pytest.fixture
def transformers(monkeypatch):
    module = pytest.importorskip("transformers")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return module


@pytest.fixture
def report(capsys, plain_wide_output):
    """Runs a command and returns the lines that it printed, by label."""

    def run(*arguments, status=0):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == status
        lines = capsys.readouterr().out.splitlines()
        return dict(re.split(r" {2,}", line.strip(), maxsplit=1) for line in lines)

    return run


@pytest.fixture
def complaint(capsys, plain_wide_output):
    """Runs a command that must fail with one line on stderr, and returns that line."""

    def run(*arguments):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == 2
        out, err = capsys.readouterr()
        assert out == ""
        (message,) = err.splitlines()
        assert message.startswith("error: ")
        return message

    return run
