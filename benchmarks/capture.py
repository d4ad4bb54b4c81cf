"""`accelerate(compile=True)` on varying inputs: its gain, and what capturing and guards cost."""

import argparse
import copy
import gc
import itertools
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from timeit import Timer
from typing import Any

import torch
from torch import nn

import remotetensor as rt
from benchmarks.models import BERT, SMOLLM
from benchmarks.peers.encoder_decoders import T5
from benchmarks.peers.turns import import_peer
from benchmarks.suite import Row, Section, below_floor
from benchmarks.workloads import (
    MINILM,
    PROMPT_TOKENS,
    generate_greedily,
    generation,
    pretrained,
    random_model,
)
from remotetensor.cli.display import format_seconds
from remotetensor.cli.pretrained import load_pretrained
from remotetensor.cli.timing import median_seconds
from remotetensor.graph.frontends.trace_cache import TraceCache
from remotetensor.testing.agreement import FLOAT32_TOLERANCE, relative_error

TEXT = Path(__file__).parent / "data" / "alice.txt"


@dataclass(frozen=True)
class Case:
    name: str
    measure: Callable[[float], Row]


def _text(length: int, batch: int = 1) -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, 2000, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def encode(seconds: float) -> Row:
    words, choices = TEXT.read_text().split(), random.Random(0)
    starts = choices.sample(range(len(words) - 50), 60)
    queries = [" ".join(words[start : start + choices.randint(3, 40)]) for start in starts]
    plain = import_peer("sentence_transformers").SentenceTransformer(MINILM, device="cpu")
    ours = rt.accelerate(copy.deepcopy(plain), compile=True, freeze=True)
    lengths = {len(plain.tokenizer(query).input_ids) for query in queries}

    def run(model: Any) -> Any:
        return [torch.as_tensor(model.encode(query)) for query in queries]

    error = relative_error(run(ours), run(plain))
    theirs, mine = median_seconds([Timer(partial(run, x)) for x in (plain, ours)], seconds)
    graphs = rt.explain(ours).graphs
    result = f"{theirs / mine:.2f}x of torch, for {len(lengths)} lengths. Graphs: {graphs}"
    missed = below_floor(theirs / mine, 2.8) or ("over 4 graphs" if graphs > 4 else "")
    return Row({"Result": result}, missed, error < FLOAT32_TOLERANCE)


@torch.no_grad()
def capturing(seconds: float) -> Row:
    """The first pass over the lengths, less a second one."""
    model = rt.accelerate(pretrained(BERT).model, compile=True)
    inputs = [_text(length) for length in (16, 16, *range(2, 129, 7))]
    first, second = (Timer(lambda: [model(**x) for x in inputs]).timeit(1) for _ in range(2))
    result = f"{format_seconds(first - second)}, for {rt.explain(model).graphs} graphs"
    return Row({"Result": result}, "over 3 s" if first - second > 3 else "")


def warming_up(name: str, loader: str, seconds: float) -> Row:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_warming_up, name, loader, torch.get_num_threads()).result()


def _warming_up(name: str, loader: str, threads: int) -> Row:
    """For each length, a first call less a second. It runs in a new process, so imports count."""
    torch.set_num_threads(threads)
    model = load_pretrained(name, torch.float32, loader)
    rt.accelerate(model, weights="int8", compile=True)
    lost, graphs = [], []
    for length in (PROMPT_TOKENS, 5, 23, 64):
        run = partial(generate_greedily, model, _text(length))
        first, second = Timer(run, setup=gc.enable).repeat(2, 1)
        lost.append(first - second)
        graphs.append(rt.explain(model).graphs)
    later = graphs[-1] - graphs[0]
    result = (
        f"{format_seconds(lost[0])}, for {graphs[0]} graphs. At each of 3 other lengths "
        f"{statistics.mean(lost[1:]):+.2f} s, with {later} more"
    )
    return Row({"Result": result}, "over 5 s" if lost[0] > 5 else "traced again" if later else "")


