"""Notes the operations of one call, folding what does not depend on its inputs."""

import contextlib
import math
import os
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from remotetensor._torch.operators import observing, written_by
from remotetensor._torch.tensors import tree_leaves
from remotetensor.backend.npu.compiler import operators, overflow
from remotetensor.backend.npu.compiler.ir import Operation, Origin, Part, Recording, Value, Work

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (os.path.dirname(torch.__file__), os.path.abspath(f"{__file__}/../../../.."))
)
_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
_onednn: Any = torch.backends.mkldnn


class Recorder:
    """Follows storages, not tensors, so that views and writes through them need no rules."""

    def __init__(self) -> None:
        self.modules: list[str] = []
        """The caller keeps this to those that are running."""
        self._contents: dict[StorageWeakRef, list[Part]] = {}
        self._operations: list[Operation] = []

    def add_constant(self, tensor: Tensor, format: str | None) -> None:
        if tensor.layout == torch.strided:
            self._hold(tensor, [_whole(Value(_capacity(tensor), Origin.CONSTANT, format))])

    def record(self, call: Callable[[], object]) -> Recording:
        with _Reads(self._note_read), observing(self._run):
            result = call()
        # Whatever is still alive is an output, in any container or cache.
        alive = (parts for storage, parts in self._contents.items() if not storage.expired())
        outputs = {part.value for parts in alive for part in parts}
        del result
        return Recording(self._operations, outputs)

    def _hold(self, tensor: Tensor, parts: list[Part]) -> None:
        self._contents[_storage(tensor)] = parts

    def _parts(self, tensor: Tensor, share: float = 1.0) -> list[Part]:
        if (parts := self._contents.get(_storage(tensor))) is None:
            self._hold(tensor, parts := [_whole(Value(_capacity(tensor), Origin.STORED))])
        share *= min(_distinct(tensor) / max(_capacity(tensor), 1), 1.0)
        return [Part(value, elements * share) for value, elements in parts if share]

    def _write(self, tensor: Tensor, parts: list[Part], elements: int) -> None:
        """Replaces that many elements of the tensor's storage."""
        kept = 1 - elements / max(_capacity(tensor), 1)
        old = self._contents.get(_storage(tensor), []) if kept > 0 else []
        self._hold(tensor, [*(Part(value, count * kept) for value, count in old), *parts])

    def _note_read(self, name: str, tensor: Tensor) -> None:
        reads = self._parts(tensor)
        if _needs_device(reads):
            self._add(name, Work(), reads, [], host_reason=f"Python reads a result at {_place()}")

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = _name_of(operator)
        if name == "lift_fresh":  # An array may be an input by another road. A number is not.
            if args[0].dim() == 0:
                self.add_constant(args[0], None)
            return operator(*args, **kwargs)
        if operator.is_view or torch.Tag.inplace_view in operator.tags or name in operators.VIEWS:
            return operator(*args, **kwargs)

        operands = tree_leaves((args, {key: x for key, x in kwargs.items() if key != "out"}))
        written = written_by(operator, args, kwargs)
        was_out = overflow.is_out_of_range(operands) if written else None
        result = operator(*args, **kwargs)
        tensors, results = (
            _tensors(operands),
            _tensors(tree_leaves(written if result is None else result)),
        )
        if not results:
            if torch.Tag.data_dependent_output in operator.tags:
                for tensor in tensors:
                    self._note_read("item", tensor)
            return result
        if len(tensors) < sum(isinstance(x, Tensor) for x in operands):
            name = f"sparse {name}"  # No kernel has such a name.
        operation = self._note(name, operator, args, tensors, results, bool(written))
        if operation and (factors := operators.multiplied(name, args)):
            operation.overflows = overflow.is_out_of_range(factors)
        # A huge number that was put there on purpose, as in a mask, is no overflow.
        if operation and name != "pow" and overflow.is_out_of_range(results[:1]):
            was_out = overflow.is_out_of_range(operands) if was_out is None else was_out
            operation.overflows |= not was_out
        return result

    def _note(
        self,
        name: str,
        operator: Any,
        args: tuple[Any, ...],
        tensors: list[Tensor],
        results: list[Tensor],
        in_place: bool,
    ) -> Operation | None:
        result = results[0]
        if name in operators.INSERTIONS and in_place:
            source = tensors[-1]
            self._parts(result)
            written = result if name == "copy" else source
            self._write(result, self._parts(source), _distinct(written))
            return None
        shares = operators.shares_read(name, args)
        reads = [part for x in tensors for part in self._parts(x, shares.get(id(x), 1.0))]
        if name in operators.FILLS or (_is_constant(reads) and name not in operators.RANDOM):
            format = next((part.value.format for part in reads if part.value.format), None)
            self._produce(results, Origin.CONSTANT, format=format)
            return None
        if name in operators.REARRANGEMENTS or (name == "clone" and _keeps_order(tensors[0])):
            self._hold(result, reads)
            return None

        needs_device = _needs_device(reads) or result.is_floating_point() or result.is_complex()
        work = operators.work_in(name, operator, args, result)
        reason = None if work else f"the simulator has no kernel for it, at {_place()}"
        if _has_data_dependent_shape(name, operator, tensors):
            work, reason = None, f"its shape depends on values, at {_place()}"
        if work is None and not needs_device:  # The host prepares it with the inputs.
            self._produce(results, Origin.STORED)
            return None
        if work and name in operators.LOOKUPS:
            return self._look_up(name, work, tensors, result, needs_device)

        weights = frozenset(
            value
            for factor in operators.multiplied(name, args)
            for value, _ in self._parts(factor)
            if value.origin is Origin.CONSTANT
        )
        folds = self._folds(name, tensors, work)
        values = self._produce(results, Origin.COMPUTED, needs_device=needs_device)
        return self._add(
            name, work or Work(), reads, values, weights=weights, folds=folds, host_reason=reason
        )

    def _look_up(
        self, name: str, work: Work, tensors: list[Tensor], result: Tensor, needs_device: bool
    ) -> Operation:
        """Rows of a weight stay where they are, until the layer that uses them fetches them."""
        table = self._parts(tensors[0], min(result.numel() / max(tensors[0].numel(), 1), 1.0))
        indices = [part for x in tensors[1:] for part in self._parts(x)]
        if not _is_constant(table):
            values = self._produce([result], Origin.COMPUTED, needs_device=needs_device)
            return self._add(name, work, table + indices, values)
        values = self._produce([result], Origin.STORED, needs_device=needs_device)
        reads = [Part(part.value, 0) for part in table] + indices
        return self._add(name, Work(), reads, values, weights=frozenset(x.value for x in table))

    def _folds(self, name: str, tensors: list[Tensor], work: Work | None) -> bool:
        if name in operators.BATCH_NORMS:
            return bool(work and not work.norms)
        if name not in operators.CLAMPS and name not in operators.SCALES:
            return False
        others = sorted(tensors, key=_distinct)[:-1]
        return all(
            _is_constant(self._parts(x)) and _distinct(x) <= max(x.shape, default=1) for x in others
        )

    def _produce(self, results: list[Tensor], origin: Origin, **details: Any) -> list[Value]:
        values = [Value(_distinct(result), origin, **details) for result in results]
        for result, value in zip(results, values, strict=True):
            self._write(result, [_whole(value)], value.elements)
        return values

    def _add(
        self, name: str, work: Work, reads: list[Part], results: list[Value], **details: Any
    ) -> Operation:
        operation = Operation(_familiar(name), tuple(self.modules), work, reads, results, **details)
        self._operations.append(operation)
        return operation


