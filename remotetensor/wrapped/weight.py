"""The base of every weight that has a float shape and dtype, but no float storage."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, SupportsIndex, TypeVar

import torch
from torch import Tensor

from remotetensor import backend, interrupts, torch_internals
from remotetensor.tensor import RemoteTensor, remote_device_of
from remotetensor.torch_internals import PARAMETER_FLAG, dispatch_off, inference_mode

_Weight = TypeVar("_Weight", bound="WrappedWeight")


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        with dispatch_off():
            offset = int(tensor.storage_offset())
            return Layout(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype)


class WrappedWeight(RemoteTensor):
    """A frozen weight whose values are worked out when something needs them.

    A subclass names its attributes, reads and writes its values, and lists the calls that it can
    serve without reading them. Every other call is dealt with in routing.py.
    """

    PARTS: ClassVar[tuple[str, ...]] = ()
    """The attributes that hold tensors."""
    SETTINGS: ClassVar[tuple[str, ...]] = ()
    """The attributes that hold constants."""
    FUNCTIONS: ClassVar[dict[Any, Callable[..., Any]]] = {}
    """Implementations of torch functions. They run with dispatch off, and may decline with
    NotImplemented."""
    OPERATORS: ClassVar[dict[Any, Callable[..., Any]]] = {}
    """The same for ATen operators, which is what tracers, autocast and autograd call."""

    was_trainable = False
    """Whether `restore` should make it require a gradient again."""
    last_state_entry: tuple[str, Callable[[], Tensor | None]] = ("", lambda: None)
    """Its key in the latest state_dict, and a weak reference to that entry, for its ties."""

    @classmethod
    def make(cls: type[_Weight], layout: Layout, device: torch.device, **fields: Any) -> _Weight:
        torch_internals.refuse_as_data(WrappedWeight)
        weight = torch_internals.make_wrapper(cls, *layout, device)
        vars(weight).update(fields)
        return weight

    def read_values(self) -> Tensor:
        """A new plain tensor with its values, in any layout. Dispatch is off."""
        raise NotImplementedError

    def write_values(self, values: Tensor) -> None:
        """Stores values of its shape and dtype, for all its aliases too, or raises."""
        raise NotImplementedError

    def holding(self, values: Tensor) -> "WrappedWeight | None":
        """A new weight of this kind with those values, if there can be one."""
        return None

    def viewed(self, layout: Layout) -> "WrappedWeight":
        """The view of it that has this layout."""
        if layout == Layout.of(self):
            return self.hand_on(self.twin())
        return WeightView.make(layout, self.device, source=self.twin())

    def whole(self) -> "WrappedWeight":
        """The weight that it is a view of, or itself."""
        return self

    def fallback_reason(self) -> str:
        """What a profile says when torch is given its values."""
        raise NotImplementedError

    def warn_if_trained(self) -> None:
        """Called when it is an operand, in case the user expects it to get a gradient."""

    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self.PARTS, *self.SETTINGS)}

    def twin(self: _Weight, layout: Layout | None = None, **changes: Any) -> _Weight:
        """A weight that shares the parts of this one, except for `changes`."""
        fields = self.fields() | changes
        with dispatch_off():
            device = fields[self.PARTS[0]].device if self.PARTS else self.device
        return self.make(
            layout or Layout.of(self), device, was_trainable=self.was_trainable, **fields
        )

    def hand_on(self, new: _Weight) -> _Weight:
        """Gives the same weight in a new form this one's history, and its users' attributes.

        `Module.to` converts and detaches a wrapper, and keeps only the attributes of the result.
        """
        vars(new).update(_own_attributes(self), was_trainable=self.was_trainable)
        return new

    def copied(self: _Weight, device: backend.DeviceName | None = None) -> _Weight:
        """A weight with copies of its parts, on a device: by default, the same."""
        name = self.remote_device if device is None else device

        def copy_of(part: Tensor) -> Tensor:
            if isinstance(part, WrappedWeight):
                return part.copied(name)
            return RemoteTensor.from_torch(part, name)

        with inference_mode(False):
            parts = {part: copy_of(getattr(self, part)) for part in self.PARTS}
            return self.hand_on(self.twin(None, **parts))

    def to_torch(self) -> Tensor:
        """Its values as a new plain tensor. Writing to that does not change the weight."""
        if torch.compiler.is_dynamo_compiling():
            return self.clone()
        with dispatch_off():
            return self.read_values().clone(memory_format=torch.contiguous_format)

    as_plain = to_torch

    def state_entry(self) -> Tensor:
        """The plain tensor that a state_dict holds for it."""
        return self.to_torch()

    @property
    def remote_device(self) -> str:
        return remote_device_of(getattr(self, self.PARTS[0]))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            with interrupts.held():
                self._rebind(value)
        elif name == "requires_grad":
            with interrupts.held():
                self._set_trainable(value)
        else:
            super().__setattr__(name, value)

    def _rebind(self, values: Tensor) -> None:
        if not isinstance(values, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(values).__name__}")
        new: Tensor | None
        if type(values) is type(self):
            new = values.twin()
        else:
            plain = values.to_torch() if isinstance(values, RemoteTensor) else values
            new = self.holding(plain.detach())
            # A resident weight goes where its data is, as a float one does in `Module.cpu`.
            device = remote_device_of(values) if self.PARTS else self.remote_device
            if new is None:
                new = self._as_floats(plain.detach(), device)
            elif new.remote_device != device:
                new = new.copied(device)
        if isinstance(new, WrappedWeight):
            if (type(new), Layout.of(new), new.device) == (
                type(self),
                Layout.of(self),
                self.device,
            ):
                return vars(self).update(new.fields())
            new.was_trainable = self.was_trainable
        torch.utils.swap_tensors(self, standing_in(new, self))

    def _as_floats(self, values: Tensor, device: str) -> Tensor:
        """It was frozen only for being wrapped, so as floats it is trainable again."""
        with inference_mode(False):
            floats = RemoteTensor.from_torch(values, device)
        can_train = floats.is_floating_point() or floats.is_complex()
        return floats.requires_grad_(can_train and self.is_held_frozen())

    def is_held_frozen(self) -> bool:
        """Whether it is a parameter that would be trainable if it were not wrapped."""
        return self.was_trainable and isinstance(self, torch.nn.Parameter)

    def _set_trainable(self, trainable: bool) -> None:
        is_parameter = isinstance(self, torch.nn.Parameter)
        if not trainable:
            self.was_trainable &= not is_parameter
        elif is_parameter:
            floats = self._as_floats(self.to_torch(), self.remote_device)
            torch.utils.swap_tensors(self, standing_in(floats.requires_grad_(), self))
        else:
            raise RuntimeError(
                f"a {type(self).__name__} is frozen, and cannot require a gradient: pass "
                "requires_grad=False, or train `weight.to_torch()`"
            )

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        raise RuntimeError(f"a {type(self).__name__} has no storage to set: assign to `.data`")

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        settings = tuple(getattr(self, name) for name in self.SETTINGS)
        return list(self.PARTS), (*Layout.of(self)[2:], settings)

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], context: Any, shape: Any, strides: Any
    ) -> "WrappedWeight":
        # Its parts are RemoteTensors, and may be the only ones in a graph.
        torch_internals.admit_to_compiled_graphs(RemoteTensor)
        offset, dtype, settings = context
        return cls.make(
            Layout(tuple(shape), tuple(strides), offset, dtype),
            parts[cls.PARTS[0]].device,
            **parts,
            **dict(zip(cls.SETTINGS, settings, strict=True)),
        )

    def _stable_hash_for_caching(self) -> str:
        """torch.compile's cache asks for this: all that a compiled graph may depend on."""
        parts = [getattr(self, part) for part in self.PARTS]
        described = [
            part._stable_hash_for_caching() if isinstance(part, WrappedWeight) else Layout.of(part)
            for part in parts
        ]
        return repr(
            (type(self), Layout.of(self), self.device, self.__tensor_flatten__(), described)
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        facts = {"shape": tuple(self.shape), "dtype": self.dtype}
        facts |= {name: getattr(self, name) for name in self.SETTINGS}
        if all(isinstance(getattr(self, part), RemoteTensor) for part in self.PARTS):
            facts["remote_device"] = self.remote_device
        listed = ", ".join(f"{name}={value!r}" for name, value in facts.items())
        return f"{type(self).__name__}({listed})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickles as its values, so the file opens without remotetensor."""
        values = self.to_torch().requires_grad_(self.is_held_frozen())
        return standing_in(values, self).__reduce_ex__(protocol)

    def __copy__(self) -> "WrappedWeight":
        twin = self.twin()
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[Any, Any]) -> "WrappedWeight":
        twin = memo[id(self)] = self.copied()
        standing_in(twin, self)
        vars(twin).update(copy.deepcopy(_own_attributes(self), memo))
        return twin


