"""The expressions behind torch's symbolic sizes. Their modules are imported at first use."""

import collections
import operator
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from remotetensor._torch.lookup import GRAPHS, needed_for
from remotetensor._torch.modes import modes_off


@needed_for(GRAPHS)
def size_and_example(size: int | torch.SymInt) -> tuple[Any, int]:
    """A size as an int or an expression, and a value that it has had. Adds no guard."""
    if isinstance(size, int):
        return size, size
    expression, hint = size.node.expr, size.node.hint
    example = 2 if hint is None else hint
    return (int(expression) if expression.is_number else expression), example


@needed_for(GRAPHS)
def key_of(size: int | torch.SymInt) -> Hashable:
    """Two sizes have equal keys only if they are always equal."""
    if type(size) is int:
        return size
    expression = size.node.expr  # type: ignore[union-attr]
    key: Hashable = int(expression) if expression.is_Integer else expression
    return key


@needed_for(GRAPHS)
def layout_of_fake(fake: Any) -> Hashable | None:
    """All that a call can learn of it. None if that is more than a layout, such as its value."""
    if not hasattr(fake, "constant") or fake.layout != torch.strided or value_of_fake(fake):
        return None
    if fake.requires_grad or fake.is_nested or fake.is_quantized:
        return None
    numbers = *fake.shape, *fake.stride(), fake.storage_offset(), fake.untyped_storage().nbytes()
    base = None if fake._base is None else layout_of_fake(fake._base)
    return *map(key_of, numbers), fake.dtype, fake.device, fake.is_conj(), fake.is_neg(), base


@needed_for(GRAPHS)
def value_of_fake(fake: Any) -> str | None:
    """One that `torch.tensor` made of a single number knows it."""
    value = getattr(fake, "constant", None)
    with modes_off():
        return repr((value.tolist(), value.dtype)) if value is not None and value.numel() else None


@needed_for(GRAPHS)
def base_of(fake: torch.Tensor) -> torch.Tensor | None:
    return fake._base


@needed_for(GRAPHS)
def has_example(number: Any) -> bool:
    """False for a number that depends on a tensor's values."""
    return number.node.hint is not None


@needed_for(GRAPHS)
def new_size(environment: Any, name: str, example: int) -> Any:
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    symbol = environment.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
    return environment.create_symintnode(symbol, hint=example)


@needed_for(GRAPHS)
def new_integer(environment: Any, name: str, example: int) -> Any:
    """Unlike a size, it may be 0, 1 or negative."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(name)
    symbol = environment.create_unspecified_symbol(example, source, DimDynamic.DYNAMIC)
    return environment.create_symintnode(symbol, hint=example)


@needed_for(GRAPHS)
def fix_repeated_symbols(size: Any, most: int) -> None:
    """Guards on the value of each symbol that its expression has more often than that."""
    import sympy

    environment, parts = size.node.shape_env, sympy.preorder_traversal(size.node.expr)
    for symbol, count in collections.Counter(x for x in parts if x.is_Symbol).items():
        if count > most and size.node.hint is not None:
            int(environment.create_symintnode(symbol, hint=None))


@needed_for(GRAPHS)
def may_merge_wrongly(dividend: Any, divisor: Any) -> bool:
    """Torch cancels factors of any sign, then takes `a // b // c` for `a // (b * c)`."""
    from torch.utils._sympy.functions import FloorDiv

    return dividend.node.expr.has(FloorDiv) and not divisor.node.expr.is_nonnegative


@needed_for(GRAPHS)
def parts_of(expression: Any) -> tuple[Callable[..., Any] | None, list[Any]]:
    """The function of two integers that it folds over its terms, if there is one, and those."""
    import sympy
    from torch.utils._sympy import functions

    terms = [int(term) if term.is_Integer else term for term in expression.args]
    if expression.is_Pow and isinstance(terms[1], int) and terms[1] > 1:
        return operator.mul, terms[:1] * terms[1]
    kinds: dict[Any, Callable[..., Any]] = {
        sympy.Add: operator.add,
        sympy.Mul: operator.mul,
        functions.FloorDiv: operator.floordiv,
        (functions.Mod, functions.PythonMod): operator.mod,
        (functions.Max, sympy.Max): torch.sym_max,
        (functions.Min, sympy.Min): torch.sym_min,
    }
    return next((x for kind, x in kinds.items() if isinstance(expression, kind)), None), terms


@needed_for(GRAPHS)
def settled(environment: Any, size: Any) -> Any:
    """With all that has been learnt of its symbols since."""
    if isinstance(size, int):
        return size
    size = environment.replace(size)
    return int(size) if size.is_number else size


@needed_for(GRAPHS)
def guard_on(environment: Any, numbers: Sequence[Any]) -> Callable[[list[int]], bool]:
    """Whether other values of these numbers give the same answers to all that was asked."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    code = environment.produce_guards_expression(numbers, ignore_static=False) or "True"
    source = "lambda L: " + re.sub(r"L\['t(\d+)'\]", r"L[\1]", code)
    guard: Callable[[list[int]], bool] = eval(source, dict(SYMPY_INTERP))

    def unless_it_divides_by_zero(numbers: list[int]) -> bool:
        try:
            return guard(numbers)
        except ZeroDivisionError:
            return False

    return unless_it_divides_by_zero if "/" in code or "%" in code else guard
