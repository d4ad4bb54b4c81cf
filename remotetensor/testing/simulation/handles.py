"""Streams, events and generators. Work is done when its call returns, so nothing ever waits."""

import itertools
import time
from typing import Any

import torch

from remotetensor.testing.simulation.accelerator import entered, in_force

_stream_ids = itertools.count(1)


def _checked_state(state: Any) -> Any:
    """`map_location` moves a checkpoint's generator states too, and no generator takes those."""
    if isinstance(state, torch.Tensor) and entered and in_force().place_of(state) is not None:
        raise TypeError(
            f"RNG state must be a torch.ByteTensor, on the host: this one is on {state.device}"
        )
    return state


class HostGenerator(torch.Generator):
    def set_state(self, new_state: torch.Tensor) -> Any:
        return super().set_state(_checked_state(new_state))


class Generator(HostGenerator):
    """One of the host's, which names the device, and flips the bits of `mask` in each seed."""

    _device: torch.device

    def __new__(cls, device: torch.device, mask: int) -> "Generator":
        generator = super().__new__(cls)
        generator._device = device
        return generator

    def __init__(self, device: torch.device, mask: int) -> None:
        self._mask = mask
        self.manual_seed(super().initial_seed())

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def manual_seed(self, seed: int) -> Any:
        super().manual_seed(seed)  # It checks the seed, and makes it unsigned.
        return super().manual_seed(super().initial_seed() ^ self._mask)

    def initial_seed(self) -> int:
        return super().initial_seed() ^ self._mask

    def seed(self) -> int:
        super().seed()
        return self.initial_seed()

    def clone_state(self) -> "Generator":
        clone = Generator(self.device, self._mask)
        clone.set_state(self.get_state())
        return clone

    def __reduce__(self) -> Any:
        return Generator, (self.device, self._mask), self.get_state()

    def __setstate__(self, state: Any) -> None:
        self.set_state(state)


class Stream(torch.Stream):
    # Torch's own are read-only.
    device: Any = None
    device_index: Any = None
    stream_id: Any = None

    def __new__(cls, *_: Any, **__: Any) -> "Stream":
        return super().__new__(cls, device="cpu")

    def __init__(self, device: Any = None, priority: int = 0, **known: int) -> None:
        devices = in_force()
        self.device_index = devices.index_of(known.get("device_index", device))
        self.device, self.priority = devices.device(self.device_index), priority
        self.stream_id = known["stream_id"] if "stream_id" in known else next(_stream_ids)
        setattr(self, f"{devices.kind}_stream", self.stream_id)
        self._outer: list[tuple[Stream, Stream]] = []

    @staticmethod
    def current(device: Any = None) -> "Stream":
        devices = in_force()
        index = devices.index_of(device)
        return Stream(device_index=index, stream_id=devices.selection.streams.get(index, 0))

    def make_current(self) -> None:
        devices = in_force()
        devices.select(self.device_index)
        devices.selection.streams[self.device_index] = self.stream_id

    def __enter__(self) -> "Stream":
        self._outer.append((Stream.current(self.device_index), Stream.current()))
        self.make_current()
        return self

    def __exit__(self, *_: object) -> None:
        for stream in self._outer.pop():
            stream.make_current()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and repr(self) == repr(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"<simulated Stream device={self.device} stream_id={self.stream_id}>"

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def synchronize(self) -> None:
        pass

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass


class Event(torch.Event):
    """It reads the host's clock."""

    device: Any = None

    def __new__(cls, *_: Any, **__: Any) -> "Event":
        return super().__new__(cls, device="cpu")

    def __init__(self, enable_timing: bool = False, *_: bool, **__: bool) -> None:
        self._is_timed = enable_timing
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        self.device, self._seconds = (stream or Stream.current()).device, time.perf_counter()

    def elapsed_time(self, end_event: Any) -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return float(end_event._seconds - self._seconds) * 1000

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def wait(self, stream: Any = None) -> None:
        pass


def _standing_in(real: type, make: Any, by_default: bool, other: type | None = None) -> type:
    """A class for torch's namespace that is `real` to `isinstance`, and to other devices."""

    class Meta(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            device = args[0] if args else kwargs.get("device")
            if entered and (by_default if device is None else in_force().is_named(device)):
                return make(device, *args[1:], **{k: v for k, v in kwargs.items() if k != "device"})
            return (other if other and entered else real)(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return cls.__subclasscheck__(type(value))

        def __subclasscheck__(cls, other: type) -> bool:
            return (real if cls is stand_in else cls) in other.__mro__

    stand_in: type = Meta(real.__name__, (real,), {"__module__": "torch"})
    return stand_in


def _set_rng_state(new_state: torch.Tensor) -> None:
    torch.default_generator.set_state(_checked_state(new_state))


STAND_INS = {
    **dict.fromkeys(["torch.set_rng_state", "torch.random.set_rng_state"], _set_rng_state),
    "torch.Generator": _standing_in(
        torch.Generator,
        lambda x: Generator(torch.device(x), in_force().seed_mask),
        False,
        HostGenerator,
    ),
    "torch.Stream": _standing_in(torch.Stream, Stream, True),
    "torch.Event": _standing_in(torch.Event, lambda _, **options: Event(**options), True),
}
