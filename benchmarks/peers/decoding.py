"""Greedy decoding with quantized weights, through `generate` and in llama.cpp."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch

from benchmarks import ceilings
from benchmarks.peers.gguf_file import exported
from benchmarks.peers.ours import continuation, judged, models
from benchmarks.peers.turns import import_peer, median_seconds_apart, medians_apart, seconds_of
from benchmarks.suite import Row
from benchmarks.workloads import NEW_TOKENS, PROMPT_TOKENS, story_tokens
from remotetensor.cli.workload import weight_bytes

LONG_PROMPT_TOKENS, READ_PROMPT_TOKENS = 2048, 512
PEER_FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}


class Clock:
    """A streamer that notes when each token comes."""

    def __init__(self) -> None:
        self._times: list[float] = []

    def put(self, tokens: object) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def seconds_between_tokens(self) -> float:
        return (self._times[-1] - self._times[-NEW_TOKENS]) / (NEW_TOKENS - 1)


class LlamaCpp:
    def __init__(self, file: Path, prompt: list[int], flash_attention: bool) -> None:
        self._library, self._prompt = import_peer("llama_cpp"), prompt
        self._llama = self._library.Llama(
            str(file),
            n_ctx=len(prompt) + NEW_TOKENS,
            n_threads=torch.get_num_threads(),
            n_threads_batch=torch.get_num_threads(),
            flash_attn=flash_attention,
            verbose=False,
        )

    def generate(self, clock: Clock | None = None, count: int = NEW_TOKENS) -> list[int]:
        """Without the package's sampler, which would only slow it."""
        llama, tokens = self._llama, []
        # A clock does not time the prompt, so that need not be read again.
        llama.n_tokens = min(llama.n_tokens, len(self._prompt) - 1) if clock else 0
        pending = self._prompt[llama.n_tokens :]
        for _ in range(count):
            llama.eval(pending)
            logits = self._library.llama_get_logits_ith(llama.ctx, -1)
            pending = [int(numpy.ctypeslib.as_array(logits, (llama.n_vocab(),)).argmax())]
            tokens += pending
            if clock:
                clock.put(pending)
        return tokens


@dataclass(frozen=True)
class ShortPrompt:
    name: str
    model: str
    weights: str
    floor: float | None
    exports: Path = field(kw_only=True)
    prompt_tokens = PROMPT_TOKENS

    def seconds_per_token(self, generate: Callable[[Clock | None], object]) -> float:
        return seconds_of(lambda: generate(None)) / NEW_TOKENS

    def measure(self, seconds: float) -> Row:
        prompt = story_tokens(self.model, self.prompt_tokens)
        ours = models(self.model, self.weights)
        same = ours.same_tokens(partial(continuation, prompts=prompt))
        runs: dict[str, Callable[[Clock | None], object]] = {
            "Ours": lambda clock: continuation(ours.captured, prompt, streamer=clock),
            "plain": LlamaCpp(self._file(), prompt[0].tolist(), False).generate,
            "flash": LlamaCpp(self._file(), prompt[0].tolist(), True).generate,
        }
        timers = {name: partial(self.seconds_per_token, run) for name, run in runs.items()}
        times = medians_apart(timers, seconds)

        own, peer = times["Ours"], min(times["plain"], times["flash"])
        read_rate = self._bytes_per_token(ours.captured) / own
        cells = {
            "llama.cpp": f"{1 / peer:.0f}",
            "Flash attention": "on" if peer == times["flash"] else "off",
            "Ours": f"{1 / own:.0f}",
            "Of read bandwidth": f"{read_rate / ceilings.read_rate(ceilings.cold_bytes()):.0%}",
        }
        return judged(cells, peer / own, self.floor, same)

    def _file(self) -> Path:
        return exported(self.model, PEER_FORMATS[self.weights], self.exports)

    def _bytes_per_token(self, model: Any) -> int:
        """The embedding counts whole, since it is the head too."""
        config = model.config
        features = config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        cached: int = 2 * features * (self.prompt_tokens + NEW_TOKENS // 2)
        return weight_bytes(model) + cached * torch.float32.itemsize


class LongPrompt(ShortPrompt):
    prompt_tokens = LONG_PROMPT_TOKENS

    def seconds_per_token(self, generate: Callable[[Clock | None], object]) -> float:
        generate(clock := Clock())
        return clock.seconds_between_tokens()


class PromptReading(ShortPrompt):
    """The time to the first new token."""

    prompt_tokens = READ_PROMPT_TOKENS

    def measure(self, seconds: float) -> Row:
        prompt = story_tokens(self.model, self.prompt_tokens)
        ours = models(self.model, self.weights)
        first_token = partial(continuation, prompts=prompt, count=1)
        same = ours.same_tokens(first_token)
        runs: dict[str, Callable[[], object]] = {"Ours": partial(first_token, ours.captured)}
        for name, flash_attention in (("plain", False), ("flash", True)):
            llama = LlamaCpp(self._file(), prompt[0].tolist(), flash_attention)
            runs[name] = partial(llama.generate, count=1)
        times = median_seconds_apart(runs, seconds)

        own, peer = times["Ours"], min(times["plain"], times["flash"])
        cells = {
            "llama.cpp": f"{self.prompt_tokens / peer:.0f}",
            "Flash attention": "on" if peer == times["flash"] else "off",
            "Ours": f"{self.prompt_tokens / own:.0f}",
        }
        return judged(cells, peer / own, self.floor, same)
