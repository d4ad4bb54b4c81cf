"""Decides which of a model's weights are quantized, and how finely."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor, nn

from remotetensor.core.tensor import TRAINABLE_FLAG
from remotetensor.model.calibration.examples import Example
from remotetensor.model.calibration.recorder import Layer
from remotetensor.model.components import component_name, components_of
from remotetensor.model.destination import Destination
from remotetensor.model.experts import Experts, find_experts
from remotetensor.model.layerwise import quantize_layers
from remotetensor.model.parameters import (
    being_trained,
    is_trainable,
    overlapping,
    slots,
    ties_in,
)
from remotetensor.model.sharding.shards import Sharded
from remotetensor.model.transaction import Transaction
from remotetensor.model.warning import listed, warn_at_caller
from remotetensor.weights.base import is_foreign
from remotetensor.weights.quantized.formats import check_format
from remotetensor.weights.quantized.quantized_weight import why_not_quantizable

QuantizationConfig = str | Mapping[str, str | None]
"""A format for the whole model, or formats by patterns of module names. None means float."""

_EVERYTHING = "*"
# The attributes in which torch's layers hold their matrices.
_WEIGHTS = {"weight", "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"}
# The share of the linear layers' weights that "int4" may keep at 8 bits.
_FINE_SHARE = 0.1


class _Use(NamedTuple):
    """A weight, as one module uses it."""

    label: str
    weight: Tensor
    transposed: bool
    is_table: bool
    component: str
    shape: torch.Size
    """That of the whole weight, if this is a shard, so that all ranks decide alike."""


def _uses(model: nn.Module, experts: Experts, sharded: Sharded) -> Iterator[_Use]:
    for label, module, attribute, weight in slots(model):
        # With max_norm, every look-up writes to the table.
        is_table = isinstance(module, nn.Embedding) and module.max_norm is None
        is_layer = is_table or isinstance(module, nn.Linear | nn.MultiheadAttention)
        # transformers' Conv1D is a linear layer whose weight is [inputs, nf].
        transposed = not is_layer and isinstance(vars(module).get("nf"), int)
        is_weight = (is_layer or transposed) and attribute in _WEIGHTS and weight.dim() == 2
        if id(weight) in experts.transposed:
            is_weight, transposed = True, experts.transposed[id(weight)]
        whole = sharded.get(label, weight)
        if is_weight and not is_foreign(weight) and not why_not_quantizable(whole):
            component = component_name(model, label)
            yield _Use(label, weight, transposed, is_table, component, whole.shape)


def _covers(pattern: str, module_name: str) -> bool:
    return fnmatchcase(module_name, pattern) or fnmatchcase(module_name, f"{pattern}.*")


def parse_config(model: nn.Module, config: QuantizationConfig) -> Mapping[str, str | None]:
    if not isinstance(config, Mapping):
        check_format(config)
        return {_EVERYTHING: config}
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    rules: dict[str, str | None] = {}
    for pattern, format in config.items():
        if format is not None:
            check_format(format)
        if not isinstance(pattern, str) or not (found := _in_full(pattern, model, names)):
            raise ValueError(f"weights: the pattern {pattern!r} matches no module of the model")
        for rule in found:
            rules.pop(rule, None)  # The last one decides.
            rules[rule] = format
    return rules


def _in_full(pattern: str, model: nn.Module, names: list[str]) -> list[str]:
    """One that does not start at a pipeline's components is looked for inside each of them."""
    if any(_covers(pattern, name) for name in names):
        return [pattern]
    inside = (f"{component}.{pattern}" for component in components_of(model))
    return [rule for rule in inside if any(_covers(rule, name) for name in names)]


def _sensitive(groups: list[list[_Use]], routers: set[int]) -> set[str]:
    """The labels of the weights that stay at 8 bits when a whole model is made "int4"."""
    # An error in a table, or in the head that mirrors it, is not averaged with any other.
    tables = {use.shape for uses in groups for use in uses if use.is_table}
    layers = [x for x, *_ in groups if x.shape not in tables and x.weight.dim() == 2]
    # Layers that narrow their input have the least redundancy. They are kept by shape, the smallest
    # first, as far as the share goes.
    narrowing: dict[torch.Size, int] = {}
    for use in layers:
        outputs, inputs = reversed(use.shape) if use.transposed else use.shape
        if outputs < inputs:
            narrowing[use.shape] = narrowing.get(use.shape, 0) + use.shape.numel()
    budget = _FINE_SHARE * sum(use.shape.numel() for use in layers)
    kept = set(tables)
    for shape in sorted(narrowing, key=torch.Size.numel):
        if (budget := budget - narrowing[shape]) >= 0:
            kept.add(shape)
    # A router's error sends a token to another expert.
    fine = (
        use for uses in groups for use in uses if use.shape in kept or id(use.weight) in routers
    )
    return {use.label for use in fine}


