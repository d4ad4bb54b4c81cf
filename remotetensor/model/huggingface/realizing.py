"""Replaces a model's deferred tensors, one at a time, with weights that `accelerate` takes."""

import contextlib
import math
from pathlib import Path

import torch
from torch import Tensor, nn

from remotetensor._torch.distributed import is_dtensor, local_of, set_local
from remotetensor.core import views
from remotetensor.model import parameters
from remotetensor.model.huggingface import moved_blocks, runs
from remotetensor.model.huggingface.deferred import DeferredTensor, Node
from remotetensor.model.progress import Progress
from remotetensor.model.staging import Staging
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.identity import standing_in
from remotetensor.weights.offloaded.offloaded_weight import OffloadedWeight
from remotetensor.weights.offloaded.sources import InPieces
from remotetensor.weights.offloaded.streamer import Streamer

# With more, reading them apart would cost more than one copy into a file of our own.
_MOST_PIECES = 4096


def realize(model: nn.Module, room: int, keeps_floats: bool, folder: Path | None) -> None:
    """Weights that lie in a file as they stand are left there. The others are computed, and wait
    in memory while they fit `room`, and then in a file in `folder`.

    Without `keeps_floats`, float matrices all wait in the file, since they are to be quantized.
    """
    holders: dict[Node, list[parameters.Slot]] = {}
    for slot in parameters.slots(model):
        if isinstance(slot.tensor, DeferredTensor):
            holders.setdefault(slot.tensor.node, []).append(slot)
        elif is_dtensor(slot.tensor) and isinstance(local := local_of(slot.tensor), DeferredTensor):
            set_local(slot.tensor, _floats(local.node))  # FSDP2 takes only these.
    staging = Staging(room, folder)
    done, total = 0, sum(node.blank.numel() for node in holders)
    with contextlib.closing(Progress()) as progress, torch.no_grad():
        # The largest are computed while there is least else in memory.
        for node in sorted(holders, key=lambda node: -node.blank.numel()):
            progress.show("Loading", done / max(total, 1))
            old, done = holders[node][0].tensor, done + node.blank.numel()
            may_wait = parameters.is_matrix(old)
            new = _in_place(node, staging.streamer) if may_wait else None
            if new is None:
                new = moved_blocks.quantized_weight(node) if may_wait else None
                new = _floats(node) if new is None else new
                new = staging.hold(new, may_wait, keeps_floats or isinstance(new, WrappedWeight))
            parameters.set_trainable(standing_in(new, old), old.requires_grad)
            for _, module, attribute, _ in holders[node]:
                setattr(module, attribute, new)  # Recurrent layers keep a list of their weights.
    staging.streamer.names = frozenset(slot.name for slot in parameters.slots(model))


def _floats(node: Node) -> Tensor:
    """With memory of its own: a slice would keep the rest of a fused weight alive."""
    values = node.values().detach()
    views.note_private(values)
    is_whole = values.is_contiguous() and values.untyped_storage().nbytes() == values.nbytes
    return values if is_whole else values.clone(memory_format=torch.contiguous_format)


def _in_place(node: Node, streamer: Streamer) -> Tensor | None:
    """If its elements are in files, in order or in long runs."""
    blank, leaves = node.blank, list(dict.fromkeys(node.leaves()))
    sources = [leaf.stored for leaf in leaves if leaf.stored and leaf.blank.dim()]
    if len(sources) < len(leaves):
        return None
    length = math.gcd(*(x.blank.size(-1) for x in (node, *leaves)))
    numbered, start = {}, 0
    for leaf in leaves:
        end = start + leaf.blank.numel() // length
        numbers = torch.arange(start, end, device="cpu").view(*leaf.blank.shape[:-1], -1)
        # The gap keeps a piece from running on into the next leaf.
        numbered[leaf], start = runs.Runs(numbers, leaf.blank.dim() - 1), end + 1
    found = runs.trace(node, numbered, length)
    if found is None or found.axis != blank.dim() - 1:
        return None
    numbers = found.numbers.flatten()
    breaks = (numbers.diff() != 1).nonzero().flatten() + 1
    if len(breaks) >= _MOST_PIECES:
        return None
    firsts = torch.stack([x.numbers.flatten()[0] for x in numbered.values()])
    pieces, size = [], length * blank.element_size()
    for piece in numbers.tensor_split(breaks):
        which = int(torch.searchsorted(firsts, piece[0], right=True)) - 1
        source = sources[which].converted(leaves[which].blank.dtype, blank.dtype)
        pieces.append(source.part(int(piece[0] - firsts[which]) * size, len(piece) * size))
    whole = pieces[0] if len(pieces) == 1 else InPieces(tuple(pieces))
    return OffloadedWeight.in_checkpoint(whole, blank, streamer)
