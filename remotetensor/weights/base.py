"""The base of every weight that has a float shape and dtype, but no float storage."""

import copy
import multiprocessing.context
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, SupportsIndex, TypeVar
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from remotetensor import backend
from remotetensor._torch.compiler import admit_to_compiled_graphs, is_being_exported
from remotetensor._torch.modes import (
    disable_torch_function,
    inference_mode,
    modes_off,
    views_tracked,
)
from remotetensor._torch.tensors import (
    PARAMETER_FLAG,
    increment_versions,
    make_wrapper,
    refuse_as_data,
    set_requires_grad,
)
from remotetensor.backend import Device, device_of
from remotetensor.core.tensor import ORDINARY_TYPES, TRAINABLE_FLAG, RemoteTensor, wrap
from remotetensor.weights.identity import become_at_once, standing_in, user_attributes
from remotetensor.weights.layout import Layout
from remotetensor.weights.revision import revision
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

    def _trains_as_floats(self) -> bool:
        return self.is_held_frozen() or (self.requires_grad and self.is_leaf)

    def is_held_frozen(self) -> bool:
        """Whether it is a parameter that would be trainable if it were not wrapped."""
        return self.was_trainable and isinstance(self, torch.nn.Parameter)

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

    def change_form(self, new: Tensor) -> None:
        """Becomes the same weight in another form, and has its views follow."""
        if self.source is None and Layout.of(new) == Layout.of(self):
            self.supersede(new)
        self._turn_into(new)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        raise RuntimeError(f"a {type(self).__name__} has no storage to set: assign to `.data`")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        facts = {"shape": tuple(self.shape), "dtype": self.dtype}
        if not isinstance(self, WrappedWeight):  # It has just caught up.
            return repr(self)
        facts |= {name: getattr(self, name) for name in self.SETTINGS}
        if all(isinstance(getattr(self, part), RemoteTensor) for part in self.PARTS):
            facts["remote_device"] = self.remote_device
        listed = ", ".join(f"{name}={value!r}" for name, value in facts.items())
        return f"{type(self).__name__}({listed})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickles as its values, so the file opens without remotetensor."""
        values = self.copy_of_values().requires_grad_(self._trains_as_floats())
        if child := multiprocessing.context.get_spawning_popen():
            # Its memory is sent by descriptor, which must stay open until the child has started.
            vars(child).setdefault("weights", []).append(values)
        return standing_in(values, self).__reduce_ex__(protocol)

    def __copy__(self) -> "WrappedWeight":
        duplicate = self.shallow_copy()
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[Any, Any]) -> RemoteTensor:
        if self.shared.successor is not None:
            with disable_torch_function():
                current = standing_in(self._with_history(self._current()), self)
            return copy.deepcopy(current, memo)  # type: ignore[return-value]
        duplicate = memo[id(self)] = self.copied()
        standing_in(duplicate, self)
        if self.requires_grad and self.can_train():
            duplicate.requires_grad = True
        duplicate.shared.widening = copy.deepcopy(self.shared.widening, memo)
        vars(duplicate).update(copy.deepcopy(user_attributes(self), memo))
        return duplicate

    # How torch.compile and torch.export take it apart, and put it together.

    @property
    def floats(self) -> Tensor:
        """Its one part in an exported program, which has to run without our kernels."""
        with modes_off():
            return self.copy_of_values()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        if is_being_exported():
            return ["floats"], None
        settings = tuple(getattr(self, name) for name in self.SETTINGS)
        return list(self.PARTS), (*Layout.of(self)[2:], settings)

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], context: Any, shape: Any, strides: Any
    ) -> Tensor:
        if context is None:
            return parts["floats"]
        # Its parts are RemoteTensors, and may be the only ones in a graph.
        admit_to_compiled_graphs(RemoteTensor)
        offset, dtype, settings = context
        layout = Layout(tuple(shape), tuple(strides), offset, dtype)
        fields = parts | dict(zip(cls.SETTINGS, settings, strict=True))
        weight = cls.make(layout, parts[cls.PARTS[0]].device, **fields)
        weight.shared.is_stray = True
        return weight

    def _stable_hash_for_caching(self) -> str:
        """torch.compile's cache asks for this: all that a compiled graph may depend on."""
        parts = [getattr(self, part) for part in self.PARTS]
        described = [
            part._stable_hash_for_caching() if isinstance(part, WrappedWeight) else Layout.of(part)
            for part in parts
        ]
        own = type(self), Layout.of(self), self.device, self.__tensor_flatten__()
        return repr((revision(), own, described))


def in_turn(*tables: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """Joins tables of calls. What one declines goes to the next."""

    def either(first: Callable[..., Any], second: Callable[..., Any]) -> Callable[..., Any]:
        def serve(*args: Any, **kwargs: Any) -> Any:
            result = first(*args, **kwargs)
            return second(*args, **kwargs) if result is NotImplemented else result

        return serve

    joined: dict[Any, Callable[..., Any]] = {}
    for table in tables:
        joined |= {
            f: either(joined[f], serve) if f in joined else serve for f, serve in table.items()
        }
    return joined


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
