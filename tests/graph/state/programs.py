"""Small programs that read and write Python state. Each is loaded twice: as a graph, and plain."""

import itertools
import sys
import textwrap
import types
from typing import NamedTuple

import numpy
import torch
from common import plain

import remotetensor as rt

_HEAD = """\
import abc, collections, contextlib, contextvars, copy, dataclasses, enum, functools, gc, importlib
import itertools, logging, math, operator, os, random, sys, threading, time, types, warnings
import weakref, numpy as np, torch, torch.nn.functional as F
from torch import nn
class Box:
    def __init__(self, **given): vars(self).update(given)
class Part(nn.Module):
    def forward(self, x):
"""
FIRST_LINE = _HEAD.count("\n") + 1

_numbers = itertools.count()


class Program(NamedTuple):
    setup: str
    """It runs among the program's globals, where `self` is the module."""
    body: str
    """Of `forward`. It may leave its result in `x`."""
    change: str = ""
    """What the caller does between calls, given a new number `n`."""
    state: str = "None"
    """An expression for all that the body writes to."""


class Loaded:
    def __init__(self, program):
        self.program = program
        self.source = types.ModuleType(f"program_{next(_numbers)}")
        sys.modules[self.source.__name__] = self.source
        body = textwrap.indent(f"{program.body}\nreturn x * 0.5 + 1", " " * 8)
        torch.manual_seed(0)
        self.run(f"{_HEAD}{body}\nself = Part().eval()\n{program.setup}")
        self.module = self.source.self

    def run(self, text):
        exec(compile(text, "program.py", "exec"), vars(self.source))

    def change(self, n):
        self.source.n = n
        torch.manual_seed(n)
        self.run(self.program.change)

    def state(self):
        return described(eval(self.program.state, vars(self.source)))


def unload():
    for name in [x for x in sys.modules if x.startswith("program_")]:
        del sys.modules[name]


def described(value):
    """A copy that `assert_alike` can compare with another program's."""
    if isinstance(value, torch.Tensor):
        return plain(value).detach().clone()
    if isinstance(value, numpy.ndarray):
        return torch.tensor(value)
    kind = type(value).__name__
    if isinstance(value, dict):
        return [kind, *map(described, value.items())]
    if kind in ("list", "tuple", "deque", "Size") or isinstance(value, tuple):
        return [kind, *map(described, value)]
    if hasattr(value, "__dict__") and not callable(value):
        return [kind, described(vars(value))]
    return kind, sorted(value) if isinstance(value, set) else repr(value)


def assert_alike(actual, expected):
    if isinstance(expected, list):
        assert len(actual) == len(expected), (actual, expected)
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    else:
        assert actual == expected


def outcome(function, x, seed):
    """With what became of the argument and of torch's generator."""
    x = x.clone()
    torch.manual_seed(seed)
    try:
        result = function(x)
    except (ArithmeticError, IndexError, KeyError) as error:
        result = type(error).__name__
    return described((result, x, torch.rand(1)))


class ModelPair:
    """Some programs in a row, captured, beside the same in plain torch."""

    def __init__(self, programs, freeze=False):
        self.ours, self.theirs = ([Loaded(x) for x in programs] for _ in range(2))
        self.model, self.reference = (
            torch.nn.Sequential(*(x.module for x in side)) if len(side) > 1 else side[0].module
            for side in (self.ours, self.theirs)
        )
        self.freeze, self.function, self.calls = freeze, self.model, 0

    def accelerate(self):
        rt.accelerate(self.model, compile=True, freeze=self.freeze)
        return self

    def trace(self):
        try:
            self.function = rt.trace(self.model, torch.ones(2, 4), freeze=self.freeze)
        finally:
            self.assert_same_state()
        return self

    def change(self, n, index=0):
        self.ours[index].change(n)
        self.theirs[index].change(n)

    def call(self, rows=2):
        self.calls += 1
        x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(self.calls))
        expected = outcome(self.reference, x, self.calls)
        assert_alike(outcome(self.function, x, self.calls), expected)
        self.assert_same_state()

    def assert_same_state(self):
        for ours, theirs in zip(self.ours, self.theirs, strict=True):
            assert_alike(ours.state(), theirs.state())
