"""The base of every weight that has a float shape and dtype, but no float storage."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from remotetensor import backend
from remotetensor._torch.modes import (
    disable_torch_function,
    inference_mode,
    views_tracked,
)
from remotetensor._torch.tensors import (
    increment_versions,
    make_wrapper,
    refuse_as_data,
)
from remotetensor.backend import device_of
from remotetensor.core.tensor import ORDINARY_TYPES, TRAINABLE_FLAG, RemoteTensor, wrap
from remotetensor.weights.identity import become_at_once, user_attributes
from remotetensor.weights.layout import Layout
from remotetensor.weights.state_entry import StateEntry
from remotetensor.weights.writes import Widening, Write

_Weight = TypeVar("_Weight", bound="WrappedWeight")


@dataclass
class Shared:
    """What a weight has in common with its aliases, as plain tensors have their storage."""

    widening: Widening = field(default_factory=Widening)
    successor: Tensor | None = None
    """Where its values are, once they have left for another format or device."""
    loading: int | None = None
    """The id of the tensor that `load_state_dict` is about to copy into it."""
    exported: WeakSet[torch.UntypedStorage] = field(default_factory=WeakSet)
    """The storages of the plain tensors that `plain_alias` gave."""
    fetched: Callable[[], Tensor | None] = lambda: None
    """A weak reference to what `cpu()` last gave."""
    readers: WeakValueDictionary[int, Tensor] | None = None
    """Aliases of its bytes that stand for copies. Each needs its own memory before a write."""
    is_stray: bool = False
    """Whether its bytes may be another weight's, which it has no link to. AOTAutograd builds
    a view that leaves a graph from its parts alone."""

    def lend(self, alias: Tensor) -> WeakValueDictionary[int, Tensor]:
        if self.readers is None:
            self.readers = WeakValueDictionary()
        self.readers[id(alias)] = alias
        return self.readers

    def part_from_readers(self) -> None:
        while self.readers:
            for key, alias in list(self.readers.items()):
                alias.data = copy_to(alias, device_of(alias))
                del self.readers[key]


class Encoding(NamedTuple):
    """How a weight's values lie in its bytes. Offloading knows no more about a format than this."""

    format: str | None
    """None for plain elements."""
    decode: Callable[[Tensor, Layout], Tensor]
    """Gives the weight of a layout on its very bytes, which are a flat plain tensor."""
    rows_together: int
    """Runs of this many rows can be decoded apart from the others, unless it is 0."""


