"""Finds RMS norm where it is spelled out: `x * rsqrt(mean(x ** 2, -1) + eps)`."""

from typing import Any

import torch

from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.passes.matching import either_way, is_inner, is_last_dim, is_op, is_tensor


def recognize(dag: Dag) -> None:
    for node in dag.walk():
        if is_op(node, "mul"):
            _absorb_weight(node)
        is_plain = is_op(node, "mul", "div") and not node.get("rounding_mode")
        if is_plain and node.dtype in (torch.float32, torch.float64):
            _rewrite(node)


def _rewrite(node: Node) -> None:
    is_product = node.op == "mul"
    for x, root in either_way(node) if is_product else [(node["input"], node["other"])]:
        if not (is_tensor(x) and is_inner(root, node, "rsqrt" if is_product else "sqrt")):
            continue
        total = root["input"]
        for mean, eps in either_way(total) if is_inner(total, root, "add") else ():
            is_mean = is_inner(mean, total, "mean") and mean["keepdim"] and not mean["dtype"]
            if not is_mean or is_tensor(eps) or not is_last_dim(mean["dim"], x):
                continue
            width = x.shape[-1]
            same_dtype = x.dtype == node.dtype
            if _is_square(mean["input"], x, mean) and type(width) is int and same_dtype:
                node.become(torch.rms_norm, x, [width], None, eps)
                node.fuses = ("square", "mean", "add", root.op, "mul" if is_product else "div")
                return


def _is_square(node: Any, x: Node, user: Node) -> bool:
    if not is_inner(node, user, "pow", "square", "mul") or node["input"] is not x:
        return False
    return node.op == "square" or node.get("other") is x or node.get("exponent") == 2


def _absorb_weight(node: Node) -> None:
    for norm, weight in either_way(node):
        if is_inner(norm, node, "rms_norm") and norm["weight"] is None and is_tensor(weight):
            shape = norm["normalized_shape"]
            if weight.shape == tuple(shape) and weight.dtype == norm.dtype:
                node.become(torch.rms_norm, norm["input"], shape, weight, norm["eps"])
                node.fuses = (*(norm.fuses or ["rms_norm"]), "mul")
                return
