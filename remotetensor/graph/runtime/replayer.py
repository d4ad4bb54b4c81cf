"""Decides whether a plan runs step by step, is captured by its device, or is replayed."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from remotetensor import profiler
from remotetensor._torch.lookup import MissingInTorch
from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.profiling import torch_is_profiling
from remotetensor.backend import Device, GraphPool, graph_pool, native
from remotetensor.core import storage
from remotetensor.graph.ir.dag import Dag
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.ir.operations import BOOKKEEPING
from remotetensor.graph.runtime import capturable
from remotetensor.graph.runtime.device_graph import (
    DeviceGraph,
    NotReplayable,
    Run,
    Sources,
    bytes_to_copy,
)
from remotetensor.graph.runtime.rough_agreement import agree

# Estimates. A replay and its copies cost the host about as much as this many steps.
_OVERHEAD_STEPS = 4
# In the microseconds that one launch takes, a GPU copies at least so many bytes.
_BYTES_PER_STEP = 1 << 20
# So many replays make up for a capture, with its warm-up and its check.
_REPAYING = 16

_REMEMBERED_CALLS = 64

_NOT_REPEATED = "its sizes, and the addresses of its weights and caches, have not repeated"


class Replayer:
    def __init__(
        self,
        dag: Dag,
        device: Device,
        pool: GraphPool,
        copied: Sequence[int],
        in_place: Sequence[int],
        written: Sequence[int],
    ) -> None:
        """The lists are of the sources' positions. Those that are written stay in place."""
        steps = sum(node.op not in BOOKKEEPING and node.op != "laid_out" for node in dag.nodes)
        refusal = capturable.why_not_as_written(dag)
        self._has_effects = any(node.effect is not Effect.NONE for node in dag.nodes)
        self._device, self._pool = device, pool
        self._copied, self._in_place, self._written = copied, in_place, written
        self._key_of = native.ReplayKey(device.name, list(copied), list(in_place), list(written))
        self._worth_copying = (steps - _OVERHEAD_STEPS) * _BYTES_PER_STEP
        self.refusal = refusal or (None if steps > _OVERHEAD_STEPS else "it has too few steps")
        """Why it is never replayed."""
        self._graphs = pool.new_table(self)
        self._sightings: dict[Hashable, int] = {}
        self._declined: dict[Hashable, str] = {}
        self._debt = self.replays = 0
        self._latest_reason: str | None = None

    @property
    def reason(self) -> str | None:
        """Why its last call was not a replay, if it was not."""
        return self.refusal or self._latest_reason

    def __str__(self) -> str:
        counted = f"replayed as one launch {self.replays} times"
        return f"{counted}; not in its last call: {self.reason}" if self.reason else counted

    def __call__(self, run: Run, sources: Sources) -> list[Any]:
        try:
            return self._serve(run, sources)
        except torch.OutOfMemoryError:
            if not self._pool.give_back() or self._has_effects:
                raise
        return run(sources)

    def _serve(self, run: Run, sources: Sources) -> list[Any]:
        pool = self._pool
        # A profile and `strict` must see each step.
        if not pool.admit_caller() or self.refusal or profiler.is_listening():
            return run(sources)
        layouts = self._key_of(sources)
        if isinstance(layouts, str):
            self._latest_reason = layouts
            return run(sources)
        try:
            key = layouts, pool.settings()
        except MissingInTorch as error:
            self.refusal = str(error)
            return run(sources)
        if key in self._graphs:
            results = pool.take_turn(self._replay, key, sources)
            if results is not None:
                return results
        self._latest_reason = self._declined.get(key) or self._why_not_due(key)
        if self._latest_reason:
            return run(sources)
        with disable_torch_function():
            return pool.take_turn(self._capture_and_run, key, run, sources)

    def _replay(self, key: Hashable, sources: Sources) -> list[Any] | None:
        if (graph := self._graphs.get(key)) is None:  # Another thread has emptied the pool.
            return None
        self._debt, self._latest_reason = max(self._debt - 1, 0), None
        self.replays += 1
        with disable_torch_function():
            results: list[Any] = graph(sources)
        return results

    def _why_not_due(self, key: Hashable) -> str | None:
        """Each capture that has not paid makes the next wait for one more call."""
        count = self._sightings.pop(key, 0) + 1
        if count < 2 + self._debt // _REPAYING:
            reason = _NOT_REPEATED
        elif torch_is_profiling():
            reason = "torch's profiler was on before it could be captured"
        elif self._pool.has_other_callers():
            reason = "other threads are using the device, and a capture could disturb them"
        else:
            return None
        _remember(self._sightings, key, count)
        return reason

    def _capture_and_run(self, key: Hashable, run: Run, sources: Sources) -> list[Any]:
        """The call itself is an ordinary run, against which a first replay is checked."""
        self._debt += _REPAYING
        self._pool.drop_abandoned()
        trial, lacks_memory = None, False
        try:
            trial = self._try(key, run, sources)
        except Exception as error:
            self._note_failure(key, error)
            lacks_memory = isinstance(error, torch.OutOfMemoryError)
        if lacks_memory:  # Only now are the tensors in the error's frames free.
            self._pool.empty()
        results = run(sources)
        try:
            if trial and not trial.agrees_with(results):
                raise NotReplayable("its replay did not give the ordinary run's result")
            if trial:
                self._graphs[key] = trial.graph
        except Exception as error:
            self._note_failure(key, error)
        del trial
        self._keep_within_limits(key)
        return results

    def _try(self, key: Hashable, run: Run, sources: Sources) -> "_Trial | None":
        """It leaves the written sources as they were."""
        trial = _Trial([sources[at] for at in self._written])
        try:
            # This also warms up the calling thread's libraries, which a capture cannot start.
            with capturable.inspecting(self._device.torch_device):
                results = run(sources)
            size = bytes_to_copy(sources, self._copied, results)
            del results
            if size > self._worth_copying:
                self._decline(key, "copying its inputs and results would take longer than it saves")
                return None
            trial.undo_writes()
            graph = DeviceGraph(self._pool, run, sources, self._copied, self._in_place)
            trial.replay(graph, sources)
        finally:
            trial.undo_writes()
        return trial

    def _note_failure(self, key: Hashable, error: Exception) -> None:
        first_line = str(error).strip().partition("\n")[0]
        if isinstance(error, torch.OutOfMemoryError):
            self._decline(key, "there was not enough memory to capture it")
        elif isinstance(error, NotReplayable):
            self.refusal = first_line
        else:
            self.refusal = f"capturing it failed: {first_line}"

    def _decline(self, key: Hashable, reason: str) -> None:
        self._latest_reason = reason
        _remember(self._declined, key, reason)

    def _keep_within_limits(self, key: Hashable) -> None:
        """Memory that graphs share can only be given back whole. Those in use are captured anew."""
        pool = self._pool
        is_large = pool.size > pool.limit()
        if is_large and pool.count() == 1 and key in self._graphs:
            self._decline(key, "it needs more memory than is set aside for replays")
        is_idle = pool.size and not pool.count()
        if is_idle or is_large or pool.count() > graph_pool.MOST_GRAPHS:
            pool.empty()


class _Trial:
    """A first replay, whose writes are undone."""

    graph: DeviceGraph

    def __init__(self, written: list[Tensor]) -> None:
        # Through aliases, so that no version counter moves.
        self._written = [storage.view_like(x, x.untyped_storage()) for x in written]
        self._before = [x.clone() for x in self._written]
        self.undo_writes()  # If that cannot be done, it raises before anything is written.

    def undo_writes(self) -> None:
        for now, before in zip(self._written, self._before, strict=True):
            now.copy_(before)

    def replay(self, graph: DeviceGraph, sources: Sources) -> None:
        self.graph, self._results, self._changes = graph, graph(sources), self._changes_so_far()

    def agrees_with(self, results: list[Any]) -> bool:
        return agree([self._results, self._changes], [results, self._changes_so_far()])

    def _changes_so_far(self) -> list[Tensor]:
        """How far each has moved: one token would be lost in a comparison of whole caches."""
        distances = (
            (now - before if now.is_floating_point() else now != before).float().nan_to_num(0, 0, 0)
            for now, before in zip(self._written, self._before, strict=True)
        )
        return [x.norm() for x in distances]


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    table[key] = value
    for oldest in list(table)[:-_REMEMBERED_CALLS]:
        table.pop(oldest, None)
