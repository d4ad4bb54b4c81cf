"""Runs functions as graphs beside torch, and single passes on their own."""

import copy
import functools

import pytest
import torch
from common import assert_close, plain, significant_strides

import remotetensor as rt
from remotetensor._torch.tensors import tree_leaves
from remotetensor.backend import host
from remotetensor.graph.frontends.traced_graph import Call
from remotetensor.graph.ir.operations import BOOKKEEPING
from remotetensor.graph.passes import folding, freezing, spelling
from remotetensor.graph.runtime.lowering import Executable

CLOSE = {"rtol": 1e-4, "atol": 1e-4, "equal_nan": True}


def compiled(function, **settings):
    """Through torch.compile, whether or not the package's entry point is installed."""
    return torch.compile(function, backend=rt.graph.compile_graph, **settings)


def assert_like_torch(run, function, *inputs, **tolerances):
    """Compares results, their strides, and what is left in the inputs."""
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    with torch.no_grad():
        torch.manual_seed(0)
        expected = function(*theirs)
        torch.manual_seed(0)
        actual = run(*ours)
    assert_close((actual, ours), (expected, theirs), **(tolerances or CLOSE))
    for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(b, torch.Tensor) and b.numel():
            assert significant_strides(plain(a)) == significant_strides(b)


def native_calls(run, *inputs):
    with torch.no_grad(), rt.strict(), rt.profile() as profile:
        run(*copy.deepcopy(inputs))
    return dict(profile.native)


def recorded(function, *inputs):
    """Its graph, as the passes after the first get it."""
    traced = rt.trace(function, *inputs).prepare(Call(inputs, {})).interpreted
    dag = traced.copy(traced.output.call.args)
    spelling.spell_as_views(dag)
    return dag


def after(passes, function, *inputs, freeze=False, **tolerances):
    """The operations that these passes alone leave. Checks that they still compute the function."""
    dag, frozen = recorded(function, *inputs), freezing.FrozenConstants(host())
    if freeze:
        for node in list(dag.constants):
            freezing.freeze(dag, node, frozen.of(node.value, whole=False, move=True))
        folding.mark_constant(dag)
    for rewrite in passes:
        rewrite(dag)
    if freeze:
        with torch.no_grad():
            folding.fold(dag, frozen, lambda part: Executable(part, host())([]))
    executable = Executable(dag, host())
    with torch.no_grad(), rt.strict():
        actual = executable(copy.deepcopy(inputs))
    with torch.no_grad():
        expected = tree_leaves(function(*copy.deepcopy(inputs)))
    assert_close(actual, expected, **(tolerances or CLOSE))
    calls = [node for node in dag.nodes if node.op not in BOOKKEEPING]
    return [node.op + "_" * node.binding.in_place for node in calls]


def built(function, *examples, **options):
    graph = rt.Graph()
    inputs = [graph.input(x.shape, dtype=x.dtype) for x in examples]
    return graph.compile(function(*inputs), **options)


def _freshly_compiled(function, **settings):
    torch.compiler.reset()
    return compiled(function, **settings)


# Each makes a graph from a function and examples.
WAYS = {
    "traced": rt.trace,
    "traced frozen": functools.partial(rt.trace, freeze=True),
    "built": built,
    "built frozen": functools.partial(built, freeze=True),
    "compiled": lambda function, *_: _freshly_compiled(function),
    "compiled frozen": lambda function, *_: _freshly_compiled(function, options={"freeze": True}),
    "compiled dynamic": lambda function, *_: _freshly_compiled(function, dynamic=True),
}


def in_every_way(*but):
    """Parametrizes a test by `make`, leaving out the ways whose names hold one of these words."""
    names = [name for name in WAYS if not any(word in name for word in but)]
    return pytest.mark.parametrize("make", [WAYS[name] for name in names], ids=names)
