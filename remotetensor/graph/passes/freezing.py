"""The weights of a frozen graph, and what has been computed from them."""

import itertools
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from remotetensor._torch.modes import disable_torch_function
from remotetensor.backend import Device, device_of
from remotetensor.core import storage
from remotetensor.core.tensor import RemoteTensor, wrap
from remotetensor.graph.ir.aliases import memory_of
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import describe
from remotetensor.weights import WrappedWeight
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight


class FrozenConstants:
    """The graphs that must agree on the weights share one of these."""

    def __init__(
        self, device: Device, live: MutableMapping[int, torch.Tensor] | None = None
    ) -> None:
        """If `live`, the weights that are not to be frozen, holds them weakly, so does this."""
        self.device = device
        self._live = {} if live is None else live
        self._epoch = 0
        self.derived = weakref.WeakValueDictionary[bytes, torch.Tensor]()
        """Folded constants, by a digest of how they were computed."""
        self.views: dict[bytes, torch.Tensor] = {}
        """Likewise for views of quantized weights."""
        self._copies: dict[tuple[int, bool, bool], tuple[Callable[[], Any], torch.Tensor]] = {}

    def keep_live(self, written: list[torch.Tensor]) -> None:
        """What one graph writes, no graph freezes."""
        self._live.update((id(x), x) for x in written)
        count = len(self._copies)
        if written:
            self.retain(lambda weight: not self.is_live(weight))
        self._epoch += len(self._copies) < count

    def is_live(self, weight: torch.Tensor) -> bool:
        if id(weight) in self._live:
            return True
        with disable_torch_function():
            memory = memory_of(weight) if self._live else None
            return memory is not None and memory in map(memory_of, self._live.values())

    def stays_frozen(self) -> Callable[[], bool]:
        """A guard that no weight that is frozen now has since been found to be written."""
        epoch = self._epoch
        return lambda: self._epoch == epoch

    def retain(self, is_wanted: Callable[[torch.Tensor], bool]) -> None:
        held = [(key, x, x[0]()) for key, x in list(self._copies.items())]
        self._copies = {k: x for k, x, weight in held if weight is not None and is_wanted(weight)}

    def forget(self, weight_id: int) -> None:
        for whole, move in itertools.product((False, True), repeat=2):
            self._copies.pop((weight_id, whole, move), None)

    def of(self, weight: torch.Tensor, whole: bool, move: bool) -> torch.Tensor:
        """Its values when this was first asked. Without `move`, they stay on its own device."""
        key = (id(weight), whole, move)
        if key not in self._copies or self._copies[key][0]() is not weight:
            # A weak reference keeps `Module.to` from swapping a tensor, so it is not the default.
            is_weak = isinstance(self._live, weakref.WeakValueDictionary)
            held = weakref.ref(weight) if is_weak else lambda: weight
            with torch.inference_mode(False), torch.no_grad():
                self._copies[key] = (held, copy_of(weight, self.device if move else None, whole))
        return self._copies[key][1]


def copy_of(weight: torch.Tensor, device: Device | None, whole: bool) -> torch.Tensor:
    """With `whole`, it lies in a copy of the weight's storage as the weight lies in that."""
    if isinstance(weight, WrappedWeight):
        weight.catch_up()
    if isinstance(weight, QuantizedWeight):
        return weight.copied(device)
    if isinstance(weight, WrappedWeight):  # Offloaded, perhaps: a copy would defeat the purpose.
        return weight
    with disable_torch_function():
        if not storage.has_ordinary_memory(weight):
            return weight.detach().clone()
        if whole:
            alias = storage.view_like(weight, weight.untyped_storage())
            storage.relocate([alias], device or device_of(weight))
            return wrap(alias)
    return RemoteTensor.from_torch(weight, device)


def freeze(dag: Dag, source: Node, values: torch.Tensor) -> Node:
    """Replaces a weight, or a view of one, by what `FrozenConstants` has for it."""
    frozen = dag.add_constant(describe(values), values, source.name)
    frozen.is_constant = values is not source.value
    source.replace_by(frozen)
    return frozen


def copy_in_each_call(dag: Dag, constant: Node, whole: bool) -> None:
    """For one that is returned: the caller may write to a result, which must change no other."""
    if constant.tensor.ordinary and not whole:
        copied = dag.add(constant.info, torch.Tensor.clone, constant)
    else:
        copied = dag.add(constant.info, copy_of, constant, None, whole)
    dag.nodes.insert(0, dag.nodes.pop())
    constant.replace_by(copied)
