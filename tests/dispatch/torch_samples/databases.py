"""PyTorch's own lists of operators and modules."""

import random

import pytest
import torch

from .operands import tensors_in

# The import freezes torch.backends' flags for the whole process; leaving this block undoes that.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

MODULES = module_db
OPERATORS = [op for op in op_db if op.supported_dtypes("cpu")]

# These return memory that nothing has written, so their values are undefined.
UNINITIALIZED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided"),
    *("new_empty", "new_empty_strided", "resize_", "resize_as_"),
}


def with_dtypes(operators, dtypes):
    """Parametrizes a test by `op` and `dtype`, over the pairs that torch supports."""
    pairs = [
        pytest.param(op, dtype, id=f"{op.full_name}-{str(dtype).removeprefix('torch.')}")
        for op in operators
        for dtype in dtypes
        if op.supports_dtype(dtype, "cpu")
    ]
    return pytest.mark.parametrize(("op", "dtype"), pairs)


def seed_everything():
    torch.default_generator.manual_seed(0)
    random.seed(0)


def samples_of(op, dtype, *, reference=False, requires_grad=False):
    """`reference` gives torch's longer list, with large tensors and special values."""
    seed_everything()
    generate = op.reference_inputs if reference else op.sample_inputs
    samples = list(generate("cpu", dtype, requires_grad=requires_grad, set_seed=False))
    if op.name.endswith("multi_head_attention_forward"):
        # As given, its logits reach thousands, where one rounding decides which key wins.
        for sample in samples:
            for tensor in tensors_in((sample.input, sample.args, sample.kwargs)):
                if tensor.is_floating_point():
                    tensor.detach().div_(8)
    return samples
