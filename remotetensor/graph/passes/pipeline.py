"""The order of the passes."""

from remotetensor.backend import GraphPass
from remotetensor.graph.ir.dag import Dag
from remotetensor.graph.passes import (
    appending,
    batch_norm,
    channels_last,
    copies,
    discrete,
    epilogues,
    folding,
    gelu,
    grouped_heads,
    host_moves,
    images,
    in_place,
    layouts,
    positions,
    prepacking,
    quantized_experts,
    quantized_ops,
    rms_norm,
    rotary,
    rows,
    shared_inputs,
    spelling,
    static_caches,
    unused_rows,
)
from remotetensor.graph.passes.freezing import FrozenConstants


def optimize(
    dag: Dag, frozen: FrozenConstants, evaluate: folding.Evaluate, may_append: bool, relocates: bool
) -> None:
    """Rewrites a graph for `frozen`'s device. Call it with gradients off.

    With `may_append`, its results may be GrowingTensors. With `relocates`, it was recorded on the
    host for a discrete device.
    """
    device = frozen.device
    quantized_ops.follow_changes(dag)
    if device.is_discrete and not relocates:
        discrete.leave_other_devices_to_torch(dag, device)
    if device.is_discrete:
        discrete.leave_other_dtypes_to_torch(dag, device)
    quantized_ops.spell_as_lookups(dag)
    spelling.spell_as_views(dag)
    if device.is_host:
        positions.spell_natively(dag)
    elif relocates or not device.is_discrete:
        host_moves.leave_results_on_host(dag)
    layouts.correct_predictions(dag)
    if device.is_host:
        images.respell(dag)
    in_place.remove_local_writes(dag)
    folding.fold_quantized_views(dag, frozen)
    spelling.spell_as_linear(dag)
    quantized_ops.open_weights(dag)
    quantized_experts.open_stacks(dag)
    copies.remove_copies(dag, device.is_discrete)
    folding.mark_constant(dag)

    rms_norm.recognize(dag)
    gelu.recognize(dag)
    rotary.recognize(dag)
    grouped_heads.share(dag, device.is_discrete)
    if GraphPass.SKIP_UNUSED_SLOTS in device.graph_passes:
        static_caches.skip_unused_slots(dag)
    unused_rows.skip(dag)
    batch_norm.split(dag)
    shared_inputs.merge_matmuls(dag, device)
    if GraphPass.MERGE_QUANTIZED_MATMULS in device.graph_passes:
        shared_inputs.merge_quantized_matmuls(dag, device)
    epilogues.absorb(dag, device)
    rows.fuse(dag, device)
    epilogues.absorb(dag, device)  # Again, for the activations that take several steps.
    if GraphPass.PACK_WEIGHTS in device.graph_passes:
        prepacking.pack_weights(dag)
        channels_last.lay_out_chains(dag)

    if may_append and GraphPass.APPEND_IN_PLACE in device.graph_passes:
        appending.append_in_place(dag)
    layouts.restore_observed(dag)
    folding.mark_constant(dag)  # Again: passes have added calls under results and written values.
    folding.fold(dag, frozen, evaluate)
