"""Greedy decoding with quantized weights, on our graphs and in llama.cpp."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch

import remotetensor as rt
from benchmarks.peers.gguf_file import write_quantized
from benchmarks.peers.turns import import_peer, median_seconds_apart
from benchmarks.suite import Row, below_floor
from benchmarks.workloads import NEW_TOKENS, PROMPT_TOKENS, agreeing_tokens, generation
from remotetensor.cli.workload import Workload

Run = Callable[[], Any]


def traced_step(workload: Workload) -> Run:
    from examples.decode import Decoder  # It needs transformers, which other suites do not.

    decoder = Decoder(workload.model, PROMPT_TOKENS + NEW_TOKENS)
    return partial(decoder.generate, workload.inputs["input_ids"], NEW_TOKENS)


def compiled_generate(workload: Workload) -> Run:
    model: Any = workload.model
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="remotetensor")
    return workload.run


@dataclass(frozen=True)
class Decoding:
    name: str
    weights: str
    peer_format: str
    prepare: Callable[[Workload], Run]
    floor: float
    model: str = field(kw_only=True)
    exports: Path = field(kw_only=True)

    def measure(self, seconds: float) -> Row:
        workload = generation(self.model)
        file = self.exports / f"{Path(self.model).name}-{self.peer_format}.gguf"
        prompt = workload.inputs["input_ids"][0].tolist()
        peer = _llama_cpp(workload.model, self.peer_format, file, prompt)

        rt.accelerate(workload.model, weights=self.weights)
        uncompiled: Any = workload.run()
        ours = self.prepare(workload)
        agreeing = agreeing_tokens(ours(), uncompiled)
        times = median_seconds_apart({"llama.cpp": peer, "Ours": ours}, seconds)

        ratio = times["llama.cpp"] / times["Ours"]
        cells = {name: f"{NEW_TOKENS / time:.0f}" for name, time in times.items()} | {
            "Ratio": f"{ratio:.2f}x",
            "Tokens as uncompiled": f"{agreeing} of {NEW_TOKENS}",
        }
        # A near tie can go either way, and every later token follows from it.
        return Row(cells, below_floor(ratio, self.floor), agreeing > 0)


def _llama_cpp(model: Any, format: str, file: Path, prompt: list[int]) -> Callable[[], list[int]]:
    llama_cpp, threads = import_peer("llama_cpp"), torch.get_num_threads()
    if not file.exists():
        write_quantized(model, format, file)
    llama = llama_cpp.Llama(str(file), n_threads=threads, n_threads_batch=threads, verbose=False)

    def generate() -> list[int]:
        """Without the package's sampler, which would only slow it."""
        llama.reset()
        tokens, pending = [], prompt
        for _ in range(NEW_TOKENS):
            llama.eval(pending)
            logits = llama_cpp.llama_get_logits_ith(llama.ctx, -1)
            pending = [int(numpy.ctypeslib.as_array(logits, (llama.n_vocab(),)).argmax())]
            tokens += pending
        return tokens

    return generate
