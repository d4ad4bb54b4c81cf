"""The moments of each weight's inputs, as `quantize` takes them."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from remotetensor.model.calibration import made_up
from remotetensor.model.calibration.examples import Example, unwrapped
from remotetensor.model.calibration.recorder import Layer, Recorder
from remotetensor.model.calibration.sums import Place, Sum, Sums
from remotetensor.model.components import components_of
from remotetensor.model.transaction import Transaction

Known = Tensor | list[Tensor | None] | None
Moments = Iterator[tuple[str, Known]]
"""Each weight's name, once, with None if nothing is known of its inputs."""

# A weight that met fewer made-up rows, such as a pooler or an idle expert, is fitted without them.
_FEWEST_ROWS = 24
# Each of these may have cost a whole pass.
_MOST_LATE_FAILURES = 3
# A wider matrix of moments would take over a GiB, and minutes to factor.
_WIDEST = 1 << 14
_NOT_THE_EXAMPLES_FAULT = (MemoryError, torch.OutOfMemoryError, OSError)


def from_made_up_tokens(
    transaction: Transaction, layers: Mapping[str, Layer], on_progress: Callable[[float], None]
) -> Moments:
    def squares_in(module: nn.Module) -> dict[Place, Sum]:
        inside = list(made_up.text_models_inside(module))
        patience = 1 if inside else _MOST_LATE_FAILURES
        for example in made_up.attempts(module):
            recorder = Recorder(transaction, layers, Sums(set(), 0), on_progress, is_made_up=True)
            try:
                recorder.run([example])
            except Exception:
                if not (patience := patience - any(recorder.last_uses)):
                    break
            else:
                return recorder.sums.squares
        return {place: x for part in inside for place, x in squares_in(part).items()}

    parts = map(unwrapped, components_of(transaction.model).values())
    squares = {place: x for part in parts for place, x in squares_in(part).items()}
    is_usable = not _first_not_finite(squares)
    squares = {place: x for place, x in squares.items() if is_usable and x.rows >= _FEWEST_ROWS}
    return ((name, _mean_squares(name, layer, squares)) for name, layer in layers.items())


def from_examples(
    transaction: Transaction,
    layers: Mapping[str, Layer],
    examples: Sequence[Example],
    budget: int,
    on_progress: Callable[[float], None],
) -> Moments:
    """int4 layers get a matrix, in as many passes as it takes to keep within `budget`
    bytes. Every pass runs the float model, so their number does not change the result."""
    remaining = {name for name, layer in layers.items() if _gets_matrix(layer)}
    run = functools.partial(_run_examples, transaction, layers, on_progress, examples)
    first = run(Sums(remaining, budget), None)
    sums, squares = first.sums, first.sums.squares
    if name := _first_not_finite(squares):
        raise ValueError(f"`calibration` gives {name} inputs that are not finite, or too large")
    if not squares and not all(layer.is_table for layer in layers.values()):
        raise ValueError("`calibration` reached no weight that is to be quantized")
    remaining &= {name for name, _ in squares}
    for name, layer in layers.items():
        if name not in remaining:
            yield name, _mean_squares(name, layer, squares)
    while remaining:
        for name in filter(remaining.intersection(sums.wanted).__contains__, layers):
            yield name, _mean_products(sums.products(name))
        remaining -= sums.wanted
        first.sums = sums = Sums(remaining, budget)  # The last matrices go.
        if remaining:
            run(sums, first)


def _gets_matrix(layer: Layer) -> bool:
    """Error feedback makes each row of a table less exact, and experts see too few rows for it."""
    is_linear = not layer.is_table and layer.weight.dim() == 2
    return layer.format == "int4" and is_linear and layer.cols <= _WIDEST


def _run_examples(
    transaction: Transaction,
    layers: Mapping[str, Layer],
    on_progress: Callable[[float], None],
    examples: Sequence[Example],
    sums: Sums,
    earlier: Recorder | None,
) -> Recorder:
    recorder = Recorder(transaction, layers, sums, on_progress)
    try:
        recorder.run(examples, earlier)
    except Exception as error:
        if not recorder.last_uses or isinstance(error, _NOT_THE_EXAMPLES_FAULT):
            raise
        raise ValueError(
            f"the model failed on example {len(recorder.last_uses) - 1} of `calibration` "
            f"({type(error).__name__}: {error}). A tuple is the arguments of one call, and a list "
            "is several examples"
        ) from error
    return recorder


def _first_not_finite(squares: Mapping[Place, Sum]) -> str | None:
    return next(
        (name for (name, _), x in squares.items() if not x.total.float().isfinite().all()), None
    )


def _mean_squares(name: str, layer: Layer, squares: Mapping[Place, Sum]) -> Known:
    count = layer.weight.shape[:-2].numel()
    found = [squares.get((name, matrix)) for matrix in range(count)]
    means = [(x.total / x.rows).float() if x and x.total.any() else None for x in found]
    return means[0] if layer.weight.dim() == 2 else means


def _mean_products(products: Sum | None) -> Tensor | None:
    if products is None or not products.total.diagonal().any():
        return None
    return products.total.triu().add_(products.total.triu(1).T).div_(products.rows)
