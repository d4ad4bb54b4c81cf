"""One pass of a model over examples, which notes the inputs of the weights to be quantized."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from remotetensor._torch.distributed import collectives_refused
from remotetensor.backend import host, native
from remotetensor.core import storage
from remotetensor.model.calibration.copier import Copier
from remotetensor.model.calibration.examples import Example
from remotetensor.model.calibration.padding import Padding
from remotetensor.model.calibration.sandbox import run_in_sandbox
from remotetensor.model.calibration.stand_in import StandIn, computing_dtype, host_values
from remotetensor.model.calibration.sums import Sums
from remotetensor.model.heap import Trimmer
from remotetensor.model.parameters import slots, tie_key
from remotetensor.model.schedule import is_generating
from remotetensor.model.transaction import Transaction
from remotetensor.weights.base import is_foreign
from remotetensor.weights.identity import standing_in

_LARGEST_COPY = 1 << 16  # In elements. A larger matrix gets a stand-in, as parameters do.
_SMALLEST_VOCABULARY = 1 << 14  # Of those whose logits are worth saving.
# A pass may end early or be repeated on one rank alone, and the others would hang.
_COMMUNICATES = "it communicates with other ranks, so quantize it before it is split between them"


class Layer(NamedTuple):
    """A weight to be quantized: a matrix, or a stack of them."""

    weight: Tensor
    format: str
    transposed: bool
    is_table: bool

    @property
    def cols(self) -> int:
        return self.weight.size(-2 if self.transposed else -1)


class _Done(BaseException):
    """The rest of a call would show nothing new. A model's own handlers must not catch it."""


