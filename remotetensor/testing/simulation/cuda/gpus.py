"""The simulated GPUs: which storage is on which, and how results follow their operands."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from remotetensor._torch.devices import OperatorMode, no_torch_function, storage_of, storages_of
from remotetensor.dispatch.call_info import CallInfo, tensors_in
from remotetensor.dispatch.fallback.mapped import GIVING_LENGTHS
from remotetensor.testing.simulation import handles
from remotetensor.testing.simulation.accelerator import HOST, Accelerator, Place, entered
from remotetensor.testing.simulation.cuda import operators
from remotetensor.testing.simulation.cuda.memory import Block, Memory

_BLOCK = "rt_block"


class _Scope(threading.local):
    """What the operators that now run on this thread are part of."""

    place: Place = None
    """For a tensor that is made from no other."""
    is_named = False
    """Whether the call named that place, so that all its results go there."""
    in_backward = False
    """Then no call tells the place, and it is that of the operator before."""


class _Tracker(OperatorMode):
    """Marks each operator's results, and so also what autograd saves and computes."""

    def __init__(self, gpus: "Gpus") -> None:
        super().__init__()
        self._gpus = gpus

    def run_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = CallInfo[Tensor](operator, args, kwargs)
        gpus, scope = self._gpus, self._gpus.scope
        places = [gpus.place_of(x) for x in call.operands]
        place = next((at for at in places if at is not None), None)
        is_literal = call.name == "lift_fresh"
        if scope.is_named or is_literal or not places:
            place = scope.place
        elif scope.in_backward:
            scope.place = place
        if place is None:
            return call.run()
        if is_literal:  # It may lie in a NumPy array.
            call = CallInfo(Tensor.clone, call.args, None)
        gpus.initialize()
        memory = gpus.memories[place]
        memory.require(operators.bytes_if_large(call, memory.free))
        older = {storage for x in call.operands for storage in storages_of(x)}
        result = operators.run_on_gpu(call, gpus.generators[place])
        if call.name.startswith("foreach_") and isinstance(result, list | tuple):
            owners = next(x for x in call.args if isinstance(x, list | tuple))
            for owner, tensor in zip(owners, result, strict=False):
                gpus.mark(gpus.place_of(owner), tensor, older)
        else:
            for tensor in tensors_in(result):
                gpus.mark(place, tensor, older)
        return result


