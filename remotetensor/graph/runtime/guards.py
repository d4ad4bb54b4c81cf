"""Notices when the modules that a trace went through are changed."""

import contextlib
import operator
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from remotetensor._torch import module_tables
from remotetensor.graph.frontends.symbolic import GraphError, Recorder, Symbol
from remotetensor.graph.ir.values import substitute


class Watch:
    """A graph holds tensors, not their names: it cannot see that a module was given others."""

    def __init__(self) -> None:
        self._seen: set[nn.Module] = set()
        self._before: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._registries: list[dict[Any, Any]] = []
        self._sizes: list[int] = []
        self._tables: tuple[dict[str, Any], ...] = ()
        self._keys: tuple[str, ...] = ()
        self._values: tuple[Any, ...] = ()

    def has_changed(self) -> bool:
        """It runs in every call, over thousands of entries, so its loops are all in C."""
        now = map(dict.get, self._tables, self._keys, self._tables)
        is_replaced = any(map(operator.is_not, now, self._values))
        return is_replaced or list(map(len, self._registries)) != self._sizes

    def add(self, root: nn.Module) -> None:
        for module in () if root in self._seen else set(root.modules()) - self._seen:
            self._seen.add(module)
            self._registries += module_tables(module)
            # Its parameters, buffers and children, and any cache that it fills as it runs.
            tables = [vars(module), *(x for x in vars(module).values() if isinstance(x, dict))]
            self._before += [(table, dict(table)) for table in tables]

    @contextlib.contextmanager
    def tracing(self, recorder: Recorder) -> Iterator[None]:
        """Takes in each module that is called, and afterwards clears it of symbolic tensors."""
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
        self._sizes = list(map(len, self._registries))
        registries = set(map(id, self._registries))
        entries = [
            (table, key, value)
            for table, _ in self._before
            for key, value in table.items()
            if id(table) in registries
            or key == "training"
            or isinstance(value, torch.Tensor | nn.Module)
        ]
        if entries:
            self._tables, self._keys, self._values = zip(*entries, strict=True)
        self._before, self._seen = [], set()

    def _undo_assignments(self) -> list[tuple[str, Any]]:
        replaced = []
        tables = {id(table) for table, _ in self._before}
        for table, before in self._before:
            for key, value in list(table.items()):
                if value is before.get(key) or id(value) in tables or not _holds_symbol(value):
                    continue
                replaced.append((key, before.get(key)))
                # All of it, since a cached tensor often has a length or a flag beside it.
                table.clear()
                table.update(before)
        return replaced


def _holds_symbol(value: Any) -> bool:
    found: list[Symbol] = []
    substitute(value, found.append, Symbol)
    return bool(found)