class Recorder:
    """The stand-ins' listener."""

    def __init__(
        self,
        transaction: Transaction,
        layers: Mapping[str, Layer],
        sums: Sums,
        on_progress: Callable[[float], None],
        is_made_up: bool = False,
    ) -> None:
        self.sums, self._transaction, self._layers = sums, transaction, layers
        self._on_progress, self._is_made_up = on_progress, is_made_up
        self._names = {tie_key(layer.weight): name for name, layer in layers.items()}
        self._positions = {tie_key(x.tensor): at for at, x in enumerate(slots(transaction.model))}
        self._keys: dict[int, object] = {}
        self._stand_ins: dict[object, Tensor] = {}
        self._unreached = {key for key, name in self._names.items() if not layers[name].is_table}
        self._vocabularies: set[int] = set()
        self._padding, self._ids = Padding(()), set[torch.UntypedStorage]()
        self._count = 1
        self._earlier: Sequence[Mapping[str, int]] = ()
        self._step, self._trimmer = 0, Trimmer()
        self.last_uses: list[dict[str, int]] = []
        """For each example begun, the number of the last matmul by each weight."""

    def run(self, examples: Sequence[Example], earlier: "Recorder | None" = None) -> None:
        """After an `earlier` pass, each call ends once the wanted weights have had their turns."""
        self._count, self._earlier = len(examples), earlier.last_uses if earlier else ()

        def call_each() -> None:
            for module, *arguments in examples:
                self.last_uses.append({})
                module = module.module if isinstance(module, DistributedDataParallel) else module
                with collectives_refused(_COMMUNICATES):
                    self._call(Example(module, *Copier(_host_copy).copy(arguments)))

        try:
            run_in_sandbox(self._transaction, self._stand_in, call_each)
        finally:
            self._stand_ins.clear()  # They refer to this.
        host().empty_cache()
        native.trim_heap()

    def _call(self, example: Example) -> None:
        self._step, self._padding = 0, Padding(example.named_arguments())
        if self._is_made_up:
            given = (*example.args, *example.kwargs.values())
            self._ids = {x.untyped_storage() for x in given if isinstance(x, Tensor)}
        with contextlib.suppress(_Done):
            example.module(*example.args, **example.kwargs)
        self.sums.flush()

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            options: Any = {"device": "cpu", "dtype": computing_dtype(tensor.dtype)}
            return type(tensor)(**options)
        if is_foreign(tensor) or tensor.is_meta:
            return tensor
        key = tie_key(tensor)
        is_weight = key in self._names or (isinstance(tensor, nn.Parameter) and tensor.dim() > 1)
        is_large = tensor.dim() > 1 and tensor.numel() > _LARGEST_COPY
        is_dense = storage.has_ordinary_memory(tensor) and tensor.numel() > 0
        if not ((is_weight or is_large) and is_dense and tensor.is_floating_point()):
            return standing_in(_host_copy(tensor), tensor)
        if key not in self._stand_ins:
            self._keys[id(tensor)] = key
            self._stand_ins[key] = standing_in(StandIn.of(tensor, self), tensor)
        return self._stand_ins[key]

    def on_batch(self, shape: torch.Size, is_sequence_first: bool) -> None:
        self._padding.note_batch(shape, is_sequence_first)

    def on_look_up(self, table: StandIn, index: Tensor) -> Tensor:
        self._vocabularies.add(len(table))
        # Which table made-up tokens are for is known only now.
        return index % len(table) if index.untyped_storage() in self._ids else index

    def on_matmul(self, weight: StandIn, input: Tensor, groups: Tensor | None) -> None:
        if self._is_made_up and not self._vocabularies:
            raise TypeError("the model does not start with an embedding")
        if not input.is_floating_point() or input.size(-1) != weight.size(-2) or not input.numel():
            return  # Torch raises, or has nothing to do.
        key = self._keys[id(weight.original.tensor)]
        rows = input.reshape(-1, input.size(-1)).float().contiguous()
        visible = self._padding.visible(rows, groups is None)
        is_copy = weight.original.chosen is not None
        if (
            (name := self._names.get(key))
            and not is_copy
            and _runs_along_blocks(weight, self._layers[name])
        ):
            self._record(name, _by_matrix(weight, rows, visible, groups))
        self._unreached.discard(key)
        self._trimmer.note_read(weight.original.tensor)
        if self._is_final_head(weight, key):
            raise _Done

    def _record(self, name: str, inputs: list[tuple[int, Tensor]]) -> None:
        self._step += 1
        number = len(self.last_uses) - 1
        for matrix, rows in inputs:
            if self._earlier and not self.sums.is_latest(rows) and self._is_past_wanted():
                raise _Done
            self.sums.add((name, matrix), rows)
        self.last_uses[-1][name] = self._step
        self._on_progress((number + len(self.last_uses[-1]) / len(self._layers)) / self._count)

    def _is_past_wanted(self) -> bool:
        uses = self._earlier[len(self.last_uses) - 1]
        return all(uses.get(name, 0) < self._step for name in self.sums.wanted)

    def _is_final_head(self, weight: StandIn, key: object) -> bool:
        """Logits can cost more time and memory than all the rest. `generate` goes on after them."""
        outputs, position = weight.size(-1), self._positions.get(key, -1)
        is_head = outputs >= _SMALLEST_VOCABULARY and outputs in self._vocabularies
        is_last = is_head and all(self._positions[other] < position for other in self._unreached)
        return is_last and not is_generating()


def _host_copy(tensor: Tensor) -> Tensor:
    return host_values(tensor).to(computing_dtype(tensor.dtype), copy=True)


def _runs_along_blocks(weight: StandIn, layer: Layer) -> bool:
    """Whether `input @ weight` sums over the whole of the dimension that is quantized in blocks."""
    step = weight.whole().stride(-2 if layer.transposed else -1)
    return weight.size(-2) == layer.cols and (weight.stride(-2) == step or layer.cols == 1)


def _by_matrix(
    weight: StandIn, rows: Tensor, visible: Tensor | None, groups: Tensor | None
) -> list[tuple[int, Tensor]]:
    """The visible rows, by the number of the matrix in the whole weight that they meet."""
    count = weight.size(0) if weight.dim() == 3 and weight.stride(0) else 1
    ends = [len(rows) // count * (at + 1) for at in range(count)]
    ends = ends if groups is None else groups.tolist()
    size, parts = weight.whole().shape[-2:].numel(), []
    for at, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        part = rows[start:end] if visible is None else rows[start:end][visible[start:end]]
        if len(part):
            parts.append(((int(weight.storage_offset()) + at * weight.stride(0)) // size, part))
    return parts
