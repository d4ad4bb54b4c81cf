"""Assignments to a wrapped weight's `data` and `requires_grad`, which may change its form."""

from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.tensors import (
    PARAMETER_FLAG,
    set_requires_grad,
)
from remotetensor.backend import Device, device_of
from remotetensor.core.tensor import TRAINABLE_FLAG, RemoteTensor
from remotetensor.weights.base import WrappedWeight, copy_to
from remotetensor.weights.identity import become_at_once
from remotetensor.weights.layout import Layout
from remotetensor.weights.state_entry import StateEntry


class AssignableWeight(WrappedWeight):
    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("data", "requires_grad"):
            if name == PARAMETER_FLAG:
                self.parent = None  # `Module.to` is about to swap it with that one.
            super().__setattr__(name, value)
        elif self.shared.successor is not None and self.grad_fn is None:
            self.catch_up()
            setattr(self, name, value)
        else:
            (self._rebind if name == "data" else self._set_trainable)(value)

    def _assign_to(self, target: Tensor) -> None:
        values = self._current()
        is_frozen_parameter = isinstance(target, torch.nn.Parameter) and not target.requires_grad
        if not (isinstance(values, WrappedWeight) and is_frozen_parameter):
            return RemoteTensor._assign_to(values, target)  # type: ignore[arg-type]
        new = values.alias()  # As when a weight that has become float gets its old data back.
        vars(new).update(parent=None, was_trainable=getattr(target, TRAINABLE_FLAG, False))
        become_at_once(target, new)

    def _rebind(self, values: Tensor) -> None:
        if not isinstance(values, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(values).__name__}")
        if isinstance(values, WrappedWeight):
            values = values._current()
        new: Tensor | None
        if type(values) is type(self):
            new = values.alias()
            new.parent = None
        else:
            plain = values.detach().to_torch() if isinstance(values, RemoteTensor) else values  # type: ignore[attr-defined]
            plain = plain.plain() if isinstance(plain, StateEntry) else plain.detach()
            new = self.from_float(plain)
            # A resident weight goes where its data is, as a float one does. A streamed one waits
            # on the host anyway, and goes there only for `Module.cpu`.
            follows = self.PARTS or self.shared.fetched() is values
            device = device_of(values) if follows else device_of(self)
            if new is None:
                return self._turn_into(self._as_floats(plain, device))
            if device_of(new) != device:
                new = new.to(device.name)
        if isinstance(new, WrappedWeight):
            is_alike = type(new) is type(self) and new.device == self.device
            if is_alike and Layout.of(new) == Layout.of(self):
                links = {"shared": new.shared, "source": new.source, "parent": None}
                return vars(self).update(new.fields(), **links)
            new.was_trainable = False
        self._turn_into(self._with_history(new))

    def _as_floats(self, values: Tensor, device: Device) -> Tensor:
        """It was frozen only for being wrapped, so as floats it is trainable again."""
        floats = copy_to(values, device)
        can_train = floats.is_floating_point() or floats.is_complex()
        return floats.requires_grad_(can_train and self._trains_as_floats())

    def _set_trainable(self, trainable: bool) -> None:
        is_parameter = isinstance(self, torch.nn.Parameter)
        if self.whole().can_train():
            set_requires_grad(self, trainable)
            self.was_trainable = False
        elif not trainable:
            self.was_trainable &= not is_parameter
        elif is_parameter:
            floats = self._as_floats(self.copy_of_values(), device_of(self))
            self.change_form(floats.requires_grad_())
        else:
            raise RuntimeError(
                f"a {type(self).__name__} is frozen, and cannot require a gradient: pass "
                "requires_grad=False, or train `weight.to_torch()`"
            )

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        raise RuntimeError(f"a {type(self).__name__} has no storage to set: assign to `.data`")
