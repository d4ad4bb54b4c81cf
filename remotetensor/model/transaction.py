"""Changes a model all or nothing, whatever is raised and wherever: KeyboardInterrupt included.

A change is prepared on the caller's thread, where each step first notes how to undo it. The commit
or the rollback then runs on a thread of its own, since Python runs signal handlers only in the main
one. It is no context manager, because a KeyboardInterrupt can skip an `__exit__`.
"""

import contextlib
import copy
import functools
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.modules import own_tensors, put_own_tensor
from remotetensor._torch.tensors import swap_contents
from remotetensor.backend import Device, device_of, host
from remotetensor.core.interrupts import uninterrupted
from remotetensor.core.moving import move_in_place
from remotetensor.core.tensor import TRAINABLE_FLAG, RemoteTensor
from remotetensor.model.followers import bring_along
from remotetensor.model.parameters import require_module, slots, wrapped_weights
from remotetensor.model.state_dict import set_hooks
from remotetensor.weights.base import WrappedWeight, parts_of
from remotetensor.weights.identity import become, copy_gradient, standing_in
from remotetensor.weights.writes import Widening

_Result = TypeVar("_Result")
Undo = Callable[[Callable[[], object]], None]
"""Notes how to undo the step that follows. That must do no harm if it is done twice."""


def transact(model: Module, prepare: Callable[["Transaction"], None]) -> None:
    """Calls `prepare` with torch function disabled, and commits what it did."""
    require_module(model)
    uninterrupted(lambda: wrapped_weights(model))  # Those that were superseded change form.
    with disable_torch_function(), torch.inference_mode(False):
        transaction = Transaction(model)
        try:
            prepare(transaction)
            for old, new in transaction._replaced():  # The commit must not run out of memory.
                copy_gradient(old, new)
                swap_contents(Tensor(), Tensor())  # Nor find that torch lacks this.
            uninterrupted(transaction._commit)
        except BaseException as error:
            uninterrupted(functools.partial(transaction._roll_back, error.__traceback__))
            raise


class Transaction:
    """Until the commit, a replacement only sits in the modules, and the original is untouched.

    Then the original object takes on the new contents, so that an optimizer that holds it neither
    keeps the old memory alive nor loses track of it.
    """

    def __init__(self, model: Module) -> None:
        self.model = model
        self.widening = Widening()
        """For all of the model's wrapped weights, if this succeeds."""
        self.widening.has_warned = any(w.shared.widening.has_warned for w in wrapped_weights(model))
        self.on_failure, self.on_commit = contextlib.ExitStack(), contextlib.ExitStack()
        self._originals = slots(model)
        self._unfinished: Callable[[], None] | None = None
        self._temporary: list[Callable[[], object]] = []

    def on(self, model: Module) -> "Transaction":
        """For a part, or another model. It shares what is to be undone and committed."""
        other = copy.copy(self)
        other.model = model
        return other

    def temporarily(self, action: Callable[[Undo], _Result]) -> _Result:
        """Runs an action, and undoes its steps. If that is cut short, the rollback finishes it."""
        earlier = len(self._temporary)
        try:
            return action(self._temporary.append)
        finally:
            self._undo_temporary(earlier)

    def _undo_temporary(self, kept: int) -> None:
        while len(self._temporary) > kept:
            self._temporary[-1]()
            self._temporary.pop()

    def replace(self, replacements: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Puts the second tensor of each pair wherever the model has the first.

        Several tensors with one replacement end up tied.
        """
        held = slots(self.model)
        placed, successors = {id(tensor) for *_, tensor in held}, {}
        for old, new in replacements:
            successors[id(old)] = new if id(new) in placed else standing_in(new, old)
            placed.add(id(new))
        for _, module, name, tensor in held:
            put_own_tensor(module, name, successors.get(id(tensor), tensor))

    def write(self, tensor: Tensor, values: Tensor) -> None:
        def fill(source: Tensor) -> None:
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().copy_(source)

        self.on_failure.callback(fill, tensor.detach().to("cpu", copy=True))
        fill(values)

    def move(self, tensors: Sequence[Tensor], device: Device | None) -> None:
        """Makes them RemoteTensors on a device, or with None plain tensors."""
        origins: dict[tuple[Device, bool], list[Tensor]] = {}
        for tensor in tensors:
            origin = device_of(tensor), isinstance(tensor, RemoteTensor)
            origins.setdefault(origin, []).append(tensor)
            if vars(tensor).get(TRAINABLE_FLAG):
                self.on_failure.callback(_hold_frozen, tensor)
        self.on_failure.callback((device or host()).empty_cache)
        for (home, was_remote), group in origins.items():
            self.on_failure.callback(_move_back, group, home, was_remote)
        move_in_place(tensors, device, self._finish)

    def evict_replaced(self, device: Device) -> None:
        """Has the originals that were replaced wait on the host, to make room on a device."""
        replaced = self._replaced()
        parts = {id(part): part for old, _ in replaced for part in parts_of(old)}.values()
        if not device.is_host and (there := [x for x in parts if device_of(x) == device]):
            self.move(there, host())

    def _finish(self, step: Callable[[], None]) -> None:
        """Runs a step that can only be undone whole. If it is cut short, the rollback reruns it."""
        self._unfinished = step
        step()
        self._unfinished = None

    def _replaced(self) -> list[tuple[Tensor, Tensor]]:
        pairs = ((old, own_tensors(module)[name]) for _, module, name, old in self._originals)
        return list({id(old): (old, new) for old, new in pairs if new is not old}.values())

    def _roll_back(self, frames: TracebackType | None) -> None:
        """After a commit, there is nothing left for it to do."""
        with self.on_failure:
            self._undo_temporary(0)
            if self._originals:
                traceback.clear_frames(frames)  # They hold replacements, whose room is needed.
            for _, module, name, original in self._originals:
                put_own_tensor(module, name, original)
            if self._unfinished:
                self._unfinished()

    def _commit(self) -> None:
        self.on_failure.pop_all()
        with self.on_commit:
            self.on_commit.callback(self._swap_contents)
            known = {id(tensor) for *_, tensor in (*self._originals, *slots(self.model))}
            bring_along(self._replaced(), known)

    def _swap_contents(self) -> None:
        changes = [(m, name, old, own_tensors(m)[name]) for _, m, name, old in self._originals]
        self._originals.clear()
        # By the id of a tensor that sits in a module: the object that has its contents.
        holders = {id(old): old for _, _, old, _ in changes}
        done = set()
        for module, name, old, new in changes:
            if new is old:
                continue
            if id(new) not in holders:
                holders[id(new)] = old
                old.change_form(new) if isinstance(old, WrappedWeight) else become(old, new)
            elif id(old) not in done and isinstance(holders[id(new)], WrappedWeight):
                become(old, holders[id(new)].detach())  # Whoever else holds it stays tied.
            done.add(id(old))
            setattr(module, name, holders[id(new)])
        for weight in wrapped_weights(self.model):
            weight.shared.widening = self.widening
        set_hooks(self.model)


def _hold_frozen(tensor: Tensor) -> None:
    setattr(tensor.requires_grad_(False), TRAINABLE_FLAG, True)


def _move_back(tensors: list[Tensor], home: Device, was_remote: bool) -> None:
    for device in set(map(device_of, tensors)):
        device.synchronize()  # The caller's thread may have copied them on another stream.
    moved = [x for x in tensors if (device_of(x), type(x) is RemoteTensor) != (home, was_remote)]
    if was_remote or not home.is_host:
        move_in_place([x for x in moved if was_remote or device_of(x) != home], home)
    if not was_remote:
        move_in_place(moved, None)
