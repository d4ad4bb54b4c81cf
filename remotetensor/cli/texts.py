"""Turns a text into calls of a transformers model."""

from typing import Any

import torch

from remotetensor.cli.example_inputs import example_inputs, token_limit
from remotetensor.cli.usage import UsageError
from remotetensor.cli.workload import Inputs

_CALIBRATION_WINDOWS, _CALIBRATION_LENGTH = 32, 512
_TEXT_INPUTS = ("input_ids", "attention_mask", "decoder_input_ids")
_MOST_CHARACTERS = 16 * _CALIBRATION_WINDOWS * _CALIBRATION_LENGTH


def read(path: str) -> str:
    """As much as calibration can use."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS)
    except OSError as error:
        raise UsageError(f"cannot read {path!r}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path!r} is not UTF-8 text.") from error
    if not text.strip():
        raise UsageError(f"{path!r} has no text.")
    return text


def other_inputs(model: Any) -> list[str]:
    """Those that a text cannot give, such as a picture."""
    return [name for name in example_inputs(model, 1) if name not in _TEXT_INPUTS]


def calibration(model: Any, tokenizer: Any, text: str) -> list[Inputs]:
    if tokenizer is None or other_inputs(model):
        lack = "has no tokenizer" if tokenizer is None else "takes more than text"
        raise UsageError(
            f"--calibration is for text, and this model {lack}. In Python, give examples of its "
            "inputs to `rt.from_pretrained` as `calibration`."
        )
    return windows(model, tokenizer, text, _CALIBRATION_WINDOWS, _CALIBRATION_LENGTH)


def windows(model: Any, tokenizer: Any, text: str, count: int, length: int) -> list[Inputs]:
    """Its first passages, each with the tokenizer's special tokens."""
    limit = token_limit(model.config.get_text_config()) or length
    length = min(length, limit, tokenizer.model_max_length)
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    step = max(length - tokenizer.num_special_tokens_to_add(), 1)
    passages = (
        tokenizer.decode(tokens[at : at + step]) for at in range(0, len(tokens), step)[:count]
    )
    encoded = (tokenizer(x, truncation=True, max_length=length).input_ids for x in passages)
    return [_call(model, torch.tensor([ids])) for ids in encoded if ids]


def _call(model: Any, ids: torch.Tensor) -> Inputs:
    """A decoder is made to repeat the encoder's text."""
    inputs = example_inputs(model, 1, ids.size(1))
    start = getattr(model.config, "decoder_start_token_id", None) or 0
    shifted = ids if ids[0, 0] == start else torch.cat([torch.tensor([[start]]), ids[:, :-1]], 1)
    text = {"input_ids": ids, "decoder_input_ids": shifted}
    return {name: text.get(name, made_up) for name, made_up in inputs.items()}
