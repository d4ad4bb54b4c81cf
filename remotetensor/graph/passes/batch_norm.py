"""Splits inference batch norm into two small vectors and a scale-and-shift, which can be fused."""

from remotetensor.graph.ir import operations, programs
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.values import TensorInfo
from remotetensor.graph.passes.matching import column, compute_dtype, is_number, is_op

SCALE_SHIFT = "scale_shift x0 x1 x2"


def split(dag: Dag) -> None:
    for node in dag.walk():
        if not is_op(node, "batch_norm") or not is_number(node["eps"]) or node["eps"] <= 0:
            continue
        x, weight, bias = node["input"], node["weight"], node["bias"]
        if x.rank < 2:
            continue
        vector = TensorInfo(x.shape[1:2], compute_dtype(x.dtype), (0,))

        writer = programs.Writer()
        variance = writer.step("add", writer.input(node["running_var"]), node["eps"], 1)
        writer.step("div", writer.input(weight) if weight else 1, writer.step("sqrt", variance))
        scale = _add(dag, vector, writer)

        writer = programs.Writer()
        moved = writer.step("mul", writer.input(node["running_mean"]), writer.input(scale))
        writer.step("sub", writer.input(bias) if bias else 0, moved, 1)
        shift = _add(dag, vector, writer)

        columns = [column(dag, v, x.rank - 1) for v in (scale, shift)]
        node.become(operations.row_program, [x, *columns], SCALE_SHIFT, node.dtype, False)
        node.fuses = ("batch_norm",)


def _add(dag: Dag, info: TensorInfo, writer: programs.Writer) -> Node:
    return dag.add(info, operations.row_program, writer.inputs, str(writer), info.dtype, False)
