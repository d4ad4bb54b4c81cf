"""Whether launching the same kernels again does all that a graph does.

It must be known beforehand: some calls would be left out silently, and others spoil a capture.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch.operators import observing
from remotetensor.dispatch.call_info import CallInfo, name_of, tensors_in
from remotetensor.graph.ir.binding import IMPLEMENTED
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.runtime.device_graph import NotReplayable

_OUR_OPERATORS = ("quantized_linear", "quantized_embedding", "dequantize_rows")

# They read a value on the host, though no tag says so.
_UNTAGGED_READS = ("histc", "tolist", "is_nonzero", "linalg_check_errors")
_LINEAR_ALGEBRA_WITHOUT_READS = ("linalg_vector_norm", "linalg_norm", "linalg_cross")


def why_not_as_written(dag: Dag) -> str | None:
    return next(filter(None, map(_why_not_node, dag.nodes)), None)


def _why_not_node(node: Node) -> str | None:
    if node.op == "append":
        return "its cache grows in each call"
    if node.binding is IMPLEMENTED or not (node.binding.op or node.call.is_known):
        return f"`{node.call.name}` may do more than launch kernels"
    if node.binding.is_random:
        return f"`{node.call.name}` draws random numbers"
    return None


@contextlib.contextmanager
def inspecting(device: torch.device) -> Iterator[None]:
    """It raises NotReplayable before any operator runs that a capture must not meet."""
    reasons: list[str] = []

    def inspect(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if reason := _why_not_operator(CallInfo(operator, args, kwargs), device):
            reasons.append(f"`{name_of(operator)}` {reason}")
            raise NotReplayable(reasons[0])
        return operator(*args, **kwargs)

    with observing(inspect):
        yield
    if reasons:  # Some code has caught it.
        raise NotReplayable(reasons[0])


def _why_not_operator(call: CallInfo[Tensor], device: torch.device) -> str | None:
    operator: Any = call.function
    name, tags = call.name, operator.tags
    is_ours = operator.namespace == "remotetensor" and name in _OUR_OPERATORS
    if operator.namespace not in ("aten", "prim") and not is_ours:
        return "may do more than launch kernels"
    target = call.kwargs.get("device") or device
    if target.type != device.type or any(x.device != device for x in call.operands):
        return "uses another device's memory"
    # Attention's and a recurrent layer's tags are for their dropout.
    may_drop = "attention" in name or name in ("cudnn_rnn", "lstm", "gru", "dropout")
    drops = any(map(call.argument, ("dropout_p", "dropout", "p"))) and (
        call.argument("train") is not False
    )
    if torch.Tag.nondeterministic_seeded in tags and (drops or not may_drop):
        return "draws random numbers"
    if name in ("index", "index_put", "index_put_impl"):
        reads = any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(call.args[1]))
    elif name.startswith("linalg_") and name not in _LINEAR_ALGEBRA_WITHOUT_READS:
        reads = True
    else:
        reads = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    return "reads a value on the host" if reads or name in _UNTAGGED_READS else None
