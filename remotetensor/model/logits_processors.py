"""Brings to our kernels the work that some of `generate`'s logits processors do on plain tensors.

At every token these look the whole vocabulary up in a list of ids, which in torch can take longer
than the model's step. Neither operand comes from the model, so the call would never reach us.
"""

from collections.abc import Iterable

from torch import Tensor

from remotetensor.core.tensor import as_remote


def make_ids_remote(processors: Iterable[object]) -> None:
    """In transformers' own processors, on the same memory."""
    for processor in processors:
        is_transformers = type(processor).__module__.startswith("transformers.")
        for name, value in list(vars(processor).items()) if is_transformers else ():
            if type(value) is Tensor and value.is_cpu and not value.is_floating_point():
                setattr(processor, name, as_remote(value))
