"""One list of cases for every native operation.

It drives `python -m remotetensor check`, the kernels' tests and the support table in the docs.
"""

from remotetensor.checks import elementwise, layers, movement, networks, products, reductions
from remotetensor.checks.case import Case

FAMILIES: dict[str, list[Case]] = {
    **elementwise.FAMILIES,
    **reductions.FAMILIES,
    **products.FAMILIES,
    **networks.FAMILIES,
    **layers.FAMILIES,
    **movement.FAMILIES,
}

CASES = [case for cases in FAMILIES.values() for case in cases]

__all__ = ["CASES", "FAMILIES", "Case"]
