"""The operators of PyTorch's op_db give torch's results inside a graph, or refuse to be traced."""

import pytest
import torch
from common import plain

import remotetensor as rt
from remotetensor._torch.tensors import tree_leaves, tree_map_only

from .databases import OPERATORS, UNINITIALIZED, samples_of, with_dtypes

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SAMPLES_EACH = 3
# These need a GPU, reach outside their operand, or read indices where fake tensors have none.
SKIPPED = (*UNINITIALIZED, "jiterator", "as_strided.partial_views", "tensor_split")
# These take sparse tensors, or their values decide what Python does or a result's shape.
UNTRACEABLE = (
    *("sparse.", "item", "allclose", "equal", "corrcoef", "cov", "linalg.lstsq"),
    *("nn.functional.ctc_loss", "nn.functional.gaussian_nll_loss"),
    "nn.functional.triplet_margin_with_distance_loss",  # It calls the user's code.
)


@pytest.fixture(autouse=True)
def without_effects(monkeypatch):
    """Traced code may not warn or seed. Deprecated operators do one, and random ones the other."""
    monkeypatch.setattr("warnings.warn", lambda *_, **__: None)
    monkeypatch.setattr(
        "torch.testing._internal.common_methods_invocations.wrapper_set_seed",
        lambda op, /, *args, **kwargs: op(*args, **kwargs),
    )


def outcome(function, tensors):
    tensors = [tensor.clone() for tensor in tensors]
    torch.manual_seed(42)
    results = function(*tensors)
    return tree_map_only(torch.Tensor, plain, tree_leaves([results, tensors]))


@with_dtypes([op for op in OPERATORS if not op.full_name.startswith(SKIPPED)], [torch.float32])
@torch.no_grad()
def test_an_operator_between_fusible_calls(op, dtype):
    samples, compared, reasons = samples_of(op, dtype), 0, set()
    for sample in samples[:: max(len(samples) // SAMPLES_EACH, 1)][:SAMPLES_EACH]:
        given = (sample.input, *sample.args), sample.kwargs
        tensors = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor)]
        if any(x.layout != torch.strided for x in tensors):
            continue

        def function(*inputs, given=given, operator=op.op):  # Not `op`, which holds SciPy's state.
            remaining = iter(inputs)
            args, kwargs = tree_map_only(torch.Tensor, lambda _: negated(next(remaining)), given)
            return operator(*args, **kwargs), args, kwargs

        expected = outcome(function, tensors)
        try:
            traced = rt.trace(function, *(x.clone() for x in tensors))
        except rt.GraphError as error:
            reasons.add(str(error))
            continue
        compared += 1
        for ours, theirs in zip(outcome(traced, tensors), expected, strict=True):
            if isinstance(theirs, torch.Tensor):
                torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3, equal_nan=True)
    assert compared or op.full_name.startswith(UNTRACEABLE), f"nothing was traced: {reasons}"


def negated(x):
    """Twice, so that the values stay valid."""
    return x.neg().neg() if x.dtype == torch.float32 else x
