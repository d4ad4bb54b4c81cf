"""How far a quantized model's results are from those of the model that it was made from."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.backend import host, native
from remotetensor.cli import texts
from remotetensor.cli.example_inputs import example_inputs
from remotetensor.cli.usage import first_line
from remotetensor.cli.workload import Inputs, Workload
from remotetensor.model.progress import Progress
from remotetensor.testing.agreement import plain_tensors

# The logits of a window are held twice, so windows are short. Each streams the original once.
_WINDOWS, _LENGTH = 8, 128
_MADE_UP_CALLS = 2
_ROWS_AT_ONCE = 4
_TOKENS = "the scores of a vocabulary"


def compare(model: Any, original: Any, tokenizer: Any) -> dict[str, str]:
    """The facts to print: of the next token if it predicts one, or else of its worst result."""
    rows: dict[str, list[Tensor]] = {}
    try:
        calls, described = _calls(model, tokenizer)
        with contextlib.closing(Progress()) as progress:
            for done, inputs in enumerate(calls):
                progress.show("Measuring", done / len(calls))
                for name, measures in _measures(model, original, inputs):
                    rows.setdefault(name, []).append(measures)
        means = {name: torch.cat(found, 1).mean(1) for name, found in rows.items()}
        facts = _token_facts(means[_TOKENS]) if _TOKENS in means else _vector_facts(means)
    except Exception as error:  # Inputs that were made up can fail in any way. The folder is sound.
        return {"Error": f"not measured ({first_line(error)})"}
    return facts | {"Measured on": f"{described}, against the model before quantizing"}


def _calls(model: Any, tokenizer: Any) -> tuple[list[Inputs], str]:
    """Random tokens lack the outliers that make quantizing hard, so a text is better."""
    torch.manual_seed(1)
    calls, others = (
        [example_inputs(model, 1) for _ in range(_MADE_UP_CALLS)],
        texts.other_inputs(model),
    )
    tokens = next((name for name in calls[0] if name.endswith("input_ids")), None)
    if tokenizer is None or tokens is None:
        return calls, f"random {', '.join(name for name in calls[0] if 'mask' not in name)}"
    from pydoc_data.topics import topics  # English that comes with Python.

    prose = " ".join(word for _, topic in sorted(topics.items()) for word in topic.split()[:60])
    calls = texts.windows(model, tokenizer, prose, _WINDOWS, _LENGTH)
    described = f"{sum(x[tokens].numel() for x in calls)} tokens of Python's help text"
    return calls, described + "".join(f" and random {name}" for name in others)


def _measures(model: Any, original: Any, inputs: Inputs) -> Iterator[tuple[str, Tensor]]:
    """A result's name, with the measures of a few of its rows."""
    host().empty_cache()
    native.trim_heap()
    expected, actual = _results(original, inputs), _results(model, inputs)
    for name in expected:
        measure = _of_tokens if name == _TOKENS else _of_vectors
        for pair in zip(*(x[name].split(_ROWS_AT_ONCE) for x in (actual, expected)), strict=True):
            yield name, measure(*(x.double() for x in pair))


def _results(model: Any, inputs: Inputs) -> dict[str, Tensor]:
    """As matrices, with a row for each position."""
    output: Any = Workload(model, inputs | {"return_dict": True}).run_seeded()
    tensors = {name: next(plain_tensors(x)) for name, x in output.items() if torch.is_tensor(x)}
    vocabulary = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
    if (logits := tensors.get("logits")) is not None and logits.shape[2:] == (vocabulary,):
        tensors = {_TOKENS: logits}
    return {
        name: x.flatten(0, 1) if x.dim() == 3 else x.reshape(1, -1)
        for name, x in tensors.items()
        if x.is_floating_point() and x.any()
    }


def _of_tokens(actual: Tensor, expected: Tensor) -> Tensor:
    shares = expected.softmax(1)
    terms = shares * (expected.log_softmax(1) - actual.log_softmax(1))
    divergence = terms.where(shares != 0, 0).sum(1)  # A model may rule tokens out with -inf.
    return torch.stack([divergence, actual.argmax(1) == expected.argmax(1)])


def _token_facts(means: Tensor) -> dict[str, str]:
    return {"KL divergence": f"{means[0]:.2g}", "Same top token": f"{means[1]:.1%}"}


def _of_vectors(actual: Tensor, expected: Tensor) -> Tensor:
    squares = [x.square().sum(1) for x in (actual - expected, expected)]
    return torch.stack([*squares, F.cosine_similarity(actual, expected)])


def _vector_facts(means: dict[str, Tensor]) -> dict[str, str]:
    errors = {name: (x[0] / x[1]).sqrt().nan_to_num(torch.inf) for name, x in means.items()}
    name = max(errors, key=lambda name: float(errors[name]))
    return {
        "Relative error": f"{errors[name]:.1e}, in {name}",
        "Mean cosine": f"{means[name][2]:.5f}",
    }
