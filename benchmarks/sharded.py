"""Two ranks of one thread over gloo on loopback, beside the same in plain torch."""

import argparse
import copy
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

import remotetensor as rt
from benchmarks.suite import Row, Section, below_floor, timing_cells
from remotetensor.testing.agreement import relative_error

_RANKS, _FLOOR, _MIN_ROUNDS = 2, 1.15, 5
_VOCABULARY = 8192
_Step = Callable[[], Tensor]


def _llama(width: int, layers: int) -> Any:
    """SmolLM2's heads do not divide by two, so this has random weights."""
    import transformers

    torch.manual_seed(0)
    heads: Any = {"num_attention_heads": width // 64, "num_key_value_heads": 4}
    sizes: Any = {
        "hidden_size": width,
        "intermediate_size": width // 3 * 8,
        "num_hidden_layers": layers,
    }
    config = transformers.LlamaConfig(vocab_size=_VOCABULARY, **sizes, **heads)
    return transformers.LlamaForCausalLM(config)


def _tokens(batch: int, length: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(_VOCABULARY, (batch, length), generator=generator)


def _training(model: Any) -> _Step:
    from torch.distributed.fsdp import fully_shard

    for part in (*model.model.layers, model):
        fully_shard(part, mesh=init_device_mesh("cpu", (_RANKS,)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    tokens = _tokens(4, 64, seed=dist.get_rank())

    def step() -> Tensor:
        output = model(tokens, labels=tokens)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return output.logits.detach()  # type: ignore[no-any-return]

    return step


def _split(model: Any) -> None:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    first = ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj")
    second = ("self_attn.o_proj", "mlp.down_proj")
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        **{f"model.layers.*.{name}": ColwiseParallel() for name in first},
        **{f"model.layers.*.{name}": RowwiseParallel() for name in second},
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model.eval(), init_device_mesh("cpu", (_RANKS,)), plan)


def _prompt(model: Any) -> _Step:
    _split(model)
    tokens = _tokens(1, 128)
    return torch.no_grad()(lambda: model(tokens).logits + 0)


def _generation(model: Any) -> _Step:
    _split(model)
    tokens = _tokens(1, 16)
    options = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": 8, "min_new_tokens": 8}
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    return lambda: torch.stack(model.generate(tokens, **options).logits)


def _bytes_held(model: nn.Module) -> int:
    with torch.no_grad():
        shards = (x.to_local() if hasattr(x, "to_local") else x for x in model.parameters())
        return sum(shard.untyped_storage().nbytes() for shard in shards)


def _on_rank(rank: int, store: str, case: "_Sharded", seconds: float) -> Row:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=_RANKS)
    ours = copy.deepcopy(plain := _llama(case.width, case.layers))
    whole, steps = _bytes_held(ours), [case.prepare(plain), case.prepare(ours)]
    rt.accelerate(ours)
    share = _bytes_held(ours) / whole
    rounds: list[list[float]] = []
    error, end, goes_on = 0.0, time.perf_counter() + seconds, torch.ones(1)
    while goes_on:
        times, results = [], []
        for step in steps:
            dist.barrier()
            start = time.perf_counter()
            results.append(step())
            times.append(time.perf_counter() - start)
        rounds.append(times)
        error = max(error, relative_error(results[1], results[0]))
        goes_on.fill_(len(rounds) <= _MIN_ROUNDS or time.perf_counter() < end)
        dist.broadcast(goes_on, 0)  # The first rank's clock decides for both.
    dist.destroy_process_group()
    theirs, mine = map(statistics.median, zip(*rounds[1:], strict=True))
    cells = {"Error": f"{error:.0e}", "A rank's share of the weights": f"{share:.1%}"}
    return Row(timing_cells(theirs, mine) | cells, below_floor(theirs / mine, _FLOOR), error < 1e-4)


@dataclass(frozen=True)
class _Sharded:
    name: str
    prepare: Callable[[Any], _Step]
    width: int = 768
    layers: int = 4

    def measure(self, seconds: float) -> Row:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(_RANKS, get_context("spawn")) as pool,
        ):
            arguments = f"{folder}/store", self, seconds
            ranks = [pool.submit(_on_rank, rank, *arguments) for rank in range(_RANKS)]
            rows = [rank.result() for rank in ranks]
        return next((row for row in rows if not row.agrees), rows[0])


def sections(options: argparse.Namespace) -> list[Section]:
    benchmarks = [
        _Sharded("FSDP2, an AdamW step on 4x64 tokens a rank", _training),
        _Sharded("Tensor-parallel, a prompt of 128 tokens", _prompt),
        _Sharded("Tensor-parallel, generating 8 tokens after 16", _generation),
        _Sharded("Tensor-parallel, generating with 2 layers of 2304", _generation, 2304, 2),
    ]
    caption = "A float32 Llama, with 4 layers of width 768 unless named. The error is the logits'."
    return [Section("Two ranks", benchmarks, seconds=10, caption=caption)]
