"""What the passes' patterns are made of."""

import math
from typing import Any

import torch

from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.ir.values import TensorInfo


def is_op(value: Any, *ops: str) -> bool:
    """Whether it is a native call of one of these, which gives one tensor and does nothing else."""
    return (
        isinstance(value, Node)
        and value.op in ops
        and value.effect is Effect.NONE
        and isinstance(value.info, TensorInfo)
    )


def is_inner(value: Any, user: Node, *ops: str) -> bool:
    return is_op(value, *ops) and value.feeds_only(user)


def is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(value.info, TensorInfo)


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def either_way(node: Node) -> list[tuple[Any, Any]]:
    """The operands of a product or a plain sum, in both orders."""
    if node.op == "add" and node["alpha"] != 1:
        return []
    return [(node["input"], node["other"]), (node["other"], node["input"])]


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def is_last_dim(dims: Any, of: Node) -> bool:
    return of.rank > 0 and as_list(dims) in ([-1], [of.rank - 1])


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def column(dag: Dag, vector: Node, rank: int) -> Node:
    """Its elements along the first of `rank` dimensions."""
    ones = (1,) * (rank - 1)
    info = vector.tensor.reshaped((math.prod(vector.shape), *ones))
    is_one = vector.rank == rank == 1
    return vector if is_one else dag.add(info, torch.Tensor.reshape, vector, (-1, *ones))


def names_of(*nodes: Node) -> tuple[str, ...]:
    """The user's operations that these nodes stand for."""
    return tuple(name for node in nodes for name in node.fuses or (node.binding.reported,))
