"""The reasons to refuse a trace that show only once its code has returned."""

from collections.abc import Sequence

from remotetensor.graph.frontends.trace_recorder import TraceRecorder, memory_bytes
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import GraphError, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.state import objects
from remotetensor.graph.state.aspects import Change
from remotetensor.graph.state.snapshot import Snapshot


def check(recorder: TraceRecorder, snapshot: Snapshot, changes: Sequence[Change]) -> None:
    """Call it before the changes are undone."""
    dag = recorder.dag
    written = Aliases(dag).written.intersection(dag.sources)
    # A tensor that no torch function made is a constant, which would keep what a call wrote.
    if any(x.value not in snapshot for x in written.intersection(dag.constants)):
        raise GraphError(
            "the traced code writes to a tensor that it made in a way that a graph cannot "
            "record, such as torch.from_numpy or torch.Tensor(...): clone it first"
        )
    if _shares_a_changing_array(recorder, snapshot, changes, written):
        raise GraphError("a tensor lies in the memory of an array, and one of the two changes")
    # After an error the function is called in the graph's place, so nothing may have happened.
    refusals = [error for error in recorder.may_be_caught.values() if error]
    if refusals and (written or any(node.effect is Effect.ORDERED for node in dag.nodes)):
        raise refusals[0]


def _shares_a_changing_array(
    recorder: TraceRecorder, snapshot: Snapshot, changes: Sequence[Change], written: set[Node]
) -> bool:
    """NumPy computes while the code is traced, and torch only once the graph runs."""
    if any(memory_bytes(tensor) != first for tensor, first in recorder.made_unseen):
        return True
    dag, changed = recorder.dag, {id(fact.subject) for fact, _ in changes}
    tensors = dict(zip(dag.inputs, snapshot.inputs, strict=False))  # Ints follow them.
    return any(
        node in written
        or id(array) in changed
        or (id(array) in snapshot.variables and node not in tensors)
        for array in snapshot.arrays()
        for node in (*tensors, *dag.constants)
        if objects.is_under(array, tensors[node] if node.value is None else node.value)
    )
