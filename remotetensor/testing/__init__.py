"""Tools for testing a model, or any code, against a device. See docs/api.md."""

from remotetensor.testing.drift import Comparison, Step, compare
from remotetensor.testing.memory import fail_allocation, no_leaks
from remotetensor.testing.precision import precise_activations
from remotetensor.testing.simulation.cuda.runtime import simulate_cuda

__all__ = [
    "Comparison",
    "Step",
    "compare",
    "fail_allocation",
    "no_leaks",
    "precise_activations",
    "simulate_cuda",
]
