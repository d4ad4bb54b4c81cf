"""Row programs: formulas that a kernel evaluates in one pass over memory.

The text is that of csrc/common/program.h: `square x0; mean t0; rsqrt t1; mul x0 t2`, where `xN` is
an input and `tN` the result of a step.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

MAX_INPUTS, MAX_STEPS = 16, 64

REDUCTIONS = ("sum", "mean", "amax", "amin")
_ROW_WISE = (*REDUCTIONS, "layer_norm", "rms_norm", "rotate_half")


def _rotate_half(x: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


# The steps that are not simply the torch function of their name.
_STEPS: dict[str, Callable[..., torch.Tensor]] = {
    "add": lambda a, b, alpha: a + b * alpha,
    "sub": lambda a, b, alpha: a - b * alpha,
    "cube": lambda x: x * x * x,
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "scale_shift": lambda x, scale, shift: x * scale + shift,
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "addcdiv": lambda x, a, b, value: x + value * a / b,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "layer_norm": lambda x, eps: F.layer_norm(x, x.shape[-1:], eps=eps),
    "rms_norm": lambda x, eps: F.rms_norm(x, x.shape[-1:], eps=eps),
    "rotate_half": _rotate_half,
    "to_bfloat16": lambda x: x.bfloat16(),
    "to_float16": lambda x: x.half(),
}


def steps_of(program: str) -> list[list[str]]:
    return [step.split() for step in program.split(";")]


def is_row_wise(program: str) -> bool:
    return any(name in _ROW_WISE for name, *_ in steps_of(program))


class Writer:
    def __init__(self) -> None:
        self.inputs: list[Any] = []
        self.steps: list[str] = []

    def __str__(self) -> str:
        return "; ".join(self.steps)

    def input(self, value: Any) -> str:
        if value not in self.inputs:
            self.inputs.append(value)
        return f"x{self.inputs.index(value)}"

    def step(self, name: str, *operands: str | float) -> str:
        words = (x if isinstance(x, str) else repr(float(x)) for x in operands)
        self.steps.append(" ".join((name, *words)))
        return f"t{len(self.steps) - 1}"

    def include(self, program: str, operands: Sequence[str]) -> str:
        """Appends another program, applied to these operands."""
        first = len(self.steps)

        def rename(word: re.Match[str]) -> str:
            return operands[int(word[2])] if word[1] == "x" else f"t{first + int(word[2])}"

        self.steps += re.sub(r"\b([xt])(\d+)\b", rename, program).split("; ")
        return f"t{len(self.steps) - 1}"


def evaluate(program: str, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """Runs a program one torch call at a time."""
    dtype = torch.float64 if any(x.dtype == torch.float64 for x in inputs) else torch.float32
    values = {f"x{index}": x.to(dtype) for index, x in enumerate(inputs)}
    for index, (name, *words) in enumerate(steps_of(program)):
        operands: list[Any] = [values[word] if word in values else float(word) for word in words]
        if name in REDUCTIONS:
            result = getattr(torch, name)(*operands, -1, keepdim=True)
        else:
            # Two numbers would give the default dtype.
            if name == "where" and isinstance(operands[1], float):
                operands[1] = operands[0].new_ones(()) * operands[1]
            result = (_STEPS.get(name) or getattr(F, name, None) or getattr(torch, name))(*operands)
        values[f"t{index}"] = result.to(dtype)
    return values[f"t{index}"]
