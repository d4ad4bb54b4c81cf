"""A device that answers as a GPU does, on the host's memory, and that captures as CUDA does.

A capture runs nothing, and keeps addresses and numbers but no tensor that it did not make. What it
made is overwritten after each turn, as other graphs would do.
"""

import contextlib
import functools
import weakref
from typing import NamedTuple

import torch

import remotetensor as rt
from remotetensor import backend
from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.operators import observing
from remotetensor._torch.tensors import tree_map_only
from remotetensor.backend import registry
from remotetensor.backend.cuda import Cuda
from remotetensor.core import storage
from remotetensor.dispatch.call_info import CallInfo, tensors_in

_WAITING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_LAUNCHING_NOTHING = ("set", "unsafe_view", "empty", "empty_like", "empty_strided", "new_empty")


class _Address:
    def __init__(self, tensor):
        self._memory = weakref.ref(tensor.untyped_storage())
        self._layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        assert self._memory() is not None, "a replay reads memory that was freed"
        return storage.view_of(self._memory(), *self._layout)


class _Launch(NamedTuple):
    operator: object
    arguments: object
    results: list


class _Graph:
    def __init__(self, pool):
        self._pool, self._launches, self.memory = pool, [], []

    def record(self, operator, args, kwargs):
        call = CallInfo(operator, args, kwargs)
        if any(tag in operator.tags for tag in _WAITING) and call.name != "index":
            raise RuntimeError("operation not permitted when stream is capturing")
        if call.viewed is not None or call.name in _LAUNCHING_NOTHING:
            result = call.run()
            self.memory += [x.untyped_storage() for x in call.fresh(result)]
            return result
        fresh = []
        if call.written:
            result = call.written[0]
        else:  # Only for the layouts.
            blank = functools.partial(_blank, 1 if "div" in call.name else 0)
            blank_args, blank_kwargs = tree_map_only(torch.Tensor, blank, (args, kwargs))
            fresh = tensors_in(result := operator(*blank_args, **blank_kwargs))
        self.memory += [_spoilt(x.untyped_storage()) for x in fresh]
        arguments = tree_map_only(torch.Tensor, _Address, (args, kwargs))
        self._launches.append(_Launch(operator, arguments, list(map(_Address, fresh))))
        return result

    def replay(self):
        self._pool.launches += 1
        for operator, arguments, results in self._launches:
            args, kwargs = tree_map_only(_Address, _Address.tensor, arguments)
            for address, value in zip(results, tensors_in(operator(*args, **kwargs)), strict=False):
                address.tensor().copy_(value)


def _blank(value, like):
    return torch.full_like(like, value)


def _spoilt(memory):
    return memory.fill_(0x7F)


class Pool(backend.GraphPool):
    capturing = False

    def __init__(self):
        super().__init__()
        self.most_bytes = 1 << 30
        self.captures = self.launches = self.releases = self.setting = 0
        self.failure = None
        """What the end of a capture raises."""
        self._graphs = weakref.WeakKeyDictionary()

    @staticmethod
    def is_capturing():
        return Pool.capturing

    def limit(self):
        return self.most_bytes

    def settings(self):
        return self.setting

    def capture(self, run):
        graph = _Graph(self)
        self.captures += 1
        # Our kernels would go unrecorded, so torch takes their steps.
        with capturing(), _supporting(""), observing(graph.record, opens_composites=True):
            result = run()
        if self.failure:
            raise self.failure
        self.size += sum(memory.nbytes() for memory in graph.memory)
        self._graphs[launch := functools.partial(graph.replay)] = graph
        return launch, result

    def in_order(self, work):
        try:
            return work()
        finally:
            with disable_torch_function():
                for memory in (x for graph in self._graphs.values() for x in graph.memory):
                    _spoilt(memory)

    def wait(self):
        pass

    def release(self):
        self.releases += 1

    def live_graphs(self):
        return len(self._graphs)


@contextlib.contextmanager
def capturing():
    Pool.capturing = True
    try:
        yield
    finally:
        Pool.capturing = False


@contextlib.contextmanager
def _supporting(kind):
    backend.native.use_stand_in(kind)
    try:
        yield
    finally:
        backend.native.use_stand_in(Cuda.kind)


class StandIn(backend.Device):
    kind = "standin"
    is_discrete = True
    graph_passes = Cuda.graph_passes
    torch_device = torch.device("cpu")
    graph_pool = None

    @classmethod
    def is_capturing(cls):
        return Pool.capturing

    def empty_cache(self):
        self.graph_pool.give_back()


@contextlib.contextmanager
def in_use():
    """Meanwhile every tensor of the host's is on it. Quantize beforehand."""
    backend.register(StandIn)
    backend.native.use_stand_in(Cuda.kind)
    try:
        device = backend.get_device(StandIn.kind)
        device.graph_pool = Pool()
        yield device
    finally:
        backend.native.remove_stand_in()
        del registry._kinds[StandIn.kind], registry._devices["standin:0"]


class Counts(NamedTuple):
    ours: int
    """Launches of our kernels."""
    torchs: int
    """Steps that torch takes."""


def count_steps(function, *args, **kwargs):
    with rt.profile() as profile:
        function(*args, **kwargs)
    return Counts(sum(profile.native.values()), sum(profile.fallback.values()))
