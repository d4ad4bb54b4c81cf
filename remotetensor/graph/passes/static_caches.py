"""Attention over a cache of fixed capacity reads only the slots that are in use.

A NaN in an unused slot then misses the result, so any other attention reads all its keys.
"""

from remotetensor.graph.ir import operations
from remotetensor.graph.ir.aliases import Aliases
from remotetensor.graph.ir.dag import Dag
from remotetensor.graph.passes.matching import is_op, is_tensor


def skip_unused_slots(dag: Dag) -> None:
    aliases = Aliases(dag)
    caches = {x for source in aliases.written & set(dag.sources) for x in aliases.group(source)}
    for node in dag.walk():
        is_masked = is_op(node, "scaled_dot_product_attention") and is_tensor(node["attn_mask"])
        if is_masked and node["key"] in caches and node["value"] in caches:
            node.become(operations.attention_over_cache, **node.binding.arguments)
