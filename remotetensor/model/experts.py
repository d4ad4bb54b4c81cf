"""Finds a model's stacks of expert weights, and their routers.

Nothing is run, so it goes by shapes and by the field's names. A stack whose summed dimension is
misjudged still gives right results, but is dequantized one expert at a time.
"""

import dis
import inspect
import itertools
import re
import types
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, jit, nn

_EXPERTS = re.compile("expert|moe", re.IGNORECASE)
_HOLDS_EXPERTS = re.compile("experts|moe", re.IGNORECASE)  # One "expert" is a whole network.
_ROUTING = re.compile("expert|rout|top_?k|grouped_mm")
_ROUTER = re.compile("(?<![a-z])gat|rout")
_SCORES = re.compile("scores|select|switch")
_LAST_LAYER = re.compile("down|(?<![a-z])out|2$")
_MATMULS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "grouped_mm", "_grouped_mm", "einsum", "@"}
_TRANSPOSES = {"T", "mT", "t", "transpose"}


class Experts(NamedTuple):
    transposed: dict[int, bool]
    """By the id of each stack: whether its matrices are [inputs, outputs]."""
    routers: set[int]
    """The ids of their weights."""


def find_experts(model: nn.Module) -> Experts:
    found = Experts({}, set())
    modules = dict(model.named_modules())
    for path, module in modules.items():
        own = module.named_parameters(recurse=False)
        stacks = {name: x for name, x in own if _may_be_a_stack(x)}
        if not stacks or hasattr(module, "kernel_size") or isinstance(module, jit.ScriptModule):
            continue
        parent, _, label = path.rpartition(".")
        for count in {len(x) for x in stacks.values()}:
            group = {f"{label}.{name}": x for name, x in stacks.items() if len(x) == count}
            router = _router(modules[parent], module, group)
            if (
                router is not None
                or _counts_experts(module, label, count)
                or (_is_network(group) and _speaks_of_experts(module))
            ):
                layouts = _layouts(module, group, None if router is None else _width(router, count))
                found.transposed.update({id(group[name]): x for name, x in layouts.items()})
                found.routers.update([id(router)] if layouts and router is not None else [])
    return found


def _may_be_a_stack(x: Tensor) -> bool:
    """A size of 1 is there to be broadcast, as in a bias or a table of positions."""
    return not nn.parameter.is_lazy(x) and x.dim() == 3 and min(x.shape) > 1


def _counts_experts(module: nn.Module, label: str, count: int) -> bool:
    counts = (name for name, x in vars(module).items() if type(x) is int and x == count)
    return bool(_HOLDS_EXPERTS.search(label)) or any(map(_EXPERTS.search, counts))


def _is_network(stacks: Mapping[str, Tensor]) -> bool:
    return bool(_chained(stacks, False) or _chained(stacks, True))


def _speaks_of_experts(module: nn.Module) -> bool:
    return any(map(_ROUTING.search, _names_in_code(module)))


def _width(router: Tensor, count: int) -> int:
    return router.numel() // count


def _router(parent: nn.Module, module: nn.Module, stacks: Mapping[str, Tensor]) -> Tensor | None:
    """A matrix nearby that scores each expert from an input that the experts could take."""
    (count,) = {len(x) for x in stacks.values()}
    widths = {size for x in stacks.values() for size in x.shape[1:]}
    for holder in (module, parent):
        for name, x in holder.named_parameters():
            if nn.parameter.is_lazy(x) or x.dim() != 2 or name.count(".") > 2 or "bias" in name:
                continue
            layer = holder.get_submodule(name.rpartition(".")[0])
            if count not in x.shape or _width(x, count) not in widths:
                continue
            if _ROUTER.search(name):
                return x
            # A classifier's outputs may be as many by chance, so it takes one more sign.
            is_linear = isinstance(layer, nn.Linear) and len(x) == count
            if is_linear and (
                _SCORES.search(name) or _is_network(stacks) or _speaks_of_experts(holder)
            ):
                return x
    return None


def _layouts(module: nn.Module, stacks: Mapping[str, Tensor], width: int | None) -> dict[str, bool]:
    """Whether each is transposed, for those that are weights of matmuls."""
    chains = {transposed: _chained(stacks, transposed) for transposed in (False, True)}
    # transformers says so, for the sake of the implementations that its experts share.
    if isinstance(declared := vars(module).get("is_transposed"), bool):
        return dict.fromkeys(chains[declared] or stacks, declared)
    if chains[False] != chains[True]:
        transposed = len(chains[True]) > len(chains[False])
        return dict.fromkeys(chains[transposed], transposed)
    code = set(_names_in_code(module))
    by_code = "linear" not in code and code.isdisjoint(_TRANSPOSES)
    if chain := chains[False]:  # The layers fit either way, and the first takes the router's input.
        return dict.fromkeys(chain, _takes(stacks[chain[0]], width, by_code))
    if code.isdisjoint({"linear", *_MATMULS}) or any(x.startswith("conv") for x in code):
        return {}
    if code.isdisjoint(_MATMULS | _TRANSPOSES):
        width = None  # F.linear has one layout.
    return {
        name: not _takes(x, width, not by_code)
        if _LAST_LAYER.search(name)
        else _takes(x, width, by_code)
        for name, x in stacks.items()
        if width is None or width in x.shape[1:]
    }


def _takes(stack: Tensor, width: int | None, otherwise: bool) -> bool:
    """Whether it has to be transposed to take inputs of this width."""
    _, first, second = stack.shape
    return first == width if (first == width) != (second == width) else otherwise


def _chained(stacks: Mapping[str, Tensor], transposed: bool) -> list[str]:
    """Those that are the layers of a feed-forward network, whose first may hold a gate too."""
    shapes = {name: x.shape[:0:-1] if transposed else x.shape[1:] for name, x in stacks.items()}
    layers = set[str]()
    for up, down in itertools.permutations(shapes, 2):
        (wide, inputs), (outputs, hidden) = shapes[up], shapes[down]
        if inputs == outputs and wide in (hidden, 2 * hidden):
            layers |= {up, down}
    return [name for name in stacks if name in layers]


def _names_in_code(module: nn.Module) -> Iterator[str]:
    """Those in the methods that its class adds to torch's, with "@" for that operator."""
    classes = [x for x in type(module).__mro__ if not x.__module__.startswith("torch.")]
    methods = [x for kind in classes for name, x in vars(kind).items() if name != "__init__"]
    functions = [inspect.unwrap(x) for x in methods if inspect.isfunction(x)]
    pending = [x.__code__ for x in functions if inspect.isfunction(x)]
    while pending:
        code = pending.pop()
        pending += [x for x in code.co_consts if isinstance(x, types.CodeType)]
        yield from (*code.co_names, *filter(_ROUTING.search, code.co_varnames))
        steps = dis.get_instructions(code)
        if any(x.argrepr == "@" or x.opname == "BINARY_MATRIX_MULTIPLY" for x in steps):
            yield "@"