class WrappedWeight(RemoteTensor):
    """A weight whose values are worked out when something needs them.

    A subclass names its attributes, reads and writes its values, and lists the calls that it can
    serve. It derives from routing.py's `RoutedWeight`, which deals with every other call.

    When the values move to a successor, each alias turns into the same view of that: at once if
    the write came through it, and otherwise at its next use.
    """

    PARTS: ClassVar[tuple[str, ...]] = ()
    """The attributes that hold tensors."""
    SETTINGS: ClassVar[tuple[str, ...]] = ()
    """The attributes that hold constants."""
    DERIVED: ClassVar[tuple[str, ...]] = ()
    """The attributes that `make` works out."""
    FUNCTIONS: ClassVar[dict[Any, Callable[..., Any]]] = {}
    """The torch functions that it serves without reading its values. Each takes this class and the
    call's arguments, runs with dispatch off, and may decline with NotImplemented."""
    OPERATORS: ClassVar[dict[Any, Callable[..., Any]]] = {}
    """The same for ATen operators, which is what tracers, autocast and autograd call.
    Another library's operator is listed by name."""
    IS_STREAMED: ClassVar[bool] = False
    FALLBACK_REASON: ClassVar[str]
    """What a profile says when torch is given its values."""

    shared: Shared
    source: "WrappedWeight | None" = None
    """The whole weight, if this is a part of it or has another layout."""
    parent: "WrappedWeight | None" = None
    """The object that it was taken from. A weak reference from that would keep `Module.to` from
    swapping it."""
    was_trainable = False
    """Whether `restore` should make it require a gradient again."""
    last_state_entry: tuple[str, Callable[[], Tensor | None]] = ("", lambda: None)
    """Its key in the latest state_dict, and a weak reference to that entry, for its ties."""

    @classmethod
    def make(cls: type[_Weight], layout: Layout, device: torch.device, **fields: Any) -> _Weight:
        refuse_as_data(WrappedWeight)
        weight = make_wrapper(cls, *layout, device)
        vars(weight).update(fields, shared=Shared())
        return weight

    @classmethod
    def own_names(cls) -> tuple[str, ...]:
        """Of the attributes that its users did not give it."""
        links = ("shared", "source", "parent", "last_state_entry")
        return (*cls.PARTS, *cls.SETTINGS, *cls.DERIVED, *links)

    def read_values(self) -> Tensor:
        """A new plain tensor with its values, in any layout. Dispatch is off."""
        raise NotImplementedError

    def write_values(self, values: Tensor, write: Write) -> None:
        """Stores values of its shape and dtype, for all its aliases too, or raises."""
        raise NotImplementedError

    def encoding(self) -> Encoding:
        """Of its first part, if it can be offloaded. The encoding holds any other."""
        raise NotImplementedError

    def from_float(self, values: Tensor) -> Tensor | None:
        """A new weight with those values, if one of this kind can have their shape and dtype."""
        return None

    def viewed(self, layout: Layout) -> "WrappedWeight":
        """The view of it that has this layout, for `alias` to link."""
        raise NotImplementedError

    def part_holding(self, view: Layout) -> "WrappedWeight":
        """What has to be read for a view's values: itself, or some of its rows for one call."""
        return self

    def can_train(self) -> bool:
        """Whether it may require a gradient. Otherwise asking for one makes it a float tensor."""
        return False

    def plain_alias(self) -> Tensor | None:
        """A plain tensor on its very memory, for users to keep, if there can be one."""
        return None

    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self.PARTS, *self.SETTINGS, *self.DERIVED)}

    def whole(self) -> "WrappedWeight":
        """The weight that it is a view of, or itself."""
        return self if self.source is None else self.source

    def alias(self, layout: Layout | None = None) -> "WrappedWeight":
        """A view that shares its fate."""
        view = self.viewed(layout or Layout.of(self))
        vars(view).update(shared=self.shared, parent=self)
        if view.source is None and Layout.of(view) != Layout.of(self.whole()):
            view.source = self.whole().alias()
        return view

    def supersede(self, successor: Tensor) -> None:
        """Has its aliases use a tensor of the whole weight's layout from now on."""
        with disable_torch_function():
            is_wrapped = isinstance(successor, WrappedWeight)
            self.shared.successor = successor.alias() if is_wrapped else successor.detach()  # type: ignore[attr-defined]

    def widen(self, wider: Tensor, warns: bool) -> None:
        """Supersedes it for the sake of a write. Another row of the same width needs no warning."""
        if self.shared.is_stray:
            raise RuntimeError(
                "this view of a quantized weight was taken under torch.compile, and the update "
                "would not reach the weight: take the view and write to it outside compiled code"
            )
        if warns:
            self.shared.widening.warn()
        if isinstance(wider, WrappedWeight):
            wider.shared.widening = self.shared.widening
        self.supersede(wider)

    def _current(self) -> Tensor:
        """Itself, or the same view of its successor."""
        successor = self.shared.successor
        if successor is None:
            return self
        with disable_torch_function(), inference_mode(False):
            if isinstance(successor, WrappedWeight):
                return successor.alias(Layout.of(self))._current()
            with views_tracked():
                return wrap(Layout.of(self).view_of(successor).detach())

    def catch_up(self) -> None:
        """Turns it, and what it was taken from, into `_current()`. No operator may be running."""
        weight: Tensor | None = self
        with disable_torch_function():
            while isinstance(weight, WrappedWeight) and weight.shared.successor is not None:
                stale, weight = weight, weight.parent
                if stale.grad_fn is None:  # Otherwise it would lose its history.
                    stale._turn_into(stale._with_history(stale._current()))

    def _turn_into(self, new: Tensor) -> None:
        """Native holders, such as TorchScript, keep the old contents, so those forward to it."""
        is_same_weight = self.source is None and Layout.of(new) == Layout.of(self)
        forwarding = {"shared": Shared(successor=self)} if is_same_weight else {}
        become_at_once(self, new, **forwarding)

    def _with_history(self, new: Tensor) -> Tensor:
        if self.requires_grad and isinstance(self, torch.nn.Parameter):
            return new.requires_grad_(new.is_floating_point() or new.is_complex())
        if self.was_trainable and (isinstance(new, WrappedWeight) or self.is_held_frozen()):
            setattr(new, TRAINABLE_FLAG, True)
        return new

    def _trains_as_floats(self) -> bool:
        return self.is_held_frozen() or (self.requires_grad and self.is_leaf)

    def is_held_frozen(self) -> bool:
        """Whether it is a parameter that would be trainable if it were not wrapped."""
        return self.was_trainable and isinstance(self, torch.nn.Parameter)

    def change_form(self, new: Tensor) -> None:
        """Becomes the same weight in another form, and has its views follow."""
        if self.source is None and Layout.of(new) == Layout.of(self):
            self.supersede(new)
        self._turn_into(new)

    def write(self, values: Tensor, write: Write) -> None:
        """As `write_values`, for a view or a superseded weight too. Dispatch is off."""
        target = self._current()
        if not isinstance(target, WrappedWeight):
            increment_versions([target.copy_(values)])
        elif target.source is None:
            target.write_values(values, write)
        else:
            whole = Layout.of(target.source).arrange(target.source.read_values())
            Layout.of(self).view_of(whole).copy_(values)
            covers = values.nbytes == whole.nbytes
            target.source.write_values(whole, write if covers else Write.UPDATE)

    def shallow_copy(self: _Weight, layout: Layout | None = None, **changes: Any) -> _Weight:
        """A weight that has the parts of this one, except for `changes`."""
        fields: dict[str, Any] = self.fields() | changes | {TRAINABLE_FLAG: self.was_trainable}
        with disable_torch_function():
            device = fields[self.PARTS[0]].device if self.PARTS else self.device
        return self.make(layout or Layout.of(self), device, **fields)

    def pass_attributes_to(self, new: _Weight) -> _Weight:
        """Gives the same weight in a new form this one's history, and its users' attributes.

        `Module.to` converts and detaches a wrapper, and keeps only the attributes of the result.
        """
        vars(new).update(user_attributes(self), was_trainable=self.was_trainable)
        new.shared.widening = self.shared.widening
        return new

    def copied(self: _Weight, device: backend.DeviceName | None = None) -> _Weight:
        """A weight with copies of its parts, on a device: by default, the same."""
        with inference_mode(False):
            parts = {x: copy_to(getattr(self, x), device or self.remote_device) for x in self.PARTS}
            # Without the rest of a whole weight, its own views have to start from 0.
            layout = None if "source" in parts else Layout.of(self)._replace(offset=0)
            new = self.shallow_copy(layout, **parts)
        if new.source is not None:
            new.shared = new.source.shared
        return self.pass_attributes_to(new)

    def to_torch(self) -> Tensor:
        """Its values as a new plain tensor. Writing to that does not change the weight."""
        if torch.compiler.is_dynamo_compiling():
            return self.clone()
        with disable_torch_function():
            if self.requires_grad and torch.is_grad_enabled():
                return self.clone(memory_format=torch.contiguous_format)
        return self.copy_of_values()

    as_plain = to_torch

    def copy_of_values(self) -> Tensor:
        """As `to_torch`, outside autograd."""
        with disable_torch_function():
            current = self._current()
            values = current.read_values() if isinstance(current, WrappedWeight) else current
            return values.detach().clone(memory_format=torch.contiguous_format)

    def state_entry(self, values: Tensor | None = None) -> Tensor:
        """The tensor that a state_dict holds for it, on a copy of its values or on these."""
        with inference_mode(False), disable_torch_function():
            values = self.copy_of_values() if values is None else values
            return StateEntry.of(values, (self.detach(), values))

    @property
    def remote_device(self) -> str:
        return device_of(getattr(self, self.PARTS[0])).name


def is_foreign(tensor: Tensor) -> bool:
    """Whether it is of a subclass that may give any call a meaning of its own."""
    return type(tensor) not in ORDINARY_TYPES and not isinstance(tensor, WrappedWeight)


def copy_to(tensor: Tensor, device: backend.DeviceName) -> Tensor:
    """A copy on one of our devices, in the same form."""
    if isinstance(tensor, WrappedWeight):
        return tensor.copied(device)
    with inference_mode(False):
        return RemoteTensor.from_torch(tensor, device)


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The tensors in memory that hold its bytes."""
    if not isinstance(tensor, WrappedWeight):
        return [tensor]
    return [part for name in tensor.PARTS for part in parts_of(getattr(tensor, name))]
