"""One list of cases for every native operation.

It drives `python -m remotetensor check`, its `--list` and the kernels' tests.
"""

from remotetensor.testing.checks import (
    elementwise,
    images,
    layers,
    matmul,
    movement,
    networks,
    reductions,
    selection,
    training,
)
from remotetensor.testing.checks.case import Case

_MODULES = (
    elementwise,
    reductions,
    matmul,
    networks,
    images,
    layers,
    movement,
    selection,
    training,
)
FAMILIES: dict[str, list[Case]] = {k: v for module in _MODULES for k, v in module.FAMILIES.items()}
CASES = [case for cases in FAMILIES.values() for case in cases]