def guards(seconds: float) -> Row:
    """At each step of `generate`: once after the weights have emptied the caches, and again."""
    workload, find = generation(SMOLLM), TraceCache.find
    samples: tuple[list[float], ...] = ([], [])
    rt.accelerate(workload.model, compile=True)
    workload.run()

    def timed(cache: TraceCache, call: Any) -> Any:
        for times in samples:
            start = time.perf_counter()
            found = find(cache, call)
            times.append(time.perf_counter() - start)
        return found

    TraceCache.find = timed  # type: ignore[assignment,method-assign]
    try:
        workload.run()
    finally:
        TraceCache.find = find  # type: ignore[method-assign]
    cold, warm = map(statistics.median, samples)
    is_whole = list(rt.explain(workload.model).captured) == [""]
    missed = "over 0.15 ms" if cold > 1.5e-4 else "" if is_whole else "not captured whole"
    return Row(
        {"Result": f"{format_seconds(cold)}, or {format_seconds(warm)} in the cache"}, missed
    )


def _resident_mebibytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


@torch.no_grad()
def memory(seconds: float) -> Row:
    model = rt.accelerate(_small_bert(), compile=True, freeze=True)
    choices, readings = random.Random(0), []
    for _ in range(5):
        for _ in range(250):
            model(**_text(choices.randint(1, 128), choices.randint(1, 8)))
        readings.append(_resident_mebibytes())
    growth = readings[-1] - readings[0]
    return Row({"Result": f"{growth:+.1f} MiB"}, "it grows" if growth > 16 else "")


class Counting(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model, self.calls = _small_bert(), 0

    def forward(self, **inputs: Any) -> Any:
        self.calls += 1
        return self.model(**inputs)


def _read_clock(*_: object) -> None:
    time.time()


def _small_bert() -> Any:
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4}
    return random_model("bert", num_hidden_layers=4, **sizes).eval()


def _hostile_bert() -> Any:
    """No module of it can be captured."""
    model = _small_bert()
    for module in model.modules():
        module.register_forward_pre_hook(_read_clock)
    return model


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)).eval()


def beside_eager(make: Callable[[], nn.Module], trains: bool, seconds: float) -> Row:
    model = make()
    is_text = any(isinstance(module, nn.Embedding) for module in model.modules())
    inputs = [_text(n) if is_text else {"input": torch.randn(n, 256)} for n in (8, 16, 24)]

    def step(model: nn.Module, inputs: Any) -> None:
        with torch.set_grad_enabled(trains):
            result = model(**next(inputs))
        if trains:
            result[0].sum().backward()

    models = [rt.accelerate(copy.deepcopy(model), compile=flag) for flag in (False, True)]
    timers = [Timer(partial(step, each, itertools.cycle(inputs))) for each in models]
    for timer in timers:
        timer.timeit(60)
    eager, captured = median_seconds(timers, seconds)
    return Row({"Result": f"{eager / captured:.2f}x"}, below_floor(eager / captured, 0.97))


def sections(options: argparse.Namespace) -> list[Section]:
    models: dict[str, tuple[Callable[[], nn.Module], bool]] = {
        "a small BERT": (_small_bert, False),
        "two linear layers": (_mlp, False),
        "a BERT inside a module that counts its calls": (Counting, False),
        "a BERT whose every module reads the clock": (_hostile_bert, False),
        "a BERT's forward and backward": (_small_bert, True),
    }
    return [
        Section(
            "Capturing",
            [
                Case("MiniLM's `encode`, frozen, on 60 single queries", encode),
                Case("Time lost to capturing bert-base, for all lengths", capturing),
                Case(
                    "Time lost in a first `generate` of SmolLM2-135M, int8",
                    partial(warming_up, SMOLLM, "AutoModelForCausalLM"),
                ),
                Case(
                    "Time lost in a first `generate` of t5-small, int8",
                    partial(warming_up, T5.name, "AutoModelForSeq2SeqLM"),
                ),
                Case("Guards of SmolLM2-135M's 30 layers", guards),
                Case("Growth of memory over 1,000 calls of varying shapes", memory),
                *(
                    Case(f"Over `accelerate` alone: {name}", partial(beside_eager, *model))
                    for name, model in models.items()
                ),
            ],
            seconds=6,
        )
    ]
