"""Graphs: whole computations that are fused, and then run in one native call."""

from remotetensor.graph.frontends.builder import CompiledGraph, Graph
from remotetensor.graph.frontends.dynamo import compile_graph
from remotetensor.graph.frontends.traced import Traced, trace
from remotetensor.graph.ir.dag import GraphError

__all__ = ["CompiledGraph", "Graph", "GraphError", "Traced", "compile_graph", "trace"]
