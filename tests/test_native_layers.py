"""The C++ folders depend on one another in one direction, as docs/architecture.md says."""

import re
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[1] / "csrc"
DEVICES = {"cpu", "cuda", "npu"}
LAYERS = [{"core"}, {"common"}, DEVICES, {"ops"}, {"graph"}, {"bindings"}]


def files_in(folder):
    return [path for path in (SOURCES / folder).rglob("*") if path.is_file()]


def includes_in(*files):
    return {
        name for file in files for name in re.findall(r'#include ["<](\w+)[/.]', file.read_text())
    }


def devices_known_to(file):
    """By an include, a namespace, or a name such as "npu:0"."""
    code = re.sub(r"//.*", "", file.read_text())
    return DEVICES & {
        *includes_in(file),
        *re.findall(r"(\w+)::", code),
        *re.findall(r'"(\w+)[":]', code),
    }


@pytest.mark.parametrize("folder", sorted(path.name for path in SOURCES.iterdir()))
def test_a_folder_includes_only_what_lies_below_it(folder):
    (level,) = [index for index, layer in enumerate(LAYERS) if folder in layer]
    forbidden = set().union(*LAYERS[level:]) - {folder}
    if folder == "npu":
        forbidden.remove("cpu")  # It borrows the CPU's arithmetic.
    if folder != "bindings":
        forbidden |= {"Python", "nanobind", "torch", "ATen"}
    included = includes_in(*files_in(folder))
    assert folder in included
    assert not included & forbidden


def test_outside_its_folder_a_device_is_known_only_to_the_file_that_binds_it():
    files = [file for folder in set().union(*LAYERS) - DEVICES for file in files_in(folder)]
    known = {
        file.relative_to(SOURCES).as_posix(): devices
        for file in files
        if (devices := devices_known_to(file))
    }
    assert known == {f"bindings/{device}.cpp": {device} for device in DEVICES}
