"""Rounds a float matrix to a packed one."""

from torch import Tensor

from remotetensor._torch import autocast_off, disable_torch_function, inference_mode, modes_off
from remotetensor.backend import mapped_device_of
from remotetensor.weights.quantized import kernels
from remotetensor.weights.quantized.packing import BITS

# The span of a block must be a float32 too.
_LARGEST = 1e37


def is_in_range(matrix: Tensor) -> bool:
    return all(abs(float(extreme)) <= _LARGEST for extreme in matrix.aminmax())


def fit(matrix: Tensor, format: str, label: str) -> Tensor:
    """On the CPU, so that every device gets the same bytes. Errors call the matrix `label`."""
    with (
        disable_torch_function(),
        modes_off(),
        autocast_off(),
        inference_mode(False),
    ):
        matrix = matrix.detach().cpu().resolve_neg()
        # GPT-2's mapped checkpoints are misaligned, and a plain tensor may be in an NPU's memory.
        if matrix.data_ptr() % matrix.element_size() or mapped_device_of(matrix):
            matrix = matrix.clone()
        if not is_in_range(matrix):
            raise ValueError(
                f"cannot quantize {label}: it holds NaN or infinity, or a value beyond {_LARGEST}"
            )
        packed: Tensor = kernels.quantize_rows(matrix, BITS[format])
    if packed is NotImplemented:
        raise RuntimeError(f"cannot quantize {label} inside a tracer or a torch.func transform")
    return packed
