"""A mixture of experts with quantized weights, against torch's float32 and our own."""

import copy
import functools
from dataclasses import dataclass
from timeit import Timer
from typing import Any

import torch

import remotetensor as rt
from benchmarks.suite import Row, Section, below_floor
from remotetensor.cli.display import format_seconds
from remotetensor.cli.pretrained import import_transformers
from remotetensor.cli.timing import median_seconds

VOCABULARY, PROMPT_TOKENS, NEW_TOKENS = 4096, 256, 16
FORMATS = (None, "int8", "int4")


def _mixture(implementation: str) -> Any:
    transformers = import_transformers()
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=1024,
        moe_intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_experts=32,
        num_experts_per_tok=4,
        experts_implementation=implementation,
    )
    torch.manual_seed(0)
    return transformers.Qwen3MoeForCausalLM(config).eval()


@dataclass(frozen=True)
class Mixture:
    implementation: str
    decodes: bool
    compile: bool = False

    @property
    def name(self) -> str:
        task = "a decoded token" if self.decodes else f"a {PROMPT_TOKENS}-token prompt"
        return f"{self.implementation}{', compiled' * self.compile}: {task}"

    @torch.no_grad()
    def _run(self, model: Any, tokens: torch.Tensor) -> object:
        if self.decodes:  # Greedy tokens would repeat, and keep their experts in the cache.
            return model.generate(tokens[:, :1], max_new_tokens=NEW_TOKENS, do_sample=True)
        return model(tokens)

    def measure(self, seconds: float) -> Row:
        plain, tokens = _mixture(self.implementation), torch.randint(VOCABULARY, (1, PROMPT_TOKENS))
        ours = [
            rt.accelerate(copy.deepcopy(plain), weights=x, compile=self.compile) for x in FORMATS
        ]
        timers = [Timer(functools.partial(self._run, model, tokens)) for model in (plain, *ours)]
        times = [x / (NEW_TOKENS if self.decodes else 1) for x in median_seconds(timers, seconds)]
        cells = dict(
            zip(("torch", "float32", "int8", "int4"), map(format_seconds, times), strict=True)
        )
        return Row(cells, below_floor(min(times[:2]) / max(times[2:]), 1.0))


SECTION = Section(
    "Quantized mixture of experts",
    [
        *(
            Mixture("grouped_mm", decodes, compile)
            for compile in (False, True)
            for decodes in (True, False)
        ),
        *(Mixture("eager", decodes) for decodes in (True, False)),
        Mixture("batched_mm", True),
    ],
    seconds=6,
    caption="Two layers of 32 experts with 1.6M random weights each, of which a token takes 4.",
)
