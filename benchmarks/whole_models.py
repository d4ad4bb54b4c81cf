"""A forward pass and `generate` beside torch, on any device.

A benchmark keeps its models, so that measuring it again costs no second capture.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from timeit import Timer
from typing import Any

import torch

import remotetensor as rt
from benchmarks.suite import Row, below_floor, joined, timing_cells
from benchmarks.workloads import PROMPT_TOKENS
from remotetensor.backend import get_device
from remotetensor.cli.example_inputs import example_inputs
from remotetensor.cli.pretrained import import_transformers
from remotetensor.cli.timing import median_seconds
from remotetensor.cli.workload import ROUNDED_TOLERANCE, Inputs, Workload
from remotetensor.testing.agreement import model_tolerance, relative_error

# A call is captured once it repeats, and a GPU replays the graph once that has repeated in turn.
WARM_UP_CALLS = 6


def random_llama(device: torch.device, dtype: torch.dtype, **sizes: int) -> Any:
    transformers = import_transformers()
    config = transformers.LlamaConfig(tie_word_embeddings=True, pad_token_id=0, **sizes)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@dataclass(frozen=True)
class Models:
    """A transformers model in plain torch, and a copy that `accelerate` has been given."""

    build: Callable[[], Any]
    options: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def plain(self) -> Any:
        return self.build().eval()

    @cached_property
    def ours(self) -> Any:
        return rt.accelerate(copy.deepcopy(self.plain), **self.options)

    @cached_property
    def reference(self) -> Any:
        """Plain torch on the values that our weights have."""
        return rt.restore(copy.deepcopy(self.ours)) if "weights" in self.options else self.plain

    def inputs(self, batch: int, length: int | None) -> Inputs:
        inputs = example_inputs(self.plain, batch, length)
        return {name: x.to(self.plain.device) for name, x in inputs.items()}

    def seconds(self, workload: Workload, seconds: float) -> list[float]:
        """Of torch's call and of ours, each until the device has finished it."""
        plain = workload.to(get_device(self.plain.device))
        return median_seconds(
            [Timer(plain.run), Timer(replace(plain, model=self.ours).run)], seconds
        )

    def row(self, times: list[float], floor: float | None, error: float) -> Row:
        device = get_device(self.plain.device)
        tolerance = model_tolerance(device, [self.plain.dtype])
        if "weights" in self.options and device.is_host:  # There activations are rounded too.
            tolerance += ROUNDED_TOLERANCE
        cells = timing_cells(*times) | {
            "Floor": f"{floor}x" if floor else "",
            "Error": f"{error:.0e}",
        }
        shortfall = joined(below_floor(times[0] / times[1], floor), self._why_not_captured())
        return Row(cells, shortfall, error < tolerance)

    def _why_not_captured(self) -> str:
        if not (self.options.get("compile") or self.options.get("freeze")):
            return ""
        explanation = rt.explain(self.ours)
        if reason := next(iter(explanation.reasons.values()), None):
            return f"not captured whole: {reason}"
        if reason := next(iter(explanation.step_by_step.values()), None):
            return f"not captured as one launch: {reason}"
        return "" if explanation.replays else "never captured"


@dataclass(frozen=True)
class Forward:
    name: str
    models: Models
    batch: int = 1
    length: int | None = None
    floor: float | None = None

    def measure(self, seconds: float) -> Row:
        models = self.models
        workload = Workload(models.plain, models.inputs(self.batch, self.length))
        for _ in range(WARM_UP_CALLS):
            workload.step(models.ours, workload.inputs)
        times = models.seconds(workload, seconds)
        # Last, so that it is the timed path that is checked, and on inputs that it has not seen.
        inputs = models.inputs(self.batch, self.length)
        results = (workload.step(model, inputs) for model in (models.ours, models.reference))
        return models.row(times, self.floor, relative_error(*results))


@dataclass(frozen=True)
class Generation:
    name: str
    models: Models
    new_tokens: int
    cache: str | None = None
    floor: float | None = None

    def measure(self, seconds: float) -> Row:
        models = self.models
        workload = Workload(models.plain, models.inputs(1, PROMPT_TOKENS), self._generate)
        for _ in range(2):
            self._generate(models.ours, workload.inputs)
        times = models.seconds(workload, seconds)
        row = models.row(times, self.floor, self._error())
        return replace(row, cells=row.cells | {"Our tokens/s": f"{self.new_tokens / times[1]:.0f}"})

    @torch.inference_mode()
    def _generate(self, model: Any, inputs: Inputs, **options: bool) -> Any:
        return model.generate(
            **inputs,
            do_sample=False,
            min_new_tokens=self.new_tokens,
            max_new_tokens=self.new_tokens,
            cache_implementation=self.cache,
            disable_compile=True,  # On a GPU, a static cache would bring in torch.compile.
            **options,
        )

    @torch.inference_mode()
    def _error(self) -> float:
        """Of the worst step's logits. Random weights leave too many near ties to compare tokens."""
        models, options = self.models, {"return_dict_in_generate": True, "output_logits": True}
        result = self._generate(models.ours, models.inputs(1, PROMPT_TOKENS), **options)
        text = torch.tensor(result.sequences.tolist(), device=models.plain.device)
        expected = models.reference(text[:, :-1]).logits[:, PROMPT_TOKENS - 1 :]
        return relative_error(result.logits, expected.unbind(1))
