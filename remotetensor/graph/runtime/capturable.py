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

    with observing(inspect, opens_composites=True):
        yield
    if reasons:  # Some code has caught it.
        raise NotReplayable(reasons[0])


def _why_not_operator(call: CallInfo[Tensor], device: torch.device) -> str | None:
    operator: Any = call.function
    is_ours = operator.namespace == "remotetensor" and call.name in _OUR_OPERATORS
    if operator.namespace not in ("aten", "prim") and not is_ours:
        return "may do more than launch kernels"
    if call.name == "lift_fresh":  # It follows an upload, as of a list, that no mode sees.
        return "makes a tensor of the host's values"
    target = call.kwargs.get("device") or device
    stays = target.type == device.type and target.index in (None, device.index)
    if not stays or any(x.device != device for x in call.operands):
        return "uses another device's memory"
    if torch.Tag.nondeterministic_seeded in operator.tags and not _has_idle_dropout(call):
        return "draws random numbers"
    return "reads a value on the host" if _reads_values(call, operator.tags) else None


def _has_idle_dropout(call: CallInfo[Tensor]) -> bool:
    if "attention" in call.name:
        return not call.argument("dropout_p")
    return call.name == "cudnn_rnn" and not (call.argument("train") and call.argument("dropout"))


def _reads_values(call: CallInfo[Tensor], tags: Any) -> bool:
    name = call.name
    if name in ("index", "index_put", "index_put_impl"):
        return any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(call.args[1]))
    if name in ("masked_fill", "index_fill"):
        return isinstance(call.argument("value"), Tensor)
    if name.startswith(("linalg_", "cholesky")):  # They check a status.
        return name not in ("linalg_vector_norm", "linalg_cross")
    if name == "grouped_mm":  # Otherwise the host loops over the groups.
        return call.operands[0].dtype != torch.bfloat16
    is_tagged = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    return is_tagged or name == "histc"
