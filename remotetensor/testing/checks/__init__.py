"""One list of cases for every native operation.

It drives `python -m remotetensor check`, the kernels' tests and the support table in the docs.
"""

from remotetensor.testing.checks import elementwise, layers, matmul, movement, networks, reductions
from remotetensor.testing.checks.case import Case

FAMILIES: dict[str, list[Case]] = {
    **elementwise.FAMILIES,
    **reductions.FAMILIES,
    **matmul.FAMILIES,
    **networks.FAMILIES,
    **layers.FAMILIES,
    **movement.FAMILIES,
}

CASES = [case for cases in FAMILIES.values() for case in cases]

__all__ = ["CASES", "FAMILIES", "Case"]
