"""The cases that have NPU kernels."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from remotetensor.npu import OPERATIONS_ON_HOST
from remotetensor.testing.checks.case import Case


def npu_cases(cases: Sequence[Case]) -> list[Case]:
    return [
        replace(case, dtypes=tuple(dtype for dtype in case.dtypes if dtype != torch.float64))
        for case in cases
        if case.operation not in OPERATIONS_ON_HOST and "float64" not in case.variant
    ]
