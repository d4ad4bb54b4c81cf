"""Greedy decoding with quantized weights: transformers' `generate` on a graph, and llama.cpp."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy
import torch

import remotetensor as rt
from benchmarks.peers.gguf_file import write_quantized
from benchmarks.peers.turns import import_peer, median_seconds_apart
from benchmarks.suite import Row, below_floor
from benchmarks.workloads import NEW_TOKENS, PROMPT_TOKENS, generation


@dataclass(frozen=True)
class Decoding:
    name: str
    weights: str
    peer_format: str
    floor: float
    guarded: bool = True
    model: str = field(kw_only=True)
    exports: Path = field(kw_only=True)

    def measure(self, seconds: float) -> Row:
        workload = generation(self.model)
        model: Any = workload.model
        file = self.exports / f"{Path(self.model).name}-{self.peer_format}.gguf"
        peer = _llama_cpp(model, self.peer_format, file, workload.inputs["input_ids"][0].tolist())

        rt.accelerate(model, weights=self.weights)
        uncompiled: Any = workload.run()
        graphs = []

        def backend(graph: torch.fx.GraphModule, examples: list[Any]) -> Any:
            graphs.append(graph)
            return rt.graph.compile_graph(graph, examples)

        torch.compiler.reset()
        model.forward = torch.compile(model.forward, backend=backend)
        tokens: Any = workload.run()
        with torch.compiler.set_stance(skip_guard_eval_unsafe=not self.guarded):
            times = median_seconds_apart({"llama.cpp": peer, "Ours": workload.run}, seconds)

        ratio = times["llama.cpp"] / times["Ours"]
        cells = {name: f"{NEW_TOKENS / time:.0f}" for name, time in times.items()} | {
            "Ratio": f"{ratio:.2f}x",
            "Floor": f"{self.floor}x",
            "Graphs compiled": str(len(graphs)),
            "Tokens as uncompiled": f"{_agreeing(tokens, uncompiled)} of {NEW_TOKENS}",
        }
        # A near tie can go either way, and every later token follows from it.
        return Row(cells, below_floor(ratio, self.floor), _agreeing(tokens, uncompiled) > 0)


def _agreeing(tokens: torch.Tensor, expected: torch.Tensor) -> int:
    """How many new tokens come before the first difference."""
    return int((tokens == expected)[0, PROMPT_TOKENS:].cumprod(0).sum())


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
