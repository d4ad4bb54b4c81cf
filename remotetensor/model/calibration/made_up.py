"""Random tokens for a model that starts with an embedding, in the forms that it might take."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from remotetensor.model.calibration.examples import Example, parameters_of, positional_names

_TOKENS = 512
# Long runs of random tokens are less like text than short ones: at 128, BERT lost by them.
_LENGTH = 32


def _tables(module: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    tables = (x for x in module.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag))
    return [x for x in tables if x.num_embeddings and x.embedding_dim]


def _is_fed_by_other_inputs(module: nn.Module) -> bool:
    parameters = parameters_of(module)
    return "decoder_input_ids" in parameters and "input_ids" not in parameters


def text_models_inside(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones, such as the text tower of CLIP. A speech model's decoder is none."""
    if _is_fed_by_other_inputs(module):
        return
    for child in module.children():
        yield from [child] if "input_ids" in parameters_of(child) else text_models_inside(child)


def attempts(module: nn.Module) -> Iterator[Example]:
    """With sequences of one length after another. There are none unless it has a table."""
    if not (tables := _tables(module)) or _is_fed_by_other_inputs(module):
        return
    vocabulary = max(table.num_embeddings for table in tables)
    for length in _lengths(module):
        generator, shape = torch.Generator("cpu").manual_seed(0), (-(-_TOKENS // length), length)
        uniform = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        # Most vocabularies begin with their commonest tokens.
        yield _example(module, (vocabulary * uniform**3).long())


def _lengths(module: nn.Module) -> list[int]:
    """A table of positions may set the only length that works, or the first layer's width may."""
    tables = _tables(module)
    sizes = {table.num_embeddings for table in tables}
    for inner in module.modules():
        if not isinstance(inner, nn.Linear):
            own = (*inner.parameters(recurse=False), *inner.buffers(recurse=False))
            sizes |= {n for x in own if not nn.parameter.is_lazy(x) for n in x.shape[:-1]}
    first = next((x for x in module.modules() if isinstance(x, nn.Linear)), None)
    sizes |= {first.in_features // tables[0].embedding_dim} if first else set()
    sizes |= {_LENGTH >> halvings for halvings in range(_LENGTH.bit_length())}
    return sorted(
        (n for n in sizes if 0 < n <= _TOKENS), key=lambda n: (n == 1, abs(n - _LENGTH), n)
    )


def _example(module: nn.Module, ids: Tensor) -> Example:
    """A decoder gets the encoder's tokens, so that its attention has something to find."""
    parameters = parameters_of(module)
    if "input_ids" in parameters:
        offered = {
            "input_ids": _marked(ids, module, {0: "bos_token_id", -1: "eos_token_id"}),
            "attention_mask": torch.ones_like(ids),
            "decoder_input_ids": _marked(ids, module, {0: "decoder_start_token_id"}),
            "use_cache": False,
        }
        return Example(module, (), {name: x for name, x in offered.items() if name in parameters})
    later = positional_names(module)[1:]
    required = (name for name in later if parameters[name].default is inspect.Parameter.empty)
    return Example(module, (ids, *(_argument(name, ids) for name in required)), {})


def _marked(ids: Tensor, module: nn.Module, settings: dict[int, str]) -> Tensor:
    """With the special tokens that its config names, on which attention often rests."""
    ids = ids.clone()
    for position, setting in settings.items():
        if isinstance(token := getattr(getattr(module, "config", None), setting, None), int):
            ids[:, position] = token
    return ids


def _argument(name: str, ids: Tensor) -> Any:
    if "mask" in name:
        return torch.zeros_like(ids, dtype=torch.bool) if "pad" in name else torch.ones_like(ids)
    return ids.new_full(ids.shape[:1], ids.size(1)) if "len" in name else ids
