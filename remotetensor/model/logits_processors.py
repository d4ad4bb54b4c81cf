"""Speeds up those of `generate`'s logits processors that can take as long as the model's step."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from remotetensor import profiler
from remotetensor.backend import device_of, native
from remotetensor.core.tensor import RemoteTensor, as_remote

_PROCESSORS = "transformers.generation.logits_process"


def make_ids_remote(processors: Iterable[object]) -> None:
    """In transformers' own processors, on the same memory.

    At every token some look the whole vocabulary up in a list of ids. Neither operand comes from
    the model, so the call would never reach us.
    """
    for processor in processors:
        is_transformers = type(processor).__module__.startswith("transformers.")
        for name, value in list(vars(processor).items()) if is_transformers else ():
            if type(value) is Tensor and value.is_cpu and not value.is_floating_point():
                setattr(processor, name, as_remote(value))


def spare_sorting(processors: list[Any]) -> None:
    """Replaces each of transformers' top-p filters by one that seldom sorts the vocabulary."""
    if native.active_mode():
        return
    theirs: Any = getattr(sys.modules.get(_PROCESSORS), "TopPLogitsWarper", None)
    for index, processor in enumerate(processors):
        is_top_p = type(processor) is theirs
        if is_top_p and (ours := _unsorted_top_p(theirs, theirs.__call__)):
            processors[index] = object.__new__(ours)
            processors[index].__dict__ = vars(processor)  # Its owner may change its settings.


def _filtered(top_p: Any, scores: Tensor) -> Tensor | None:
    """None where the result could be other than a sort's."""
    is_usual = type(scores) is RemoteTensor and scores.dtype is torch.float32
    if not is_usual or not device_of(scores).is_host:
        return None
    probabilities = scores.softmax(-1)
    least = native.least_in_nuclei(probabilities, 1 - top_p.top_p, top_p.min_tokens_to_keep)
    if not least:
        return None
    bar = least[0] if len(least) == 1 else probabilities.new_tensor(least)[:, None]
    return scores.masked_fill(probabilities < bar, top_p.filter_value)


@functools.cache
def _unsorted_top_p(theirs: Any, sorted_call: Any) -> type | None:
    """None if `theirs` has been changed to filter in another way."""

    def call(self: Any, input_ids: Tensor, scores: Tensor) -> Any:
        filtered = _filtered(self, scores)
        return sorted_call(self, input_ids, scores) if filtered is None else filtered

    with profiler.unobserved():
        scores = as_remote(torch.arange(80, dtype=torch.float32, device="cpu").view(2, 40).sin())
        example, ids = theirs(0.7), scores[:, :0].long()
        filtered = _filtered(example, scores)
        agrees = filtered is not None and filtered.equal(example(ids, scores))
    return type(theirs.__name__, (theirs,), {"__call__": call}) if agrees else None
