"""How each operation that can be fused is written in a row program."""

import math
from typing import Any

import torch

from remotetensor.backend import Device, host, native
from remotetensor.graph.ir import programs
from remotetensor.graph.ir.dag import Node
from remotetensor.graph.ir.operations import CASTS
from remotetensor.graph.passes.matching import as_list, compute_dtype, is_last_dim, is_op, is_tensor

# Their steps take the operation's own arguments, in order.
_DIRECT = (*native.elementwise_steps(), "clamp_min", "clamp_max", "relu6", "where")
COMPARISONS = tuple(name for name, compares in native.elementwise_steps().items() if compares)
_COMPOUND = "var std norm vector_norm softmax log_softmax layer_norm rms_norm"
_ROW_WISE = (*programs.REDUCTIONS, *_COMPOUND.split())
_OTHERS = "min max rsub rdiv pow clamp hardtanh masked_fill row_program"
_FUSIBLE = frozenset((*_DIRECT, *_OTHERS.split(), *_ROW_WISE, *CASTS))
_WITH_NUMBERS = frozenset(("add", "sub", "rsub", "mul", "div", "pow", *COMPARISONS))
_POWERS = {2: "square", 3: "cube", -1: "reciprocal", 0.5: "sqrt", -0.5: "rsqrt"}
ROUNDINGS = {torch.bfloat16: "to_bfloat16", torch.float16: "to_float16"}


def is_fusible(node: Node) -> bool:
    if not is_op(node, *_FUSIBLE) or not all(map(is_tensor, node.operands)):
        return False
    arguments = node.binding.arguments
    dtypes = [operand.dtype for operand in node.operands]
    if node.op in COMPARISONS:
        if not dtypes[0].is_floating_point or len(set(dtypes)) > 1:
            return False
    elif not node.dtype.is_floating_point:
        return False
    floats = [dtype for dtype in (*dtypes, node.dtype) if dtype.is_floating_point]
    if len(set(map(compute_dtype, floats))) > 1 or 0 in node.shape:
        return False
    if arguments.get("rounding_mode") or arguments.get("memory_format"):
        return False
    if node.op == "clamp" and any(type(x) is float and math.isnan(x) for x in arguments.values()):
        return False  # Versions of torch disagree on it.
    if node.op in CASTS and len(node.operands) > 1:
        return False
    if node.op in ("min", "max"):
        return "other" in arguments
    return node.op not in _ROW_WISE or _is_along_rows(node, arguments)


def _rows_of(node: Node) -> Node:
    rows: Node = node["x" if node.op == "vector_norm" else "input"]
    return rows


def _is_along_rows(node: Node, arguments: dict[str, Any]) -> bool:
    x = _rows_of(node)
    if arguments.get("p", arguments.get("ord", 2)) not in (2, "fro"):
        return False
    if x.dtype != node.dtype or not x.rank or x.shape[-1] in (0, 1):
        return False
    if node.op in ("layer_norm", "rms_norm"):
        return len(as_list(node["normalized_shape"])) == 1 and node["eps"] is not None
    if node.op in ("var", "std") and type(x.shape[-1]) is not int:
        return False
    return is_last_dim(arguments.get("dim"), x) and bool(arguments.get("keepdim", True))


def compute_dtype_of(node: Node) -> torch.dtype:
    return compute_dtype((node.operands[0] if node.op in COMPARISONS else node).dtype)


def row_length(node: Node) -> Any:
    """The length of the rows that it works along. None if it is elementwise."""
    if node.op == "row_program" and programs.is_row_wise(node["program"]):
        lengths = [x.shape[-1] for x in node.operands if x.rank]
        return next((length for length in lengths if length != 1), 1)
    return _rows_of(node).shape[-1] if node.op in _ROW_WISE else None


def write(
    writer: programs.Writer, node: Node, written: dict[Node, str], device: Device | None
) -> None:
    """Appends a node's steps, and notes the last in `written`. Other operands become inputs."""

    def name(value: Any) -> Any:
        if isinstance(value, Node):
            return written.get(value) or writer.input(value)
        return [name(item) for item in value] if isinstance(value, list | tuple) else value

    arguments = {key: name(value) for key, value in node.binding.arguments.items()}
    if node.op in _WITH_NUMBERS:
        result = _arithmetic(writer, node, arguments, device or host())
    else:
        result = _steps(writer, node, arguments)
    rounding = ROUNDINGS.get(node.dtype)
    written[node] = writer.step(rounding, result) if rounding else result


def _arithmetic(writer: programs.Writer, node: Node, given: dict[str, Any], device: Device) -> str:
    """Whether torch rounds a Python number to a half type first depends on the device."""
    name = str(node.op)
    operands = [given["input"], given["exponent" if name == "pow" else "other"]]
    if name == "pow" and (power := _POWERS.get(operands[1])):
        return writer.step(power, operands[0])
    if name == "rsub":
        name, operands = "sub", operands[::-1]
    dtype = (node.operands[0] if name in COMPARISONS else node).dtype
    for index, x in enumerate(operands):
        if not isinstance(x, str):
            name, operands[index] = device.step_with_number(name, index, float(x), dtype)
    return writer.step(name, *operands, *([given["alpha"]] if "alpha" in given else []))


def _steps(writer: programs.Writer, node: Node, given: dict[str, Any]) -> str:
    step, x = writer.step, given.get("input", "")
    match node.op:
        case "row_program":
            return writer.include(given["program"], given["inputs"])
        case "rdiv":
            return step("mul", step("reciprocal", x), given["other"])
        case "hardtanh":
            return step("clamp", x, given["min_val"], given["max_val"])
        case "clamp":
            x = x if given["min"] is None else step("clamp_min", x, given["min"])
            return x if given["max"] is None else step("clamp_max", x, given["max"])
        case "gelu":
            return step("gelu_tanh" if given.get("approximate") == "tanh" else "gelu", x)
        case "masked_fill":
            return step("where", given["mask"], given["value"], x)
        case "softmax" | "log_softmax":
            shifted = step("sub", x, step("amax", x), 1)
            powers = step("exp", shifted)
            if node.op == "softmax":
                return step("div", powers, step("sum", powers))
            return step("sub", shifted, step("log", step("sum", powers)), 1)
        case "min" | "max":
            return step(f"{node.op}imum", x, given["other"])
        case "norm" | "vector_norm":
            return step("sqrt", step("sum", step("square", x or given["x"])))
        case "var" | "std":
            squares = step("sum", step("square", step("sub", x, step("mean", x), 1)))
            correction = given.get("correction", given.get("unbiased"))
            count = node["input"].shape[-1] - (1 if correction is None else correction)
            variance = step("div", squares, max(count, 0))
            return variance if node.op == "var" else step("sqrt", variance)
        case "layer_norm" | "rms_norm":
            x, weight, bias = step(node.op, x, given["eps"]), given["weight"], given.get("bias")
            if bias:
                return step("scale_shift", x, weight or 1, bias)
            return step("mul", x, weight) if weight else x
    assert node.op
    if node.op in CASTS:  # Inputs are converted as they are read, and results rounded afterwards.
        return step("mul", x, 1)
    return step(node.op, x) if node.op in programs.REDUCTIONS else step(node.op, *given.values())
