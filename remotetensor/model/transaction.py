"""Changes a model's tensors: all of them, or none."""

import contextlib
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType

import torch
from torch import Tensor
from torch.nn import Module

from remotetensor._torch import inference_mode, own_tensors, put_own_tensor
from remotetensor.backend import (
    Device,
    device_of,
    host,
)
from remotetensor.core.moving import move_in_place
from remotetensor.core.tensor import RemoteTensor
from remotetensor.model.followers import bring_along
from remotetensor.model.state_dict import set_hooks, slots, wrapped_weights
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.identity import become, standing_in
from remotetensor.weights.writes import Widening


class Transaction:
    """A context whose changes are undone if its block raises. Dispatch is off, and Ctrl-C held.

    Until it ends, a replacement only sits in the modules, and the original is untouched. Then the
    original object takes on the new contents, so that an optimizer that holds it neither keeps the
    old memory alive nor loses track of it.
    """

    def __init__(self, model: Module) -> None:
        self.model = model
        self.widening = Widening()
        """For all of the model's wrapped weights, if this succeeds."""
        self.widening.has_warned = any(w.shared.widening.has_warned for w in wrapped_weights(model))
        self._originals = list(slots(model))
        self._undo = contextlib.ExitStack()
        self._has_vacated = False

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(self, kind: object, error: object, frames: TracebackType | None) -> None:
        if kind is None:
            self._undo.pop_all()
            self._commit()
        else:
            for module, name, original in self._originals:
                put_own_tensor(module, name, original)
            if self._has_vacated:  # The frames hold replacements, whose room is needed again.
                traceback.clear_frames(frames)
            self._undo.close()

    def on_failure(self, undo: Callable[[], object]) -> None:
        self._undo.callback(undo)

    def replace(self, replacements: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Puts the second tensor of each pair wherever the model has the first.

        Several tensors with one replacement end up tied.
        """
        held = list(slots(self.model))
        placed, successors = {id(tensor) for _, _, tensor in held}, {}
        for old, new in replacements:
            successors[id(old)] = new if id(new) in placed else standing_in(new, old)
            placed.add(id(new))
        for module, name, tensor in held:
            put_own_tensor(module, name, successors.get(id(tensor), tensor))

    def write(self, tensor: Tensor, values: Tensor) -> None:
        def fill(source: Tensor) -> None:
            with inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(source)

        self._undo.callback(fill, tensor.detach().to("cpu", copy=True))
        fill(values)

    def move(self, tensors: Sequence[Tensor], device: Device) -> None:
        """Makes them RemoteTensors on a device."""
        origins: dict[tuple[Device, bool], list[Tensor]] = {}
        for tensor in tensors:
            origin = device_of(tensor), isinstance(tensor, RemoteTensor)
            origins.setdefault(origin, []).append(tensor)
        self._undo.callback(device.empty_cache)
        for (home, was_remote), group in origins.items():
            self._undo.callback(_move_back, group, home, was_remote)
        move_in_place(tensors, device)

    def vacate(self, device: Device) -> None:
        """Has the originals that were replaced wait on the host, to make room on a device."""
        present = {id(tensor) for _, _, tensor in slots(self.model)}
        replaced = [tensor for _, _, tensor in self._originals if id(tensor) not in present]
        parts = {id(part): part for tensor in replaced for part in _parts(tensor)}.values()
        if not device.is_host and (there := [x for x in parts if device_of(x) == device]):
            self._has_vacated = True
            self.move(there, host())

    def _commit(self) -> None:
        changes = [(m, name, old, own_tensors(m)[name]) for m, name, old in self._originals]
        # By the id of a tensor that sits in a module: the object that has its contents.
        holders = {id(old): old for _, _, old, _ in changes}
        replaced = {id(old): (old, new) for _, _, old, new in changes if new is not old}
        bring_along(replaced.values(), {id(x) for change in changes for x in change[2:]})
        done = set()
        for module, name, old, new in changes:
            if new is old:
                continue
            if id(new) not in holders:
                holders[id(new)] = old
                _take_on(old, new)
            elif id(old) not in done and isinstance(holders[id(new)], WrappedWeight):
                become(old, holders[id(new)].detach())  # Whoever else holds it stays tied.
            done.add(id(old))
            setattr(module, name, holders[id(new)])
        self._originals.clear()
        for weight in wrapped_weights(self.model):
            weight.shared.widening = self.widening
        set_hooks(self.model)


def _take_on(old: Tensor, new: Tensor) -> None:
    if isinstance(old, WrappedWeight):
        old.give_way_to(new)
    else:
        become(old, new)


def _parts(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold its bytes."""
    if not isinstance(tensor, WrappedWeight):
        return [tensor]
    return [part for name in tensor.PARTS for part in _parts(getattr(tensor, name))]


def _move_back(tensors: list[Tensor], home: Device, was_remote: bool) -> None:
    moved = [tensor for tensor in tensors if isinstance(tensor, RemoteTensor)]
    if was_remote or not home.is_host:
        move_in_place([tensor for tensor in moved if device_of(tensor) != home], home)
    if not was_remote:
        move_in_place(moved, None)
