"""Takes the coarse rounding out of quantized matmuls, so that two runs can be compared closely."""

import contextlib
from collections.abc import Iterator

from remotetensor.backend import native


@contextlib.contextmanager
def precise_activations() -> Iterator[None]:
    """Inside it, this thread's quantized matmuls round their inputs to 16 bits, never to 8.

    With 8 bits, inputs that differ in their last bit can give results that differ by 1%. Graphs
    follow it without being made again.
    """
    with native.WideInputs():
        yield