class WeightView(WrappedWeight):
    """Any view of a wrapped weight. Unlike a view of its values, it passes writes on."""

    PARTS = ("source",)
    source: WrappedWeight

    def _read_both(self) -> tuple[Tensor, Tensor]:
        whole, part = Layout.of(self.source), Layout.of(self)
        values = self.source.read_values()
        if values.stride() != whole.strides:
            values = values.new_empty_strided(whole.shape, whole.strides).copy_(values)
        offset = part.offset - whole.offset * whole.dtype.itemsize // part.dtype.itemsize
        memory = values
        if part.dtype != whole.dtype:
            spare = values.nbytes % part.dtype.itemsize // whole.dtype.itemsize
            memory = values.as_strided((values.numel() - spare,), (1,)).view(part.dtype)
        return values, memory.as_strided(part.shape, part.strides, offset)

    def read_values(self) -> Tensor:
        return self._read_both()[1]

    def write_values(self, values: Tensor) -> None:
        whole, part = self._read_both()
        part.copy_(values)
        self.source.write_values(whole)

    def viewed(self, layout: Layout) -> WrappedWeight:
        return self.source.viewed(layout)

    def whole(self) -> WrappedWeight:
        return self.source

    def fallback_reason(self) -> str:
        return self.source.fallback_reason()


def _own_attributes(tensor: Tensor) -> dict[str, Any]:
    """Those that its users gave it."""
    ours = tensor.fields() if isinstance(tensor, WrappedWeight) else ()
    skipped = {*ours, PARAMETER_FLAG, "was_trainable", "last_state_entry"}
    return {name: value for name, value in vars(tensor).items() if name not in skipped}


def standing_in(new: Tensor, old: Tensor) -> Tensor:
    """Gives a tensor that nobody else holds the attributes of `old`, and makes it a Parameter if
    that is one."""
    if isinstance(old, torch.nn.Parameter):
        if type(new) is Tensor:
            new.__class__ = torch.nn.Parameter
        elif type(new) is not torch.nn.Parameter:
            setattr(new, PARAMETER_FLAG, True)
    vars(new).update(_own_attributes(old))
    return new
