"""The operators of PyTorch's op_db that have no kernels give torch's results by fallback."""

import pytest
import torch

from .databases import UNINITIALIZED, samples_of, with_dtypes
from .native import OTHER_OPERATORS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@with_dtypes(OTHER_OPERATORS, [torch.float32, torch.bfloat16, torch.int64])
def test_operators_without_kernels(checker, op, dtype):
    for sample in samples_of(op, dtype):
        args = (sample.input, *sample.args)
        checker.compare(op, args, sample.kwargs, defined=op.name not in UNINITIALIZED)
    checker.assert_agreed(may_all_raise=op.name.startswith("jiterator"))  # It needs a GPU.