class _Reads(TorchFunctionMode):
    """Sees the reads that run no operator. Any mode also makes torch's layers show their steps."""

    def __init__(self, note: Callable[[str, Tensor], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", None) == "higher_order":
            with self:
                return _run_control_flow(func.__name__, *args)
        if func in _READS:
            self._note(func.__name__, args[0])
        with contextlib.ExitStack() as undo:
            if torch.is_inference_mode_enabled():  # It would hide the steps of composite operators.
                undo.enter_context(torch.inference_mode(False))
                undo.enter_context(torch.no_grad())
            if func is torch.lstm:  # So would oneDNN's kernel, for some dtypes on some hosts.
                undo.callback(setattr, _onednn, "enabled", _onednn.enabled)
                _onednn.enabled = False
            return func(*args, **(kwargs or {}))


def _run_control_flow(name: str, *args: Any) -> Any:
    """As Python's own `if` and `while`, so the host reads each condition."""
    if name == "cond":
        condition, if_true, if_false, operands = args
        return (if_true if condition else if_false)(*operands)
    if name == "while_loop":
        condition, body, carried, others = args
        while condition(*carried, *others):
            carried = body(*carried, *others)
        return tuple(carried)
    raise ValueError(f"an estimate cannot follow torch's {name}, at {_place()}")


def _name_of(operator: Any) -> str:
    """The same for its in-place form."""
    name: str = operator.overloadpacket.__name__
    if operator.namespace != "aten":
        return f"{operator.namespace}::{name}"
    return name.strip("_") if name.endswith("__") else name.removesuffix("_")


def _tensors(leaves: Sequence[object]) -> list[Tensor]:
    return [x for x in leaves if isinstance(x, Tensor) and x.layout == torch.strided]


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _distinct(tensor: Tensor) -> int:
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return math.prod(size for size, stride in sizes if stride or not size)


def _whole(value: Value) -> Part:
    return Part(value, value.elements)


def _is_constant(parts: list[Part]) -> bool:
    return all(part.value.origin is Origin.CONSTANT for part in parts)


def _needs_device(parts: list[Part]) -> bool:
    return any(part.value.needs_device for part in parts)


def _keeps_order(tensor: Tensor) -> bool:
    """False for a transposition, which takes a pass of its own."""
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [stride for size, stride in sizes if size > 1 and stride]
    return strides == sorted(strides, reverse=True)


def _has_data_dependent_shape(name: str, operator: Any, tensors: list[Tensor]) -> bool:
    if name == "index":
        return any(index.dtype == torch.bool for index in tensors[1:])
    return torch.Tag.dynamic_output_shape in operator.tags


def _familiar(name: str) -> str:
    if name.startswith("_scaled_dot_product"):
        return "attention"
    name = name.strip("_").removeprefix("native_").removesuffix("_with_indices")
    return "matmul" if name in ("mm", "bmm", "addmm", "baddbmm") else name


def _place() -> str:
    """The innermost line that is neither torch's nor ours."""
    for frame, line in traceback.walk_stack(None):
        if not (path := frame.f_code.co_filename).startswith(_LIBRARIES):
            return f"{path}:{line}"
    return "an unknown line"
