"""Ints that a graph only counts with, as a sliding window's cache counts its tokens.

No launch depends on them, so one capture serves all their values.
"""

from collections.abc import Sequence
from typing import Any

from remotetensor.graph.ir.dag import Dag
from remotetensor.graph.ir.operations import SIZE_ARITHMETIC


class Counters:
    def __init__(self, dag: Dag) -> None:
        self._given = {x: at for at, x in enumerate(dag.inputs) if x.info is int}
        known = set(self._given)
        self._steps = []
        for node in dag.nodes:
            if node.op in SIZE_ARITHMETIC.values() and known.issuperset(node.operands):
                known.add(node)
                self._steps.append(node)
        idle = {dag.output}
        for node in reversed([*self._given, *self._steps]):
            if idle.issuperset(node.users):
                idle.add(node)
        self.inputs = {x for x in self._given if x.users and x in idle}
        self._results = [(at, x) for at, x in enumerate(dag.output.operands) if x in known]

    def correct(self, results: list[Any], inputs: Sequence[Any]) -> None:
        """A replay gives the numbers of the call that was captured."""
        values = {node: inputs[at] for node, at in self._given.items()}
        for node in self._steps:
            values[node] = node.run(values.__getitem__)
        for at, node in self._results:
            results[at] = values[node]
