"""The package's modules depend on one another in one direction, as docs/architecture.md says."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import pytest
import torch

import remotetensor

ROOT = Path(__file__).parents[1]
PACKAGE = Path(remotetensor.__file__).parent

# A module belongs to the longest name that it starts with, and imports only from that or earlier.
LAYERS = [
    *("_torch", "backend", "profiler", "core", "dispatch", "io"),
    *("weights", "weights.quantized", "weights.offloaded", "functional"),
    *("graph.ir", "graph.passes", "graph.runtime", "graph.state", "graph.frontends", "graph"),
    *("model", "wrapped", "testing", "npu", "__init__", "cli", "__main__"),
]

DEVICES = {"cuda", "npu"}


def module_name(path):
    parts = path.relative_to(PACKAGE).with_suffix("").parts
    return ".".join(parts[:-1] if parts[-1] == "__init__" and len(parts) > 1 else parts)


TREES = {module_name(path): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


def is_within(module, folder):
    return module == folder or module.startswith(f"{folder}.")


def layer_of(module):
    return LAYERS.index(max((name for name in LAYERS if is_within(module, name)), key=len))


def imported_names(tree):
    """Dotted and in full, wherever the statement stands."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(tree):
    for name in imported_names(tree):
        first, *parts = name.split(".")
        if first == PACKAGE.name and parts[-1:] != ["_native"]:
            prefixes = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
            yield next((prefix for prefix in prefixes if prefix in TREES), "__init__")


IMPORTS = {module: set(own_imports(tree)) - {module} for module, tree in TREES.items()}


def test_a_module_imports_only_what_lies_below_it():
    assert "backend" in IMPORTS["core.tensor"]
    upward = {
        (module, imported)
        for module, imports in IMPORTS.items()
        for imported in imports
        if layer_of(imported) > layer_of(module)
    }
    assert upward == set()


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(TREES)


def test_only_the_backend_imports_the_native_module():
    importers = {
        module
        for module, tree in TREES.items()
        if any("_native" in name.split(".") for name in imported_names(tree))
    }
    assert {module.partition(".")[0] for module in importers} == {"backend"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


@functools.cache
def private_attributes_of_torch():
    instances = (
        torch.ones(1),
        torch.nn.Module(),
        torch.UntypedStorage(1),
        torch.ops.aten.t.default,
    )
    return {name for instance in instances for name in dir(instance) if is_private(name)}


def private_torch_names(tree):
    found = {
        name
        for name in imported_names(tree)
        if is_within(name, "torch") and any(map(is_private, name.split(".")))
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            is_torchs = owner.partition(".")[0] in ("torch", "Tensor", "F", "nn", "aten")
            if is_torchs or (owner != "self" and node.attr in private_attributes_of_torch()):
                found.add(ast.unparse(node))
    return found


@pytest.mark.parametrize(
    "source",
    ["import torch._dynamo", "from torch.utils import _pytree", "torch._C", "module._buffers"],
)
def test_a_private_name_is_recognized(source):
    assert private_torch_names(ast.parse(source))


def test_private_names_of_torch_are_in_one_folder():
    users = {module: private_torch_names(tree) for module, tree in TREES.items()}
    assert {m: names for m, names in users.items() if names and not is_within(m, "_torch")} == {}


def devices_named(tree):
    """In an identifier, or in a string that is a name and not a sentence."""
    words = set()
    for node in ast.walk(tree):
        text = next(
            (getattr(node, field) for field in ("id", "attr", "module") if hasattr(node, field)),
            node.name if isinstance(node, ast.alias) else getattr(node, "value", None),
        )
        if isinstance(text, str) and re.fullmatch(r"[\w.:]+", text):
            words.update(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])[A-Z]", r"_\g<0>", text).lower()))
    return words & DEVICES


@pytest.mark.parametrize(
    "source", ["name == 'npu:0'", "x.is_cuda", "isinstance(x, Npu)", "from backend import cuda"]
)
def test_a_named_device_is_recognized(source):
    assert devices_named(ast.parse(source))


def test_a_device_is_named_only_in_its_own_modules_and_where_users_choose_it():
    named = {
        module for module, tree in TREES.items() if devices_named(tree) - set(module.split("."))
    }
    listing = {"__init__", "backend", "testing", "testing.checks.devices"}
    setting_up_the_simulator = {"cli.check", "cli.profile", "testing.memory"}
    assert named == listing | setting_up_the_simulator
    nodes = (node for module in named for node in ast.walk(TREES[module]))
    assert not any(devices_named(node) for node in nodes if isinstance(node, ast.Compare))


def test_the_picture_in_the_manual_shows_the_layers_in_order():
    picture = (ROOT / "docs" / "architecture.md").read_text().split("```")[1]
    folders = dict.fromkeys(
        x.partition(".")[0] for x in LAYERS if (PACKAGE / x).is_dir() and x != "wrapped"
    )
    shown = re.findall(r"^  (\w+)/", picture.partition("csrc/\n")[0], re.MULTILINE)
    assert shown == list(reversed(folders))
