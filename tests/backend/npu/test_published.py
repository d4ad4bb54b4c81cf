"""The estimates against OpenVINO's published times, and the manual's table of them."""

from pathlib import Path

import pytest

pytest.importorskip("transformers")
ROOT = Path(__file__).parents[3]

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT)
    from benchmarks import published

MANUAL = (ROOT / "docs" / "npu.md").read_text(encoding="utf-8")
QUICK = (published.RESNET, published.BERT, published.LLAMA)


def cases():
    for row in published.FITTED + published.NOT_FITTED:
        is_quick = row.network in QUICK and row in published.FITTED
        yield pytest.param(row, id=row.name, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("row", list(cases()))
def test_the_manual_shows_the_estimate_and_a_fitted_one_is_within_half_as_much_again(row):
    cells = row.measure(0).cells
    assert f"| {' | '.join([row.name, *cells.values()])} |" in MANUAL
    if row in published.FITTED:
        assert 1 / 1.5 < float(cells["Ratio"]) < 1.5
