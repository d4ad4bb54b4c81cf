"""Quantizes a model's weights one at a time, each with the moments of its inputs."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from operator import attrgetter

import torch
from torch import nn

from remotetensor.backend import host
from remotetensor.model.calibration import moments
from remotetensor.model.calibration.examples import Example
from remotetensor.model.calibration.recorder import Layer
from remotetensor.model.destination import Destination
from remotetensor.model.heap import Trimmer
from remotetensor.model.offloading import streamer_of
from remotetensor.model.parameters import ties_in
from remotetensor.model.progress import Progress
from remotetensor.model.sharding.calibrating import for_shard
from remotetensor.model.sharding.shards import Sharded
from remotetensor.model.transaction import Transaction
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.offloaded.offloaded_weight import OffloadedWeight
from remotetensor.weights.offloaded.streamer import Streamer
from remotetensor.weights.quantized.quantized_weight import quantize

# With their scales. It is only to tell beforehand whether a model will fit.
_BYTES_PER_WEIGHT = {"int8": 8.5 / 8, "int4": 5 / 8}
_LEAST_FOR_MOMENTS = 256 << 20


def quantize_layers(
    transaction: Transaction,
    layers: Mapping[str, Layer],
    examples: Sequence[Example] | None,
    destination: Destination,
    sharded: Sharded,
    unsharded: nn.Module | None,
) -> dict[str, WrappedWeight]:
    """By name, on the host or in a file. The model does not change, so passes see its floats.

    They run on its `unsharded` copy. A sharded model without one has no pass.
    """
    if not layers:  # A ScriptModule has none, and a pass could change its state.
        return {}
    # The largest floats are read while there is least else in memory.
    layers = dict(sorted(layers.items(), key=lambda item: -item[1].weight.numel()))
    streamer = _streamer_for_excess(transaction, layers, destination)
    done, total = 0, sum(layer.weight.numel() for layer in layers.values())
    quantized: dict[str, WrappedWeight] = {}
    trimmer = Trimmer()
    with contextlib.closing(Progress()) as progress, torch.no_grad():
        if unsharded is not None:
            whole = {
                name: x._replace(weight=attrgetter(name)(unsharded)) for name, x in layers.items()
            }
            each = _moments(transaction.on(unsharded), whole, examples, destination, progress)
        elif sharded:
            each = ((name, None) for name in layers)
        else:
            each = _moments(transaction, layers, examples, destination, progress)
        for name, known in each:
            if name in sharded:
                known = for_shard(known, sharded[name], layers[name].transposed)
            progress.show("Quantizing", done / total)
            quantized[name] = _quantized(name, layers[name], known, streamer)
            done += layers[name].weight.numel()
            trimmer.note_read(layers[name].weight)
    return quantized


def _quantized(
    name: str, layer: Layer, known: moments.Known, streamer: Streamer | None
) -> WrappedWeight:
    weight, format, transposed, _ = layer
    new = quantize(weight, format, host(), transposed=transposed, moments=known, label=name)
    return OffloadedWeight.of(new, streamer) if streamer else new


def _moments(
    transaction: Transaction,
    layers: Mapping[str, Layer],
    examples: Sequence[Example] | None,
    destination: Destination,
    progress: Progress,
) -> moments.Moments:
    on_progress = functools.partial(progress.show, "Calibrating")
    if examples is not None:
        # A byte for each weight is about what the quantized model takes, and means a few passes.
        budget = max(sum(layer.weight.numel() for layer in layers.values()), _LEAST_FOR_MOMENTS)
        budget = min(budget, _room_on_host(destination))
        return moments.from_examples(transaction, layers, examples, budget, on_progress)
    if any(layer.format == "int4" for layer in layers.values()):
        return moments.from_made_up_tokens(transaction, layers, on_progress)
    return ((name, None) for name in layers)


def _room_on_host(destination: Destination) -> int:
    room = host().free_memory() // 2
    return min(room, destination.max_memory or room) if destination.device.is_host else room


def _streamer_for_excess(
    transaction: Transaction, layers: Mapping[str, Layer], destination: Destination
) -> Streamer | None:
    """If the weights will stream from a file, each goes there as soon as it is made.

    `arrange_weights` then reads in those that stay.
    """
    size = sum(x.weight.numel() * _BYTES_PER_WEIGHT[x.format] for x in layers.values())
    budget = destination.max_memory or destination.device.free_memory()
    if size <= budget or not (destination.device.is_host or destination.folder):
        return None
    earlier, streamer = streamer_of(transaction.model), Streamer(host(), None, destination.folder)
    streamer.names = earlier.names if earlier else frozenset(ties_in(transaction.model))
    return streamer