def _format_for(use: _Use, rules: Mapping[str, str | None], sensitive: set[str]) -> str | None:
    module_name = use.label.rpartition(".")[0]
    whole = use.component if use.component and use.component in rules else _EVERYTHING
    named = [x for x in rules if x not in (_EVERYTHING, whole) and _covers(x, module_name)]
    if named:
        return rules[named[-1]]
    general = rules.get(whole)
    # More bits would not bring back what a 4-bit weight has lost.
    is_rounded = getattr(use.weight, "format", None) == general
    return "int8" if general and use.label in sensitive and not is_rounded else general


def _frozen(empty_shard: Tensor) -> Tensor:
    """As its weight is on the other ranks. Otherwise they would not run the same collectives."""
    frozen = empty_shard.detach()
    setattr(frozen, TRAINABLE_FLAG, is_trainable(empty_shard))
    return frozen


def quantize_model(
    transaction: Transaction,
    rules: Mapping[str, str | None],
    examples: Sequence[Example] | None,
    destination: Destination,
    sharded: Sharded,
    unsharded: nn.Module | None,
) -> None:
    """Onto the CPU."""
    model = transaction.model
    ties = ties_in(model)
    first_names = {id(tensor): name for name, tensors in ties.items() for tensor in tensors}
    groups: dict[str, list[_Use]] = {}
    experts = find_experts(model)
    for use in _uses(model, experts, sharded):
        groups.setdefault(first_names[id(use.weight)], []).append(use)
    sensitive: set[str] = set()
    for component in components_of(model):
        inside = [uses for uses in groups.values() if uses[0].component == component]
        sensitive |= _sensitive(inside, experts.routers)
    trained, entangled = being_trained(model), overlapping(model, ties)

    layers, kept_float, in_training = {}, [], []
    replacements: list[tuple[Tensor, Tensor]] = []
    frozen_size = 0
    for name, uses in groups.items():
        formats = {_format_for(use, rules, sensitive) for use in uses}
        format, use = "int8" if "int8" in formats else "int4", uses[0]
        if None in formats:
            continue
        if any(id(x) in trained for x in ties[name]):
            in_training.append(use)
            continue
        frozen_size += use.shape.numel()
        if not use.weight.numel():
            replacements.append((use.weight, _frozen(use.weight)))
            continue
        if getattr(use.weight, "format", None) == format:
            continue
        # One replacement cannot be both a parameter and a buffer.
        if name in entangled or len({isinstance(x, nn.Parameter) for x in ties[name]}) > 1:
            kept_float.append(use.label)
            continue
        is_table = any(x.is_table for x in uses)
        layers[use.label] = Layer(use.weight, format, use.transposed, is_table)

    quantized = quantize_layers(transaction, layers, examples, destination, sharded, unsharded)
    for label, new in quantized.items():
        tied = ties[first_names[id(layers[label].weight)]]
        new.was_trainable = any(map(is_trainable, tied))
        replacements += [(tensor, new) for tensor in tied]
    transaction.replace(replacements)

    if kept_float:
        warn_at_caller(
            f"{listed(kept_float)}: not quantized, since a buffer, an attribute or a weight in "
            "another layout shares the memory, and the tie would be lost. Clone one of them to "
            "untie it, or give its module None in `weights`"
        )
    elif sum(use.shape.numel() for use in in_training) > frozen_size:  # These are no adapters.
        frozen = [name for name, x in model.named_parameters() if not x.requires_grad]
        warn_at_caller(
            f"{'most weights stay float' if frozen_size else 'no weight was quantized'}: "
            f"{listed([use.label for use in in_training])} require a gradient, in a model that is "
            f"partly frozen ({listed(frozen)}). Freeze them too with requires_grad_(False), or "
            "give their modules None in `weights`"
        )
    elif any(rules.values()) and not (
        frozen_size or any(getattr(x.tensor, "format", None) for x in slots(model))
    ):
        warn_at_caller(
            "no weight was quantized. Only the float32, bfloat16 and float16 weights of linear "
            "layers, embeddings and experts are"
        )
    elif examples and not layers:
        warn_at_caller(
            "`calibration` had no effect, since no weight was left to quantize. It needs the "
            "float weights: load them again"
        )
