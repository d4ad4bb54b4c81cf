"""What to put in the place of CUDA's runtime, by dotted name."""

import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.accelerator import Names, default_device_setting
from remotetensor._torch.lookup import SIMULATION, needed_for
from remotetensor._torch.modes import function_mode_enabled

# What a CPU build says instead of None, which programs would fail to parse.
_VERSION = "12.8"


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _lazy_init() -> None:
    """Torch's C++ calls this before it touches the driver, for a call that no mode has seen."""
    if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch.cuda"):
        raise RuntimeError(
            "simulate_cuda cannot serve this use of CUDA. It comes from compiled code, or from a "
            "thread that was started before the simulation and has not entered it"
        )


def runtime(gpus: Any, stream: Any, event: type) -> Names:
    def by_index(function: Callable[[int], Any]) -> Callable[[int], Any]:
        return lambda index: function(gpus.index_of(index))

    def set_fraction(fraction: float, index: int) -> None:
        gpus.memories[gpus.index_of(index)].fraction = fraction

    functions = {
        "getDeviceCount": lambda: gpus.count,
        "getDevice": gpus.current,
        "setDevice": gpus.exchange,
        "getArchFlags": lambda: "sm_80",
        "canDeviceAccessPeer": lambda index, peer: index != peer,
        "getCurrentStream": by_index(lambda i: (stream.current(i).stream_id, i, 1)),
        "getDefaultStream": by_index(lambda i: (0, i, 1)),
        "setStream": lambda **known: stream(**known).make_current(),
        "emptyCache": gpus.empty_cache,
        "memoryStats": by_index(gpus.memory_stats),
        "resetPeakMemoryStats": by_index(gpus.reset_peak),
        "resetAccumulatedMemoryStats": by_index(gpus.reset_totals),
        "getMemoryFraction": by_index(lambda i: gpus.memories[i].fraction),
        "setMemoryFraction": set_fraction,
        "getAllocatorBackend": lambda: "native",
        "hostMemoryStats": dict,
        "get_sync_debug_mode": lambda: 0,
        **dict.fromkeys(["synchronize", "ipc_collect", "sleep", "set_sync_debug_mode"], _nothing),
        "clearCublasWorkspaces": _nothing,
    }
    cudart = types.SimpleNamespace(
        cudaMemGetInfo=by_index(gpus.memory_info),
        cudaProfilerStart=lambda: 0,
        cudaProfilerStop=lambda: 0,
        cudaError=types.SimpleNamespace(success=0),
    )
    marks = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")
    members = {
        "_initialized": True,
        "_lazy_init": _lazy_init,
        "_cached_device_count": gpus.count,
        "_nvml_based_avail": lambda: False,
        "_is_in_bad_fork": gpus.is_in_bad_fork,
        "_exchange_device": gpus.exchange,
        "_maybe_exchange_device": gpus.exchange,
        "_get_device_properties": gpus.properties,
        "_cudart": cudart,
        "default_generators": gpus.generators,
        **dict.fromkeys(["Stream", "streams.Stream"], stream),
        **dict.fromkeys(["Event", "streams.Event"], event),
        "graphs._cuda_isCurrentStreamCapturing": lambda: False,
        "nvtx._nvtx": types.SimpleNamespace(**dict.fromkeys(marks, _nothing)),
        "nccl.is_available": lambda tensors: False,
    }
    return {
        **{f"torch._C._cuda_{name}": value for name, value in functions.items()},
        **{f"torch.cuda.{name}": value for name, value in members.items()},
        "torch.version.cuda": torch.version.cuda or _VERSION,
        "torch.backends.cuda.is_built": lambda: True,
        "torch.backends.cudnn.m.is_acceptable": lambda tensor: False,
    }


def _scatter(tensor: Tensor, devices: Sequence[int], sizes: Any, dim: int, _: Any) -> list[Tensor]:
    chunks = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    return [chunk.cuda(device) for chunk, device in zip(chunks, devices, strict=False)]


def _gather(tensors: Sequence[Tensor], dim: int, index: int | None) -> Tensor:
    return torch.cat([x.cpu() if index == -1 else x.cuda(index) for x in tensors], dim)


