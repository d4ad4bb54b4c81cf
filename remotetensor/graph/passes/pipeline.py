"""The order of the passes."""

import torch

from remotetensor.backend import (
    GraphPass,
)
from remotetensor.graph.ir.dag import Dag
from remotetensor.graph.passes import (
    batch_norm,
    copies,
    epilogues,
    folding,
    gelu,
    grouped_heads,
    in_place,
    layouts,
    moves,
    packing,
    products,
    quantized,
    rms_norm,
    rotary,
    rows,
    shared_inputs,
)
from remotetensor.graph.runtime.frozen import Snapshot
from remotetensor.graph.runtime.lowering import Executable


def compile_dag(
    recorded: Dag, snapshot: Snapshot, freeze: bool, weights: dict[int, torch.Tensor] | None = None
) -> Executable:
    """Leaves `recorded` as it is. `weights` gives the inputs that are weights, by position."""
    dag = recorded.copy(recorded.output.args)
    for index, weight in (weights or {}).items():
        dag.inputs[index].value = weight
    quantized.follow_changes(dag)
    if not snapshot.device.is_host:
        moves.leave_results_on_cpu(dag)
    layouts.correct_predictions(dag)
    in_place.remove_local_writes(dag)
    if freeze:
        folding.freeze(dag, snapshot)
        folding.fold_quantized_views(dag, snapshot)
    products.spell_as_linear(dag)
    quantized.open_weights(dag)
    copies.remove_copies(dag)
    folding.mark_fixed(dag)

    rms_norm.recognize(dag)
    gelu.recognize(dag)
    rotary.recognize(dag)
    grouped_heads.share(dag)
    batch_norm.split(dag)
    shared_inputs.merge_products(dag)
    if GraphPass.MERGE_QUANTIZED_MATMULS in snapshot.device.graph_passes:
        shared_inputs.merge_quantized_products(dag)
    epilogues.absorb(dag)
    rows.fuse(dag)
    epilogues.absorb(dag)  # Again, for the activations that take several steps.
    if GraphPass.PACK_WEIGHTS in snapshot.device.graph_passes:
        packing.pack_weights(dag)

    layouts.restore_observed(dag)
    folding.mark_fixed(dag)  # Again: the passes have added calls under results and written values.
    folding.fold(dag, snapshot)
    for node in dag.inputs:
        node.value = None  # The graph must not keep a model alive.
    return Executable(dag, snapshot.device)
