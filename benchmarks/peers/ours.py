"""Our side of the `generation` suite: one call of `accelerate`, and then only `generate`."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

import remotetensor as rt
from benchmarks.suite import Row, below_floor
from benchmarks.workloads import NEW_TOKENS
from remotetensor.cli.pretrained import load_pretrained

Generate = Callable[[Any], torch.Tensor]  # From a model to its new tokens.


class Models:
    """One model twice: captured, and uncaptured to check its tokens."""

    def __init__(self, name: str, weights: str | None) -> None:
        model, second = (load_pretrained(name, torch.float32) for _ in range(2))
        self.captured: Any = rt.accelerate(model, weights=weights, compile=True)
        self._uncaptured = rt.accelerate(second, weights=weights)

    def same_tokens(self, generate: Generate) -> torch.Tensor:
        """Which new tokens come before their text's first difference. It warms the graphs, too."""

        def seeded(model: Any) -> torch.Tensor:
            torch.manual_seed(0)
            with rt.testing.precise_activations():  # Otherwise a last bit could turn a token.
                return generate(model)

        seeded(self.captured)  # A step that is called only once is not captured.
        return (seeded(self.captured) == seeded(self._uncaptured)).cumprod(-1)


models = lru_cache(maxsize=1)(Models)  # Neighbouring rows often share theirs.


def continuation(
    model: Any, prompts: torch.Tensor, count: int = NEW_TOKENS, **settings: object
) -> torch.Tensor:
    settings = {"do_sample": False, "attention_mask": torch.ones_like(prompts)} | settings
    text = model.generate(prompts, min_new_tokens=count, max_new_tokens=count, **settings)
    tokens: torch.Tensor = text[:, prompts.size(1) :]
    return tokens


def judged(cells: dict[str, str], ratio: float, floor: float | None, same: torch.Tensor) -> Row:
    cells = cells | {
        "Ratio": f"{ratio:.2f}x",
        "Floor": f"{floor}x" if floor else "",
        "Tokens as uncaptured": f"{int(same.sum())} of {same.numel()}",
    }
    # A near tie can go either way, and every later token follows from it: that is only flagged.
    flags = [below_floor(ratio, floor), "" if same.all() else "other tokens"]
    return Row(cells, ", ".join(filter(None, flags)), bool(same.any()))
