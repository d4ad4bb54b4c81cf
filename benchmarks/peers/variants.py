"""What sampling, a batch and a cache's spare capacity do to our own rate of decoding."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from benchmarks.peers.ours import continuation, judged, models
from benchmarks.peers.turns import medians_apart, seconds_of
from benchmarks.suite import Row
from benchmarks.workloads import NEW_TOKENS, PROMPT_TOKENS, story_tokens
from remotetensor.cli.pretrained import import_transformers


@dataclass(frozen=True)
class Call:
    prompts: torch.Tensor
    settings: Callable[[], dict[str, Any]] = dict  # Made anew for each call, off the clock.

    def generate(self, model: object) -> torch.Tensor:
        return continuation(model, self.prompts, **self.settings())

    def seconds_per_token(self, model: object) -> float:
        seconds = seconds_of(partial(continuation, model, self.prompts, **self.settings()))
        return seconds / (len(self.prompts) * NEW_TOKENS)


@dataclass(frozen=True)
class Variant:
    name: str
    model: str
    weights: str
    floor: float

    def calls(self) -> tuple[Call, Call]:
        """The plain one, and the variant."""
        raise NotImplementedError

    def prompts(self, count: int = 1) -> torch.Tensor:
        return story_tokens(self.model, count * PROMPT_TOKENS).view(count, -1)

    def measure(self, seconds: float) -> Row:
        ours, (plain, variant) = models(self.model, self.weights), self.calls()
        same = ours.same_tokens(variant.generate)
        for _ in range(2):
            plain.generate(ours.captured)
        timers = {
            name: partial(call.seconds_per_token, ours.captured)
            for name, call in (("Plain", plain), ("Variant", variant))
        }
        times = medians_apart(timers, seconds)
        cells = {name: f"{1 / time:.0f}" for name, time in times.items()}
        return judged(cells, times["Plain"] / times["Variant"], self.floor, same)


@dataclass(frozen=True)
class Sampling(Variant):
    more: dict[str, object] = field(default_factory=dict)

    def calls(self) -> tuple[Call, Call]:
        settings = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1, **self.more}
        return Call(self.prompts()), Call(self.prompts(), settings.copy)


@dataclass(frozen=True)
class Batch(Variant):
    size: int

    def calls(self) -> tuple[Call, Call]:
        return Call(self.prompts()), Call(self.prompts(self.size))


@dataclass(frozen=True)
class Capacity(Variant):
    few_slots: int
    many_slots: int

    def calls(self) -> tuple[Call, Call]:
        return self._call(self.few_slots), self._call(self.many_slots)

    def _call(self, slots: int) -> Call:
        config = models(self.model, self.weights).captured.config
        cache = import_transformers().StaticCache(config=config, max_cache_len=slots)

        def settings() -> dict[str, object]:
            cache.reset()
            return {"cache": cache}

        return Call(self.prompts(), settings)
