"""`simulate_cuda`, and the part of torch's interface that is CUDA's alone."""

import contextlib
import functools
import types
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from remotetensor import backend
from remotetensor._torch.cuda import simulation as torch_names
from remotetensor._torch.devices import replace
from remotetensor.backend.sizes import Size, parse_size
from remotetensor.dispatch.overrides import redispatching
from remotetensor.testing.simulation import calls, context, handles, origins, rules
from remotetensor.testing.simulation.cuda.device import GpusWithOurTensors, SimulatedGpu
from remotetensor.testing.simulation.cuda.operators import cannot_simulate
from remotetensor.testing.simulation.mode import SimulationMode, answer

_MOST_DEVICES = 64
_USUAL_MEMORY = 16 << 30

_LEGACY_TYPES = "Float Double Half BFloat16 Long Int Short Char Byte Bool"

_tensor: Any = Tensor
_deepcopy = redispatching(Tensor.__deepcopy__)


@contextlib.contextmanager
def simulate_cuda(devices: int = 1, memory: Size | None = None) -> Iterator[None]:
    """Makes "cuda" name simulated GPUs, each with that much memory. Real ones are left alone.

    They compute with torch's CPU kernels. Placement mistakes and running out of memory raise as on
    CUDA. Threads started inside see them too. Afterwards their tensors are the host's.
    `memory` is by default 16 GiB, or less if the GPUs would then have over half of the host's.
    """
    if type(devices) is not int or not 0 < devices <= _MOST_DEVICES:
        raise ValueError(f"devices must be a number from 1 to {_MOST_DEVICES}, not {devices!r}")
    if memory is None:  # A program that fills a GPU must not fill the host.
        memory = min(_USUAL_MEMORY, backend.host().memory_stats().capacity // (2 * devices))
    settings = devices, parse_size(memory, "memory")
    with context.simulating(settings, lambda: _Cuda(*settings)):
        yield


class _Cuda(GpusWithOurTensors):
    @functools.cached_property
    def _special_calls(self) -> dict[Any, Callable[..., Any]]:
        return {
            Tensor.cuda: self._cuda,
            _tensor.is_cuda.__get__: lambda x: self.place_of(x) is not None or NotImplemented,
            _tensor.grad.__get__: self._grad,
            Tensor.__deepcopy__: self._deepcopy,
            F.scaled_dot_product_attention: self._attention,
        }

    def special_calls(self) -> dict[Any, Callable[..., Any]]:
        return self._special_calls

    def _cuda(
        self, tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any
    ) -> Any:
        if device is not None and not self.is_named(device):
            raise RuntimeError("Invalid device, must be cuda device")
        return calls.to(self, tensor, self.index_of(device), **options)

    def _grad(self, tensor: Tensor) -> Tensor | None:
        """The engine moves the gradient of a host scalar, and C++ such as DDP's makes its own."""
        gradient = tensor.grad
        if gradient is not None and self.place_of(gradient) != (place := self.place_of(tensor)):
            tensor.grad = gradient = self.copy_to(place, gradient)
        return gradient

    def _deepcopy(self, tensor: Tensor, memo: dict[Any, Any]) -> Any:
        """Torch copies the storage without an operator, and then the attributes, wherever."""
        with SimulationMode(), rules.unchecked_placement():  # It is given its gradient unmarked.
            copied = _deepcopy(tensor, memo) if type(tensor) is Tensor else NotImplemented
        if copied is not NotImplemented:
            self.mark(self.place_of(tensor), copied)
            origins.note([copied])
        return copied

    def _attention(self, *args: Any, **kwargs: Any) -> Any:
        """The host lacks some of the backends that a program may insist on."""
        if torch.backends.cuda.math_sdp_enabled():
            return NotImplemented
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return answer(self, F.scaled_dot_product_attention, args, kwargs)

    def properties(self, index: int) -> Any:
        """Like an A100's, since that generation is the first with bfloat16."""
        return types.SimpleNamespace(
            name="Simulated GPU",
            major=8,
            minor=0,
            total_memory=self.memories[index].capacity,
            multi_processor_count=108,
            max_threads_per_multi_processor=2048,
            max_threads_per_block=1024,
            regs_per_multiprocessor=65536,
            shared_memory_per_block=48 << 10,
            shared_memory_per_block_optin=163 << 10,
            shared_memory_per_multiprocessor=164 << 10,
            L2_cache_size=40 << 20,
            clock_rate=1_410_000,
            memory_clock_rate=1_215_000,
            memory_bus_width=5120,
            gcnArchName="Simulated GPU",
            pci_bus_id=index,
            pci_device_id=0,
            pci_domain_id=0,
            warp_size=32,
            is_integrated=0,
            is_multi_gpu_board=0,
            uuid=uuid.UUID(int=index),
        )

    def _legacy_type(self, name: str) -> type:
        """Such as `torch.cuda.FloatTensor`."""
        hosts, gpus = getattr(torch, name), self

        class Meta(type):
            def __call__(cls, *args: Any, device: Any = None) -> Any:
                return hosts(*args).cuda(device)

            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, hosts) and gpus.place_of(value) is not None

        return Meta(name, (), {"__module__": "torch.cuda", "dtype": hosts.dtype, "is_cuda": True})

    def _make_wrapper(self, make: Callable[[], Tensor], device: Any) -> Tensor:
        """The tensor of a subclass that keeps its values in others."""
        wrapper = make()
        self.mark(self.index_of(device), wrapper)
        return wrapper

    def install(self, undo: contextlib.ExitStack) -> None:
        replace(undo, torch_names.runtime(self, handles.Stream, handles.Event))
        replace(undo, torch_names.transfers(self, self._make_wrapper))
        replace(undo, torch_names.scripts() | torch_names.profiler())
        replace(undo, torch_names.refusals(cannot_simulate))
        legacy = (f"{name}Tensor" for name in _LEGACY_TYPES.split())
        replace(undo, {f"torch.cuda.{name}": self._legacy_type(name) for name in legacy})
        undo.enter_context(backend.standing_in(SimulatedGpu))
