"""Reads JSON that must mean one thing."""

import json
import reprlib
from typing import Any


def parse(text: str) -> Any:
    """Raises ValueError for anything else, with the rest of a sentence about the text."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except KeyError as error:
        raise ValueError(f"has {reprlib.repr(error.args[0])} twice") from None
    except (RecursionError, ValueError) as error:
        raise ValueError(f"is not JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise KeyError(key)
        fields[key] = value
    return fields
