"""The modules that a trace goes through: a graph holds their tensors, and not the names."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from remotetensor._torch.modules import module_tables
from remotetensor.dispatch.call_info import instances_in
from remotetensor.graph.frontends.proxy import Proxy, Recorder
from remotetensor.graph.ir.dag import GraphError
from remotetensor.graph.runtime.guards import StateGuard, same_entries


class ModuleState:
    def __init__(self) -> None:
        self._seen: set[nn.Module] = set()
        self._before: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._registries: list[dict[Any, Any]] = []

    def add(self, root: nn.Module) -> None:
        for module in () if root in self._seen else set(root.modules()) - self._seen:
            self._seen.add(module)
            self._registries += module_tables(module)
            # Its parameters, buffers and children, and any cache that it fills as it runs.
            tables = [vars(module), *(x for x in vars(module).values() if isinstance(x, dict))]
            self._before += [(table, dict(table)) for table in tables]

    @contextlib.contextmanager
    def tracing(self, recorder: Recorder) -> Iterator[None]:
        """Takes in each module that is called, and afterwards clears it of proxies."""
        thread = threading.get_ident()

        def note(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread:
                self.add(module)

        with nn.modules.module.register_module_forward_pre_hook(note):
            try:
                yield
            finally:
                replaced = self._undo_assignments()
        for key, old in replaced:
            constant = recorder.constants.get(id(old))
            if constant is not None and constant.node.users:
                raise GraphError(
                    f"the traced code reads a module's `{key}` and then assigns to it, which a "
                    "graph cannot repeat: update it in place, or use torch.compile"
                )

    def guards(self) -> list[StateGuard]:
        registries = set(map(id, self._registries))
        entries = [
            (table, key, value)
            for table, _ in self._before
            for key, value in table.items()
            if id(table) in registries
            or key == "training"
            or isinstance(value, torch.Tensor | nn.Module)
        ]
        return [same_entries(entries, self._registries)] if entries else []

    def _undo_assignments(self) -> list[tuple[str, Any]]:
        replaced = []
        tables = {id(table) for table, _ in self._before}
        for table, before in self._before:
            for key, value in list(table.items()):
                is_new = value is not before.get(key) and id(value) not in tables
                if is_new and instances_in([value], Proxy):
                    replaced.append((key, before.get(key)))
                    # All of it, since a cached tensor often has a length or a flag beside it.
                    table.clear()
                    table.update(before)
        return replaced
