"""Deferred tensors give torch's values, and data that is only moved stays in its file or blocks."""

import copy
import pickle
import random

import pytest
import safetensors.torch
import torch
from common import assert_equal, randn
from torch import nn

import remotetensor as rt
from remotetensor.model.checkpoint_files import entries_of
from remotetensor.model.huggingface.deferred import deferred, evaluate, from_entry
from remotetensor.model.huggingface.realizing import realize
from remotetensor.weights.quantized.reordered import ReorderedWeight

ROWS, COLS = 24, 64
SHUFFLE = torch.randperm(COLS, generator=torch.Generator().manual_seed(0))

MOVES = {
    "as it is": lambda a, b: a[...],
    "joined": lambda a, b: torch.cat([a, b]),
    "side by side": lambda a, b: torch.cat([a, b], dim=-1),
    "experts": lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], dim=1),
    "split": lambda a, b: a.chunk(3)[1].contiguous(),
    "one expert": lambda a, b: torch.stack([a, b]).unbind()[1],
    "heads": lambda a, b: a.reshape(2, 6, 2, COLS).swapaxes(1, 2).reshape(ROWS, COLS),
    "rows": lambda a, b: a[torch.arange(ROWS).flip(0)],
    "halves": lambda a, b: a.index_select(1, torch.arange(COLS).roll(32)),
    "converted": lambda a, b: torch.stack([a.half(), b.half()]),
}
TRANSPOSES = {
    "transposed": lambda a, b: a.T.contiguous(),
    "transposed experts": lambda a, b: torch.stack([a.t(), b.t()]),
}
OTHERS = {
    "scaled": lambda a, b: a * 2 + b,
    "columns": lambda a, b: a[:, SHUFFLE],
    "rounded": lambda a, b: a.bfloat16().float(),
    "with plain rows": lambda a, b: torch.cat([a, torch.ones(1, COLS)]),
    "reshaped": lambda a, b: a.T.reshape(ROWS, COLS),
}


def realized(tensor):
    module = nn.Module()
    module.weight = nn.Parameter(tensor)
    realize(module, 1 << 30, True, None)
    assert isinstance(module.weight, nn.Parameter)
    return module.weight


def quantized(weight):
    return deferred(weight.shape, weight.dtype, lambda: copy.deepcopy(weight), quantized=True)


def pair():
    return randn(ROWS, COLS, seed=1), randn(ROWS, COLS, seed=2)


@pytest.fixture
def in_file(tmp_path):
    safetensors.torch.save_file(dict(zip("ab", pair(), strict=True)), tmp_path / "file")
    return [from_entry(*item) for item in entries_of([tmp_path / "file"]).items()]


@pytest.mark.parametrize("name", MOVES | TRANSPOSES | OTHERS)
def test_moved_floats_stay_in_their_file(name, in_file):
    change = (MOVES | TRANSPOSES | OTHERS)[name]
    weight = realized(change(*in_file))
    assert_equal(weight.detach(), change(*pair()))
    assert isinstance(weight, rt.OffloadedWeight) == (name in MOVES and name != "halves")


@pytest.mark.parametrize("formats", [("int4", "int4"), ("int4", "int8")])
@pytest.mark.parametrize("name", MOVES | TRANSPOSES | OTHERS)
def test_moved_blocks_stay_quantized(name, formats):
    change, weights = (MOVES | TRANSPOSES | OTHERS)[name], list(map(rt.quantize, pair(), formats))
    weight = realized(change(*map(quantized, weights)))
    assert_equal(weight.detach(), change(*(x.to_torch() for x in weights)))
    assert isinstance(weight, rt.QuantizedWeight) == (name not in OTHERS)


@pytest.mark.parametrize(
    ("change", "keeps_blocks"),
    [
        (lambda a, b: torch.stack([a, b]), True),
        (lambda a, b: torch.cat([torch.stack([a, b])] * 2, dim=1), True),
        (lambda a, b: torch.cat([a, a.chunk(2)[0]]).T, True),
        (lambda a, b: torch.cat([a, b]), False),
        (lambda a, b: a[:, :32], False),
        (MOVES["halves"], False),
    ],
)
def test_reordered_columns(change, keeps_blocks):
    stored = [rt.quantize(x, "int4") for x in pair()]
    weights = list(map(ReorderedWeight.of, stored, (SHUFFLE, SHUFFLE.flip(0))))
    weight = realized(change(*map(quantized, weights)))
    assert_equal(weight.detach(), change(*(x.to_torch() for x in weights)))
    assert isinstance(weight, ReorderedWeight) == keeps_blocks


def _random_step(draw, x):
    dim, other = draw.randrange(x.dim()), draw.randrange(x.dim())
    size = x.size(dim)
    steps = [
        lambda: x.transpose(dim, other),
        lambda: x.contiguous(),
        lambda: torch.cat([x, x.flip(other) if draw.random() < 0.1 else x], dim - x.dim()),
        lambda: torch.stack([x, x], dim) if x.dim() < 4 else x.select(dim, size // 2),
        lambda: x.chunk(2, dim)[-1],
        lambda: x.unflatten(dim, (2, -1)) if size % 2 == 0 and x.dim() < 4 else x.squeeze(dim),
        lambda: x.flatten(min(dim, other), max(dim, other)),
        lambda: x.index_select(dim, torch.arange(size).roll(size // 2)),
    ]
    return draw.choice(steps)()


def test_random_rearrangements(in_file):
    weight, kept = rt.quantize(pair()[0], "int4"), 0
    for seed in range(150):
        results, expected = [in_file[0], quantized(weight)], [pair()[0], weight.to_torch()]
        for tensors in results, expected:
            for index, x in enumerate(tensors):
                draw = random.Random(seed)
                for _ in range(4):
                    x = _random_step(draw, x.reshape(x.shape or (1,)))
                tensors[index] = x
        results = [realized(x) for x in results]
        kept += isinstance(results[1], rt.QuantizedWeight)
        assert_equal([x.detach() for x in results], expected)
    assert kept > 20


def test_a_recurrent_layer_keeps_no_deferred_weight():
    layer, x = nn.LSTM(4, 4), randn(3, 4)
    expected = layer(x)[0]
    for name, values in layer.state_dict().items():
        setattr(layer, name, nn.Parameter(deferred(values.shape, values.dtype, values.clone)))
    realize(layer, 1 << 30, True, None)
    assert_equal(pickle.loads(pickle.dumps(layer))(x)[0], expected)
    assert b"Deferred" not in pickle.dumps(layer)


def test_writes_reach_views_and_not_copies(in_file):
    def program(x):
        row, doubled, alias, copied = x[1], x[:2] * 2, x.data, copy.deepcopy(x)
        x.data[1, 2:].zero_()
        x.mul_(3)
        return [x, row, doubled, alias, copied, x.nonzero(), torch.tensor(x.sum().item())]

    assert_equal([evaluate(x) for x in program(in_file[0])], program(pair()[0]))
    with pytest.raises(RuntimeError, match="incompatible"):
        torch.ones(2).data = in_file[1]
