"""The C++ folders depend on one another in one direction, as docs/architecture.md says."""

import re
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[1] / "csrc"
LAYERS = [{"core"}, {"common"}, {"cpu", "cuda", "npu"}, {"ops"}, {"graph"}, {"bindings"}]


def includes_in(folder):
    texts = (path.read_text() for path in (SOURCES / folder).rglob("*") if path.is_file())
    return {name for text in texts for name in re.findall(r'#include ["<](\w+)[/.]', text)}


@pytest.mark.parametrize("folder", sorted(path.name for path in SOURCES.iterdir()))
def test_a_folder_includes_only_what_lies_below_it(folder):
    (level,) = [index for index, layer in enumerate(LAYERS) if folder in layer]
    forbidden = set().union(*LAYERS[level:]) - {folder}
    if folder == "npu":
        forbidden.remove("cpu")  # It borrows the CPU's arithmetic.
    if folder != "bindings":
        forbidden |= {"Python", "nanobind", "torch", "ATen"}
    assert folder in includes_in(folder)
    assert not includes_in(folder) & forbidden
