"""The names that torch lacks for a kind of device: `torch.npu`, `.npu()`, "npu:0" and the like.

Torch's own way to add them names its one spare backend, which cannot be undone.
"""

import contextlib
import functools
import importlib.machinery
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch

from remotetensor._torch import accelerator as torch_names
from remotetensor._torch.devices import replace
from remotetensor.testing.simulation import handles, libraries
from remotetensor.testing.simulation.accelerator import Accelerator

# These ask once, as they are imported, and would call the vendor's own kernels ever after.
_ASKING_AT_IMPORT = ("transformers.integrations.", "diffusers.")

_AS_IN_TORCH_ACCELERATOR = """
    current_stream set_stream synchronize empty_cache memory_stats
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved
    reset_peak_memory_stats
"""


class DeviceName(str):
    """Passes for a `torch.device`. Being text, it also passes torch's checks of arguments."""

    type: str
    index: int | None  # type: ignore[assignment]

    def __new__(cls, kind: str, index: int | None) -> "DeviceName":
        name = super().__new__(cls, kind if index is None else f"{kind}:{index}")
        name.type, name.index = kind, index
        return name

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.device

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type='{self.type}'{index})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Files must open without remotetensor."""
        return str, (str(self),)

    def __copy__(self) -> "DeviceName":
        return self

    def __deepcopy__(self, memo: object) -> "DeviceName":
        return self

    def __enter__(self) -> "DeviceName":
        torch_names.push_default_device(self)
        return self

    def __exit__(self, *error: object) -> None:
        torch_names.pop_default_device()


def _device_module(devices: Accelerator) -> types.ModuleType:
    """What torch and accelerator code look for in a module such as `torch.cuda`."""

    @contextlib.contextmanager
    def as_current(device: Any) -> Iterator[None]:
        before = devices.exchange(devices.index_of(device))
        try:
            yield
        finally:
            devices.exchange(before)

    def properties(device: Any = None) -> Any:
        capacity = devices.memory_info(devices.index_of(device))[1]
        return types.SimpleNamespace(
            name=f"Simulated {devices.kind.upper()}", total_memory=capacity
        )

    # Random numbers come from the host's generator.
    random = types.SimpleNamespace(
        manual_seed=torch.default_generator.manual_seed,
        manual_seed_all=torch.default_generator.manual_seed,
        initial_seed=torch.initial_seed,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_rng_state_all=lambda: [torch.get_rng_state()] * devices.count,
        set_rng_state_all=lambda states: torch.set_rng_state(next(iter(states))),
    )
    module = types.ModuleType(f"torch.{devices.kind}")
    vars(module).update(
        {name: getattr(torch.accelerator, name) for name in _AS_IN_TORCH_ACCELERATOR.split()},
        **vars(random),
        random=random,
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda: True,
        device_count=lambda: devices.count,
        current_device=devices.current,
        set_device=lambda device: devices.select(devices.index_of(device)),
        device=as_current,
        get_device_properties=properties,
        get_device_name=lambda device=None: properties(device).name,
        mem_get_info=lambda device=None: devices.memory_info(devices.index_of(device)),
        Stream=handles.Stream,
        Event=handles.Event,
        stream=lambda stream: stream or contextlib.nullcontext(),
        amp=types.SimpleNamespace(
            autocast=functools.partial(torch.autocast, devices.kind),
            GradScaler=functools.partial(torch.amp.GradScaler, devices.kind),
        ),
    )
    return module


class _Autocast(threading.local):
    enabled = False
    dtype = torch.float16


def _autocast_functions(kind: str) -> dict[str, Any]:
    """Torch keeps this state for the kinds that it knows."""
    state = _Autocast()

    def answering(name: str, own: Any) -> Any:
        real = getattr(torch, name)
        return lambda *args, **kwargs: own(*args[1:]) if kind in args else real(*args, **kwargs)

    functions = {
        "is_autocast_enabled": lambda: state.enabled,
        "get_autocast_dtype": lambda: state.dtype,
        "set_autocast_enabled": functools.partial(setattr, state, "enabled"),
        "set_autocast_dtype": functools.partial(setattr, state, "dtype"),
    }
    names = {f"torch.{name}": answering(name, own) for name, own in functions.items()}
    return names | torch_names.any_autocast(lambda: state.enabled)


class _VendorPackage:
    """transformers and accelerate take a kind to be there if a package `torch_KIND` is."""

    def __init__(self, kind: str) -> None:
        self._name = f"torch_{kind}"
        self._module = types.ModuleType(self._name)
        self._module.__spec__ = importlib.machinery.ModuleSpec(self._name, None)
        vars(self._module)["__version__"] = torch.__version__

    def show(self, is_shown: bool) -> bool:
        """Says whether it was shown before."""
        was_shown = sys.modules.get(self._name) is self._module
        if is_shown:
            sys.modules.setdefault(self._name, self._module)
        elif was_shown:
            del sys.modules[self._name]
        if is_shown != was_shown:
            libraries.forget_answers()
        return was_shown

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Hides it from the modules that would remember it."""
        if not name.startswith(_ASKING_AT_IMPORT):
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            vars(spec.loader)["exec_module"] = functools.partial(self._execute_hidden, spec.loader)
        return spec

    def _execute_hidden(self, loader: Any, module: types.ModuleType) -> None:
        del loader.exec_module
        was_shown = self.show(False)
        try:
            loader.exec_module(module)
        finally:
            self.show(was_shown)


def install(devices: Accelerator, undo: contextlib.ExitStack) -> None:
    kind = devices.kind

    def move(self: Any, device: Any = None, **options: Any) -> Any:
        return self.to(devices.device(devices.index_of(device)), **options)

    own = {
        f"torch.{kind}": _device_module(devices),
        f"torch.Tensor.{kind}": move,
        f"torch.nn.Module.{kind}": move,
        f"torch.Tensor.is_{kind}": property(lambda tensor: tensor.device.type == kind),
    }
    replace(undo, own | _autocast_functions(kind) | torch_names.admitting(kind))
    package = _VendorPackage(kind)
    package.show(True)
    undo.callback(package.show, False)
    sys.meta_path.insert(0, package)
    undo.callback(sys.meta_path.remove, package)