@needed_for(SIMULATION)
def transfers(gpus: Any, make_wrapper: Callable[[Callable[[], Tensor], Any], Tensor]) -> Names:
    """The C++ that puts tensors on a GPU where no mode sees it, such as `DataParallel`'s."""
    real: Any = Tensor._make_wrapper_subclass
    set_hosts_type = torch._C._set_default_tensor_type
    nest = vars(torch._C)["_nested"].nested_tensor

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not str(device := kwargs.get("device")).startswith("cuda"):
            return real(*args, **kwargs)
        return make_wrapper(lambda: real(*args, **kwargs | {"device": "cpu"}), device)

    def storage(cls: type, *args: Any, **kwargs: Any) -> Any:
        if not gpus.is_named(device := kwargs.get("device")):
            return torch._C.StorageBase.__new__(cls, *args, **kwargs)
        if args and not isinstance(args[0], int):
            return torch.UntypedStorage(*args).cuda(device)
        return gpus.allocate(gpus.index_of(device), *args or [0])

    def set_default_type(kind: Any) -> None:
        is_gpus = kind.__module__ == "torch.cuda"
        set_hosts_type(getattr(torch, kind.__name__) if is_gpus else kind)
        if is_gpus or gpus.is_named(default_device_setting()):
            torch.set_default_device("cuda" if is_gpus else None)

    def nested(tensors: Any, *, device: Any = None, **options: Any) -> Any:
        if device is None and tensors and isinstance(tensors[0], Tensor):
            device = tensors[0].device
        if not gpus.is_named(device):
            return nest(tensors, device=device, **options)
        made = nest(tensors, device="cpu", **options)
        return made.detach().to(device).requires_grad_(made.requires_grad)

    return {
        "torch._C._nested.nested_tensor": nested,
        "torch._C._set_default_tensor_type": set_default_type,
        "torch.UntypedStorage.__new__": staticmethod(storage),
        "torch._C._scatter": _scatter,
        "torch._C._gather": _gather,
        "torch._C._broadcast": lambda tensor, devices: [tensor.cuda(i) for i in devices],
        "torch._C._broadcast_coalesced": lambda tensors, devices, _: [
            [tensor.detach().cuda(i) for tensor in tensors] for i in devices
        ],
        "torch.Tensor._make_wrapper_subclass": staticmethod(wrapper),
    }


def profiler() -> Names:
    """It would ask the driver about each operator. They run on the host, and are shown there."""
    real = torch.autograd.profiler.profile.__init__

    def on_host(*args: Any, **kwargs: Any) -> None:
        if kwargs.pop("use_cuda", False) or kwargs.get("use_device") == "cuda":
            kwargs |= {"use_device": None, "use_cpu": True}
        real(*args, **kwargs)

    return {"torch.autograd.profiler.profile.__init__": on_host}


def scripts() -> Names:
    """Shows calls of TorchScript to the modes: its interpreter goes straight to the operators."""

    def routed(real: Any) -> Callable[..., Any]:
        def script(*args: Any, **kwargs: Any) -> Any:
            if not function_mode_enabled():
                return real(*args, **kwargs)
            return torch.overrides.handle_torch_function(script, (), *args, **kwargs)

        return script

    load: Any = torch.jit.load

    def load_on_host(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not str(map_location).startswith("cuda"):
            return load(f, map_location, *args, **kwargs)
        return load(f, "cpu", *args, **kwargs).to(map_location)

    kinds = (torch.ScriptFunction, torch.ScriptMethod)
    calls = {f"torch.{kind.__name__}.__call__": routed(kind.__call__) for kind in kinds}
    return calls | {"torch.jit.load": load_on_host}


@needed_for(SIMULATION)
def refusals(error: Callable[[str], Exception]) -> Names:
    """For what only a real GPU can do."""

    def refusing(what: str) -> Callable[..., Any]:
        def refuse(*_: Any, **__: Any) -> Any:
            raise error(what)

        return refuse

    make_fake = torch._subclasses.FakeTensor.__new__

    def fake(cls: type, *args: Any, **kwargs: Any) -> Any:
        """Autograd would ask for the stream of one on a GPU, and abort the process."""
        devices = (x for x in (*args, *kwargs.values()) if isinstance(x, str | torch.device))
        if any(str(device).startswith("cuda") for device in devices):
            raise error("tracing with fake tensors, as torch.export does")
        return make_fake(cls, *args, **kwargs)

    names: Names = {
        "torch._subclasses.FakeTensor.__new__": staticmethod(fake),
        "torch.cuda.graphs.CUDAGraph.__new__": refusing("CUDA graphs"),
        "torch.cuda.graphs._graph_pool_handle": refusing("CUDA graphs"),
        "torch.cuda.streams.ExternalStream.__new__": refusing("another library's stream"),
        "torch.cuda.memory.MemPool.__init__": refusing("memory pools"),
        "torch.cuda._get_pynvml_handler": refusing("the sensors that NVML reads"),
        "torch.cuda._compile_kernel": refusing("a compiled CUDA kernel"),
        "torch._C._cuda_jiterator_compile_and_launch_kernel": refusing("a compiled CUDA kernel"),
        "torch._C._cuda_cudaCachingAllocator_raw_alloc": refusing("raw device memory"),
        "torch._C._cuda_memorySnapshot": refusing("the allocator's snapshots"),
        "torch._C._cuda_record_memory_history": refusing("the allocator's history"),
        "torch._C._cuda_getCurrentBlasHandle": refusing("cuBLAS"),
        "torch._C._cuda_getCurrentRawStream": refusing("a Triton kernel"),
    }
    if extensions := sys.modules.get("torch.utils.cpp_extension"):
        build, refuse = extensions._jit_compile, refusing("a compiled CUDA extension")

        def compile_for_host(name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
            files = [sources] if isinstance(sources, str) else sources
            needs_gpu = kwargs.get("with_cuda") or any(map(extensions._is_cuda_file, files))
            return refuse() if needs_gpu else build(name, sources, *args, **kwargs)

        names["torch.utils.cpp_extension._jit_compile"] = compile_for_host
        names["torch.utils.cpp_extension._join_cuda_home"] = refuse
    return names