class Gpus(Accelerator):
    sees_subclasses = True
    seed_mask = 0x9E3779B9  # Any of the low 32 bits would do. Like real ones, all GPUs draw alike.

    def __init__(self, count: int, capacity: int) -> None:
        super().__init__("cuda", count)
        self.memories = [Memory(index, capacity) for index in range(count)]
        self._devices = [torch.device(self.kind, index) for index in range(count)]
        self.generators = tuple(handles.Generator(x, self.seed_mask) for x in self._devices)
        for generator in self.generators:
            generator.manual_seed(torch.initial_seed())
        self.scope, self._tracker = _Scope(), _Tracker(self)
        self._process: int | None = None

    def device(self, index: int | None) -> torch.device:
        if index is None:
            return torch.device(self.kind)
        return self._devices[index] if index < self.count else torch.device(self.kind, index)

    def no_such_device(self, number: str) -> Exception:
        return torch.AcceleratorError(
            f"CUDA error: invalid device ordinal. There is no cuda:{number}, since simulate_cuda "
            f"has devices={self.count}"
        )

    def is_in_bad_fork(self) -> bool:
        return self._process not in (None, os.getpid())

    def initialize(self) -> None:
        if self.is_in_bad_fork():
            raise RuntimeError(
                "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
                "you must use the 'spawn' start method"
            )
        self._process = os.getpid()

    # Marks

    def _place_of_storage(self, storage: UntypedStorage | None) -> Place:
        """What an earlier simulation left behind is the host's."""
        block: Block | None = getattr(storage, _BLOCK, None)
        return block.memory.index if block and block.memory in self.memories else None

    def place_of(self, tensor: Tensor) -> Place:
        return self._place_of_storage(storage_of(tensor))

    def mark(self, place: Place, tensor: Tensor, older: Any = ()) -> None:
        """Puts its storages in a place, apart from `older` ones. One that has grown pays again."""
        is_hollow = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        for storage in storages_of(tensor):
            size = 0 if is_hollow else storage.nbytes()
            if self._place_of_storage(storage) is not None:
                if (block := getattr(storage, _BLOCK)).size != size:
                    setattr(storage, _BLOCK, Block(block.memory, size))
            elif place is not None and storage not in older:
                setattr(storage, _BLOCK, Block(self.memories[place], size))

    # Calls

    @contextlib.contextmanager
    def placing(self, place: Place, is_named: bool = False, in_backward: bool = False) -> Any:
        """The tracker is on only where it is needed: it would keep our kernels from running."""
        scope = self.scope
        before = scope.place, scope.is_named, scope.in_backward
        scope.place, scope.is_named, scope.in_backward = place, is_named, in_backward
        is_needed = (place is not None or in_backward) and not self._tracker.is_pushed()
        try:
            with self._tracker.pushed() if is_needed else contextlib.nullcontext():
                yield
        finally:
            scope.place, scope.is_named, scope.in_backward = before

    def run(self, call: CallInfo[Tensor], places: Sequence[Place]) -> Any:
        place = next((at for at in places if at is not None), None)
        with self.placing(place):
            result = call.run()
        if place is not None and call.name in GIVING_LENGTHS:
            vars(result[1].untyped_storage()).pop(_BLOCK, None)
        if call.function is Tensor.copy_ and len(set(places)) == 2:
            self._send_gradients(result, places)
        return result

    def run_at(self, place: Place, call: CallInfo[Tensor]) -> Any:
        kwargs = call.kwargs if place is None else call.kwargs | {"device": HOST}
        with self.placing(place, is_named=True):
            result = call.function(*call.args, **kwargs)
        if not isinstance(result, Tensor) or result.is_meta:
            return result
        if self.place_of(result) == place:  # Otherwise it is an operand, as from `as_tensor`.
            if len(call.operands) == 1 and result is not call.operands[0]:
                self._send_gradients(result, [self.place_of(call.operands[0])])
            return result
        if result.is_leaf and not any(result is x for x in call.operands):
            return self.copy_to(place, result.detach()).requires_grad_(result.requires_grad)
        return self.copy_to(place, result)

    def copy_to(self, place: Place, tensor: Tensor, **conversion: Any) -> Tensor:
        with self.placing(place, is_named=True):
            result = tensor.to(HOST, copy=True, **conversion)
        self._send_gradients(result, [self.place_of(tensor)])
        return result

    def _send_gradients(self, result: Tensor, places: Sequence[Place]) -> None:
        """Autograd takes a move for a copy on the host, and would leave its gradient in place."""

        def send(gradients: Sequence[Tensor | None], _: object) -> Any:
            if self not in entered:
                return None
            with no_torch_function():
                pairs = zip(gradients, places, strict=True)
                return tuple(x if x is None else self.moved(at, x) for x, at in pairs)

        node = result.grad_fn if result.requires_grad else None
        if node and len(node.next_functions) == len(places):
            node.register_hook(send)

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        with self.placing(None, in_backward=self._process is not None):
            yield

    def users_backward(self, place: Place) -> None:
        self.scope.place = place  # For the zeros that stand in for missing gradients.

    # Memory

    def allocate(self, index: int, size: int) -> UntypedStorage:
        self.initialize()
        block = Block(self.memories[index], size)
        setattr(storage := UntypedStorage(size), _BLOCK, block)
        return storage

    def saved_location(self, storage: UntypedStorage) -> str | None:
        place = self._place_of_storage(storage)
        return None if place is None else str(self.device(place))

    def memory_stats(self, index: int) -> dict[str, Any]:
        return self.memories[index].stats()

    def memory_info(self, index: int) -> tuple[int, int]:
        memory = self.memories[index]
        return memory.capacity - memory.reserved.current, memory.capacity

    def reset_peak(self, index: int) -> None:
        self.memories[index].reset_peak()

    def reset_totals(self, index: int) -> None:
        self.memories[index].reset_totals()

    def empty_cache(self) -> None:
        for memory in self.memories:
            memory.empty_cache()
