"""Kernels that give torch's results only by taking the same steps as torch's.

The order of ties and the use of random numbers depend on torch's version and on the C++ library
that it was built with. So each such kernel is compared with this torch before it gets any call.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from remotetensor import profiler
from remotetensor._torch.generators import ADDRESS_ATTRIBUTE
from remotetensor._torch.lookup import MissingInTorch
from remotetensor._torch.modes import is_watched
from remotetensor.backend import native
from remotetensor.core.tensor import RemoteTensor, as_remote
from remotetensor.dispatch.autograd.dropout import draw_and_drop

_SEED = 20_011


def _scattered() -> Tensor:
    """Few different values, in no order. The first 400 rise and then fall."""
    # That shape makes a quicksort give way to heapsort.
    hill = [min(i, 400 - i) // 2 for i in range(400)]
    values = hill + [i * i % 23 * 5 for i in range(400)]
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _generator() -> torch.Generator:
    return torch.Generator("cpu").manual_seed(_SEED)


def _sort(x: Tensor) -> list[Tensor]:
    return [torch.sort(x[:400])[1], torch.sort(x, descending=True)[1]]


def _argsort(x: Tensor) -> list[Tensor]:
    return [torch.argsort(x[:400]), torch.argsort(x, descending=True)]


def _topk(x: Tensor) -> list[Tensor]:
    # The first two are on either side of torch's choice between its algorithms.
    calls = [(12, True, True), (13, True, True), (200, False, True), (200, True, False)]
    return [torch.topk(x, k, 0, largest, ordered)[1] for k, largest, ordered in calls]


def _multinomial(x: Tensor) -> list[Tensor]:
    generator = _generator()
    drawn = [torch.multinomial(x, count, generator=generator) for count in (1, 10, 1)]
    return [*drawn, generator.get_state()]


def _dropout(x: Tensor) -> list[Tensor]:
    """`F.dropout` takes no generator, and the default one is the user's."""
    generator = _generator()
    if isinstance(x, RemoteTensor):
        kept = draw_and_drop(x, 0.25, generator)[1]
    else:
        kept = torch.empty_like(x).bernoulli_(0.75, generator=generator).bool()
    return [kept, generator.get_state()]


_PROBES: dict[str, Callable[[Tensor], list[Tensor]]] = {
    "sort": _sort,
    "argsort": _argsort,
    "topk": _topk,
    "multinomial": _multinomial,
    "dropout_forward": _dropout,
    "attention_forward": _dropout,
}


withdrawn: set[str] = set()
"""The operations that are left to this torch."""


def _agrees_with_torch(op: str) -> bool:
    try:
        if is_watched():  # The importer's mode would answer for both sides.
            return False
        x = _scattered()
        with profiler.strict():
            ours = _PROBES[op](as_remote(x))
    except (profiler.FallbackError, MissingInTorch):
        return False
    return [y.tolist() for y in ours] == [y.tolist() for y in _PROBES[op](x)]


def withdraw_those_that_differ() -> None:
    if hasattr(sample := _generator(), ADDRESS_ATTRIBUTE):
        native.connect_to_generators(sample, _SEED, torch.default_generator, ADDRESS_ATTRIBUTE)
    for op in _PROBES:
        if not _agrees_with_torch(op):
            native.remove_routes_to(op)
            withdrawn.add(op)
