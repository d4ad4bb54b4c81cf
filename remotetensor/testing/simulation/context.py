"""Puts a simulation in force, and leaves torch as it was afterwards."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from remotetensor._torch import accelerator as torch_names
from remotetensor._torch.compiler import turn_compiled_code_off
from remotetensor._torch.custom_functions import apply_in_python
from remotetensor._torch.devices import replace
from remotetensor._torch.modes import enable_torch_function
from remotetensor.testing.simulation import gradients, handles, libraries, origins
from remotetensor.testing.simulation.accelerator import Accelerator, entered
from remotetensor.testing.simulation.mode import SimulationMode, is_simulating

_lock = threading.RLock()
_settings: dict[Accelerator, object] = {}
_installed = contextlib.ExitStack()


@contextlib.contextmanager
def simulating(settings: object, make: Callable[[], Accelerator]) -> Iterator[None]:
    """Inside one with equal settings, it shares that one's devices."""
    with _lock:
        is_shared = bool(entered) and _settings[entered[-1]] == settings
        devices = entered[-1] if is_shared else make()
        _settings[devices] = settings
    try:
        _set_entered(lambda: [*entered, devices])
        with _mode(), _default_device_kept(devices):
            yield
    finally:
        _set_entered(lambda: _without_last(devices))


def _without_last(devices: Accelerator) -> list[Accelerator]:
    """Contexts on several threads may end in any order."""
    rest = entered[::-1]
    rest.remove(devices)
    if devices not in rest:
        del _settings[devices]
    return rest[::-1]


def _set_entered(change: Callable[[], list[Accelerator]]) -> None:
    with _lock:
        new = change()
        is_same = new[-1:] == entered[-1:]
        if not is_same:
            _installed.close()
            torch_names.import_those_that_remember()
        entered[:] = new
        if new and not is_same:
            _install(new[-1], _installed)


def _mode() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if is_simulating() else SimulationMode()


@contextlib.contextmanager
def _default_device_kept(devices: Accelerator) -> Iterator[None]:
    """A default device must not outlive the simulation that has it."""
    before = torch_names.default_device_setting()
    try:
        yield
    finally:
        if devices.is_named(torch_names.default_device_setting()):
            torch.set_default_device(before)


def _install(devices: Accelerator, undo: contextlib.ExitStack) -> None:
    libraries.start_afresh(undo)
    # Dynamo would trace the simulation along with the program.
    turn_compiled_code_off(undo.callback)
    start, from_numpy = threading.Thread.start, torch.from_numpy
    clear_hosts_casts = torch.clear_autocast_cache

    def start_inside(thread: Any) -> None:
        thread.run = functools.partial(_run_thread, thread, vars(thread).get("run"))
        start(thread)

    def clear_casts() -> None:
        devices.selection.casts.clear()
        clear_hosts_casts()

    def noted_from_numpy(array: Any) -> Tensor:
        origins.note([tensor := from_numpy(array)])
        return tensor

    def on_applied(inputs: Any, result: Any) -> None:
        if is_simulating() and not devices.is_own_code():
            gradients.watch_function(devices, inputs, result)

    def restore(storage: UntypedStorage, device: Any) -> UntypedStorage | None:
        if not devices.is_named(device):
            return None
        return devices.allocate(devices.index_of(device), storage.nbytes()).copy_(storage)

    replace(undo, {"threading.Thread.start": start_inside, "torch.from_numpy": noted_from_numpy})
    replace(undo, handles.STAND_INS | {"torch.clear_autocast_cache": clear_casts})
    replace(undo, torch_names.runtime(devices, handles.Stream))
    replace(undo, torch_names.serialization(devices.saved_location, restore, _note_loaded))
    undo.enter_context(apply_in_python())
    replace(undo, torch_names.autograd(on_applied, functools.partial(_inside, devices)))
    devices.install(undo)


def _note_loaded(tensor: Tensor) -> None:
    origins.note([tensor])
    entered[-1].on_loaded(tensor)


def _run_thread(thread: Any, own_run: Callable[[], None] | None) -> None:
    del thread.run
    with SimulationMode():
        (own_run or thread.run)()


def _inside(devices: Accelerator, function: Callable[..., Any]) -> Callable[..., Any]:
    """For users' code that torch calls in the middle of an operation."""
    if not is_simulating():
        return function

    def run(*args: Any) -> Any:
        with enable_torch_function(), _mode(), devices.in_autograd():
            return function(*args)

    return run
